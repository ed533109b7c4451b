"""`parallelize` against the untouched model."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import close, device, whole
from support.models import (
    COMMON,
    MODELS,
    RECENT,
    compile_blocks,
    gradients,
    same_gradients,
    same_state,
    small,
    texts,
)
from torch import nn
from torch.distributed.tensor import DTensor

from moe_comm import parallelize
from moe_comm.nn.hf.experts import forward_of


def same_logits_and_gradients(name, implementation=None):
    reference, rank = small(name).to(device()), dist.get_rank()
    model = copy.deepcopy(reference)
    assert parallelize(model, max_tokens=16, experts_implementation=implementation) is model
    outs = [reference(ids, labels=ids) for ids in texts()]
    ours = model(texts()[rank], labels=texts()[rank])
    close(ours.logits, outs[rank].logits.double(), 1e-4, "logits")

    ours.loss.backward()
    parameters = [*reference.parameters()]
    own = torch.autograd.grad(outs[rank].loss, parameters, retain_graph=True)
    mean = torch.autograd.grad(sum(out.loss for out in outs) / 2, parameters)
    for (key, p), alone, averaged in zip(model.named_parameters(), own, mean, strict=True):
        if ".experts." in key and "norm" not in key:
            assert len(p.to_local()) in (len(p) // 2, -(-len(p) // 2))
        elif ".experts." in key:  # Each rank's gradient is for its experts' rows, from all ranks.
            dist.all_reduce(p.grad.div_(2))
        close(whole(p.grad), (averaged if ".experts." in key else alone).double(), 1e-3, key)


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients(name, on_ranks):
    on_ranks(2, same_logits_and_gradients, name)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", *["ergo"] * RECENT])
def test_the_models_own_implementation(name, implementation, on_ranks):
    on_ranks(2, same_logits_and_gradients, name, implementation)


def chosen_at_loading():
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    seen = []

    def kernel(experts, *inputs):
        seen.append((type(experts.down_proj), len(experts.down_proj), experts.num_experts))
        return ALL_EXPERTS_FUNCTIONS["grouped_mm"](experts, *inputs)

    ALL_EXPERTS_FUNCTIONS.register("a_kernel", kernel)
    reference, ids = small("mixtral").to(device()), texts()[dist.get_rank()]
    for asked, calls in (None, 2), ("moe_comm", 0):
        model = copy.deepcopy(reference)
        model.config._experts_implementation = "a_kernel"
        out = parallelize(model, experts_implementation=asked)(ids)
        close(out.logits, reference(ids).logits.double(), 1e-4, "logits")
        held = 3 - dist.get_rank()
        assert seen == [(torch.Tensor, held, held)] * calls
        seen.clear()

    # No token comes to rank 1, which must still have gradients.
    experts = parallelize(copy.deepcopy(reference), experts_implementation="a_kernel")
    experts, ones = experts.model.layers[0].mlp.experts, torch.ones(4, 32, device=device())
    experts(ones, torch.zeros_like(ones[:, :2]).long(), ones[:, :2]).sum().backward()
    assert whole(experts.down_proj.grad).flatten(1).any(1).tolist() == [True] + [False] * 4


def test_a_kernel_that_the_model_was_loaded_with_is_kept(on_ranks):
    on_ranks(2, chosen_at_loading)


def compiled_and_copied():
    reference, ids = small("granitemoe").to(device()), texts()[dist.get_rank()]
    model = parallelize(copy.deepcopy(reference))
    for net in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        close(net(ids).logits, reference(ids).logits.double(), 1e-4, "logits")
        assert forward_of(net.model.layers[0].block_sparse_moe.experts).module in net.modules()
    blocks = (net.model.layers[0].block_sparse_moe for net in (model, reference))
    x, block = torch.randn(*ids.shape, 32, device=device()), next(blocks)
    out = torch.compile(block, backend="aot_eager", fullgraph=True)(x)
    close(out, next(blocks)(x).double(), 1e-4, "compiled")


def test_a_model_compiles_and_is_copied(on_ranks):
    on_ranks(2, compiled_and_copied)


def compiled_by_block(options):
    reference = small("qwen3_moe", num_hidden_layers=4).to(device())
    model = parallelize(copy.deepcopy(reference), **options)
    with compile_blocks(layer.mlp for layer in model.model.layers):
        same_gradients(gradients(model, texts()[0]), gradients(reference, texts()[0]))


@pytest.mark.parametrize("options", [{}, {"redundant_experts": 2}], ids=["plain", "spares"])
def test_blocks_share_their_graphs(options, on_ranks):
    on_ranks(2, compiled_by_block, options)


def own_kernel_compiled(implementation):
    """Of four ranks the last has no expert, and one token leaves another with no row."""
    reference = small("mixtral", num_hidden_layers=1).to(device())
    model = parallelize(copy.deepcopy(reference), experts_implementation=implementation)
    blocks, x = [net.model.layers[0].mlp for net in (model, reference)], torch.randn(1, 7, 32)

    def results(block, tokens):
        (out := block(tokens.to(device()))).square().sum().backward()
        return {"out": out} | {key: whole(value.grad) for key, value in block.named_parameters()}

    with compile_blocks(blocks[:1]):
        for tokens in x[:, :1].repeat(1, 7, 1), x:
            same_gradients(*(results(block, tokens) for block in blocks))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo cannot copy a module's attributes")
@pytest.mark.parametrize("implementation", ["batched_mm", "grouped_mm"])
def test_the_models_own_kernel_compiles_without_a_graph_break(implementation, on_ranks):
    on_ranks(4, own_kernel_compiled, implementation)


def training_state(model):
    return (
        {name: p.requires_grad for name, p in model.named_parameters()},
        {name: module.training for name, module in model.named_modules()},
        [layer.gradient_checkpointing for layer in model.model.layers],
        bool(model.get_input_embeddings()._forward_hooks),
    )


def from_a_checkpoint(name, folder):
    from transformers import AutoModelForCausalLM, core_model_loading

    reference = small(name).eval()
    reference.save_pretrained(folder)  # Rank 0 writes.
    dist.barrier()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(reference.config)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model.model.layers[0].requires_grad_(False).eval()
    before = training_state(model)
    loading, stacks = core_model_loading.set_param_for_module, []

    def watch(model, key, value, *args):
        if ".experts." in key:
            stacks.append(len(value))
        loading(model, key, value, *args)

    with mock.patch.object(core_model_loading, "set_param_for_module", watch):
        parallelize(model, checkpoint=folder, max_tokens=16)
    assert stacks and max(stacks) <= 4 and type(model) is type(reference)
    assert training_state(model) == before
    model.eval()

    # The ranks' texts end at different steps.
    ids, length = texts()[dist.get_rank()][:1], 3 + 6 * dist.get_rank()
    options = {"max_new_tokens": length, "min_new_tokens": length, "do_sample": False}
    assert torch.equal(
        model.generate(ids, **options), reference.to(ids.device).generate(ids, **options)
    )


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])  # A tensor for each expert, and stacked.
def test_each_rank_loads_its_own_experts_and_generates(name, on_ranks, tmp_path):
    on_ranks(2, from_a_checkpoint, name, tmp_path)


def qwen3_vl():
    from transformers import AutoConfig, AutoModelForImageTextToText

    torch.manual_seed(0)
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    text = COMMON | MODELS["qwen3_moe"] | {"rope_parameters": rope}  # So gate_up_proj is square.
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "deepstack_visual_indexes": [], "num_position_embeddings": 4}
    config = AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    return AutoModelForImageTextToText.from_config(config, experts_implementation="eager")


def unusual_checkpoints(name, writer, folder):
    # Of 4, the third rank has none. Transformers cannot shard those itself.
    few = {"num_local_experts": 5 if writer == "distributed" else 4}
    reference = (qwen3_vl() if name == "qwen3_vl" else small(name, **few)).eval()
    source = copy.deepcopy(reference)
    if writer == "ours":
        parallelize(source)
    if writer == "distributed":
        from transformers.distributed import DistributedConfig

        source.save_pretrained(folder / "first")
        dist.barrier()
        config = DistributedConfig(fsdp_size=3)
        with mock.patch.dict("os.environ", LOCAL_RANK="0"):  # It picks the GPU, which ranks share.
            source = type(source).from_pretrained(folder / "first", distributed_config=config)
    options = {"distributed_checkpoint": True} if writer == "distributed" else {}
    source.save_pretrained(folder, **options)
    dist.barrier()
    with torch.device("meta"):
        model = type(reference)(reference.config)
    parallelize(model.eval(), checkpoint=folder)
    assert all(isinstance(p, DTensor) for key, p in model.named_parameters() if ".experts." in key)
    same_state(model, reference.state_dict(), 0)
    ids = texts()[dist.get_rank() % 2]
    close(model(ids).logits, reference.to(device())(ids).logits.double(), 1e-4, "logits")


@pytest.mark.parametrize(
    ("name", "writer"),
    [
        *((name, by) for name in ("mixtral", "gpt_oss", "qwen3_vl") for by in ("plain", "ours")),
        *[("mixtral", "distributed")] * RECENT,
    ],
)
def test_any_checkpoint_loads_on_uneven_ranks(name, writer, in_a_job, tmp_path):
    in_a_job(3, unusual_checkpoints, name, writer, tmp_path)


@pytest.mark.skipif(not RECENT, reason="Transformers turns them on by default from 5.27 on")
@pytest.mark.parametrize("wanted", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_checkpoint_keeps_the_choice_of_hub_kernels(wanted, training, tmp_path, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "1")  # For a CPU, none is downloaded.
    (model := small("mixtral").train(training)).save_pretrained(tmp_path)
    model.set_use_kernels(wanted)
    before = model.use_kernels, model.kernels_mode, model.training
    parallelize(model, checkpoint=tmp_path, device="cpu")
    assert (model.use_kernels, model.kernels_mode, model.training) == before


def refusals():
    with pytest.raises(ValueError, match="LlamaForCausalLM, with no experts"):
        parallelize(small("llama"))
    for name, experts in ("llama4_text", "Llama4TextExperts"), ("jetmoe", "JetMoeParallelExperts"):
        with pytest.raises(ValueError, match=f"{experts}.* do not use the experts interface"):
            parallelize(small(name, pad_token_id=0))
    with pytest.raises(ValueError, match="experts_implementation='fast' is not supported"):
        parallelize(small("mixtral"), experts_implementation="fast")
    with pytest.raises(ValueError, match="sharded already"):
        parallelize(parallelize(small("mixtral")))
    model = small("gpt_oss")
    model._use_kernels = True
    with (
        mock.patch.object(type(model.model.layers[0].mlp), "kernel_layer_name", "MoE", create=True),
        pytest.raises(ValueError, match=r"layers.0.mlp .* use_kernels=False"),
    ):
        parallelize(model)
    model = small("mixtral")
    model.model.layers[1].mlp.experts.scales = nn.Parameter(torch.ones(5))
    with pytest.raises(ValueError, match=r"layers.1.mlp.experts has .* unquantised"):
        parallelize(model)
    assert type(model.model.layers[0].mlp.experts.down_proj) is nn.Parameter


def test_what_cannot_be_sharded_is_refused_whole(on_ranks):
    on_ranks(2, refusals)
