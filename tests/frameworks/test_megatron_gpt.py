"""Megatron-Core's small GPT in bfloat16, on the adapter and on its own all-to-all.

Both take the same steps from the same weights. With the routing replayed, every gradient agrees.
"""

from contextlib import ExitStack
from unittest import mock

import torch
import torch.distributed as dist
from support.frameworks import framework_on
from support.harness import GPU

STEPS, LENGTH, WORDS = 6, 32, 64
DISPATCHERS = {
    "alltoall": {},
    "flex": {"moe_flex_dispatcher_backend": "deepep"},
}


def new_model(dispatcher):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    torch.manual_seed(0)
    config = TransformerConfig(
        **{"num_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "ffn_hidden_size": 128},
        **{"num_moe_experts": 8, "moe_router_topk": 4, "expert_model_parallel_size": 2},
        **{"hidden_dropout": 0, "attention_dropout": 0, "add_bias_linear": False},
        **{"bf16": True, "params_dtype": torch.bfloat16, "use_cpu_initialization": True},
        moe_router_dtype="fp32",
        moe_enable_routing_replay=True,
        moe_token_dispatcher_type=dispatcher,
        **DISPATCHERS[dispatcher],
    )
    spec = get_gpt_layer_local_spec(8)
    return GPTModel(config, spec, WORDS, LENGTH).to("cuda" if GPU else "cpu", torch.bfloat16)


def step(model, number, routes=None):
    """Returns the loss, the gradients and the routes that it took."""
    from megatron.core.transformer.moe.router_replay import RouterReplayAction as Action

    replays = [layer.mlp.router.router_replay for layer in model.decoder.layers]
    for layer, replay in enumerate(replays):
        replay.clear_indices()
        replay.set_router_replay_action(Action.REPLAY_FORWARD if routes else Action.RECORD)
        if routes:
            replay.set_target_indices(routes[layer])
    generator = torch.Generator().manual_seed(2 * number + dist.get_rank())
    places = torch.arange(LENGTH + 1).expand(4, -1)
    ids = (torch.randint(WORDS, (4, 1), generator=generator) + places) % WORDS
    ids, places = (part.to(next(model.parameters()).device) for part in (ids, places))
    mask = ids.new_ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    model.zero_grad()
    (loss := model(ids[:, :-1], places[:, :-1], mask, labels=ids[:, 1:]).mean()).backward()
    grads = {name: value.grad.float() for name, value in model.named_parameters()}
    return loss.item(), grads, routes or [replay.get_recorded_indices() for replay in replays]


def _with_listed_splits(*rows, own=dist.all_to_all_single, **options):
    """Megatron turns the splits into numbers only when it copies them from a GPU."""
    return own(*rows, **{k: v.tolist() if torch.is_tensor(v) else v for k, v in options.items()})


def both():
    with framework_on("nvshmem" if GPU else "model"), ExitStack() as stack:
        from megatron.core import parallel_state, tensor_parallel

        if not GPU:
            stand_ins = {
                "current_device": lambda: "cpu",
                "current_stream": mock.Mock,
                "Stream": mock.Mock,
            }
            stack.enter_context(mock.patch.multiple("torch.cuda", **stand_ins))
            stack.enter_context(mock.patch.object(dist, "all_to_all_single", _with_listed_splits))
            tracker = tensor_parallel.get_cuda_rng_tracker()
            stack.enter_context(mock.patch.object(type(tracker), "fork", lambda *_: ExitStack()))
        parallel_state.initialize_model_parallel(expert_model_parallel_size=2)
        if GPU:
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        theirs, ours = map(new_model, DISPATCHERS)
        optimizer, losses, worst = torch.optim.Adam(theirs.parameters(), 2e-3), [], 0
        for number in range(STEPS):
            ours.load_state_dict(theirs.state_dict())
            loss, expected, routes = step(theirs, number)
            our_loss, actual, _ = step(ours, number, routes)
            assert abs(our_loss / loss - 1) < 2e-3
            for name, grad in expected.items():
                error = float((actual[name] - grad).norm() / grad.norm().clamp(min=1e-30))
                assert error < 0.03, (number, name, error)
                worst = max(worst, error)
            for value in theirs.parameters():
                if getattr(value, "allreduce", True):
                    dist.all_reduce(value.grad)
            optimizer.step()
            losses.append(loss)
    return losses, worst


def test_every_gradient_of_every_step(in_a_job):
    (losses, worst), _ = in_a_job(2, both)
    print(losses, worst)
    assert losses[-1] < 0.8 * losses[0]
