"""torchtitan's own trainer on its small Qwen3, with each of our overrides and with neither."""

import json
import os
from contextlib import ExitStack
from functools import wraps
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.frameworks import word_tokenizer
from support.harness import GPU
from support.job import jobs
from torch.distributed.fsdp import FSDPModule

import moe_comm
from moe_comm.nn.pool import Pool

STEPS, LAYERS, PAD = 6, 2, 32


def recipe():
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug

    config = qwen3_moe_debug(
        32, parallelism=ParallelismConfig(expert_parallel_degree=2), attn_backend="flex"
    )
    config.model.layers = config.model.layers[:LAYERS]
    # On a CPU, one seed would give both ranks the same experts, and the same half of the router.
    config.training.steps, config.debug.seed = STEPS, 0 if GPU else dist.get_rank()
    return config


def frugal_recipe():
    """Recomputes everything, and has the token dispatcher of its MXFP8 and NVFP4 transforms."""
    from torchtitan.distributed.activation_remat import FullActivationRematConfig
    from torchtitan.quantization.utils import swap_token_dispatcher

    config = recipe()
    config.activation_remat = FullActivationRematConfig()
    for layer in config.model.layers:
        swap_token_dispatcher(layer.feed_forward.routed_experts, PAD)
    return config


def _attention(self, q, k, v, *, scale=None, enable_gqa=False, **_):
    heads = (part.transpose(0, 1) for part in (q, k, v))
    options = {"is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
    return F.scaled_dot_product_attention(*heads, **options).transpose(0, 1)


def _all_to_all(outputs, inputs, group):
    """Gloo's takes only tensors of one size."""
    whole, splits = torch.cat(outputs), [[*map(len, parts)] for parts in (outputs, inputs)]
    dist.all_to_all_single(whole, torch.cat(inputs), *splits, group)
    for output, part in zip(outputs, whole.split(splits[0]), strict=True):
        output.copy_(part)


def on_a_cpu(stack):
    """Stands in for what a CPU lacks: memory statistics, FlexAttention and `mm`'s `out_dtype`."""
    stack.enter_context(mock.patch.object(dist, "all_to_all", _all_to_all))
    cpu = mock.MagicMock(
        wraps=None, **{"get_device_name.return_value": "CPU", "current_device.return_value": 0}
    )
    cpu.get_device_properties.return_value.total_memory = 2**30
    cpu.memory_stats.return_value = {}
    with mock.patch.multiple(
        "torch._utils", _get_available_device_type=lambda: "cpu", _get_device_module=lambda _: cpu
    ):
        import torchtitan.tools.utils  # noqa: F401
    from torchtitan.models.common.attention import FlexInnerAttention

    attention = wraps(FlexInnerAttention.forward)(lambda *given, **more: _attention(*given, **more))
    stack.enter_context(mock.patch.object(FlexInnerAttention, "forward", attention))
    stack.enter_context(
        mock.patch("torchtitan.tools.utils.get_local_device", lambda: torch.device("cpu"))
    )
    library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
    library.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
    library.impl(
        "addmm.dtype_out",
        lambda c, a, b, dtype, **more: torch.addmm(c, a.to(dtype), b.to(dtype), **more),
        "CPU",
    )
    stack.enter_context(torch.compiler.set_stance("force_eager"))


def _check_refuses_graphs(model):
    from torchtitan.models.common.moe import RoutedExperts

    experts = next(module for module in model.modules() if isinstance(module, RoutedExperts))
    with (
        mock.patch("moe_comm.utils.device.capturing", return_value=True),
        pytest.raises(moe_comm.MoECommError, match="disable_accelerator_graphs"),
    ):
        type(experts).forward(experts, *torch.zeros(4, 1, 1))


def trained(folder, override, name):
    os.chdir(folder)
    with ExitStack() as stack:
        if not GPU:
            on_a_cpu(stack)
        from torchtitan.config import ConfigLoader
        from torchtitan.models.common.linear import GroupedLinear

        words = ["--module", __name__, "--config", name]
        words += ["--override", f"moe_comm.integrations.torchtitan.{override}"] * bool(override)
        trainer = ConfigLoader().load(words).build()
        offsets = []
        for module in trainer.engine.model_parts[0].modules():
            if isinstance(module, GroupedLinear):
                module.register_forward_pre_hook(lambda _, given: offsets.append(given[1]))
            if isinstance(module, FSDPModule):  # Gloo has no PREMUL_SUM.
                module.set_force_sum_reduction_for_comms(True)
        log = stack.enter_context(mock.patch.object(trainer.metrics_processor, "log_async"))
        spy = mock.patch.object(Pool, "operators", autospec=True, side_effect=Pool.operators)
        with spy as calls:
            trainer.train()
        if override:
            _check_refuses_graphs(trainer.engine.model_parts[0])
        trainer.close()
    moe_comm.close_layers()
    is_frugal, each = name == "frugal_recipe", {None: 0, "experts": 1, "dispatcher": 2}[override]
    assert calls.call_count == STEPS * LAYERS * each * (1 + is_frugal)
    assert not is_frugal or not any((ends % PAD).any() for ends in offsets)
    assert override == "experts" or len({int(ends[-1]) for ends in offsets}) > 1, "an even load"
    return [[float(call.args[1]), float(call.args[3])] for call in log.call_args_list]


def in_new_processes(folder, override, name="recipe"):
    """DTensor's caches would hand a second trainer the first one's meshes."""
    with jobs() as run:
        return torch.tensor(run(2, trained, folder, override, name)[0])


@pytest.mark.skipif(torch.__version__ < "2.15", reason="torchtitan's trainer needs PyTorch 2.15")
def test_the_loss_and_the_gradients_norm_follow_its_own_dispatcher(tmp_path):
    word_tokenizer().save_pretrained(tmp_path / "tests/assets/tokenizer")
    texts = ({"text": " ".join(f"w{3 + n * step % 47}" for n in range(30))} for step in range(200))
    (data := tmp_path / "tests/assets/c4_test").mkdir()
    (data / "data.json").write_text("\n".join(map(json.dumps, texts)))
    expected = in_new_processes(tmp_path, None)
    assert len(expected) == STEPS and expected[-1, 0] < expected[0, 0] - 0.1
    for case in product(("dispatcher", "experts"), ("recipe", "frugal_recipe")):
        actual = in_new_processes(tmp_path, *case)
        print(*case, (actual / expected - 1).abs().amax(0))
        torch.testing.assert_close(actual[:, 0], expected[:, 0], rtol=2e-3, atol=0)
        torch.testing.assert_close(actual[:, 1], expected[:, 1], rtol=2e-2, atol=0)
