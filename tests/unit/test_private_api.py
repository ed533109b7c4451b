"""The private interfaces that moe_comm uses do what it needs, and none is needed to import it."""

import runpy
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.programs import python
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from moe_comm import MoECommError
from moe_comm.utils import private_api


def test_import_and_a_round_trip_need_none_of_them():
    done = python(
        "-c",
        """if True:
        import pkgutil, torch
        def gone(name): raise AttributeError(name)
        pkgutil.resolve_name = gone
        import moe_comm
        sizes = dict(num_experts=2, hidden=4, top_k=1, max_tokens=2)
        with moe_comm.Dispatcher(**sizes, device="cpu") as ep:
            batch = ep.dispatch(torch.ones(2, 4).bfloat16(), torch.tensor([[1], [0]]))
            print(ep.combine(batch.tokens, batch.plan).sum().item())
        """,
    )
    assert done.stdout == "8.0\n" and "is gone, so moe_comm is slower" in done.stderr, done.stderr


@pytest.mark.gpu
def test_the_quick_functions_agree_with_the_public_ones():
    quick, public = (
        {n: resolve_name(v[0]) if at else v[1] for n, v in private_api.ALTERNATIVES.items()}
        for at in (1, 0)
    )
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert quick["raw_stream"](0) == public["raw_stream"](0) == stream.cuda_stream
    for functions in quick, public:
        made = functions["empty_cuda"]((3, 5), (1, 4), torch.half)
        assert (made.shape, made.stride(), made.dtype) == (
            (3, 5),
            (1, 4),
            torch.half,
        ) and made.is_cuda


def test_profiler_enabled():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert private_api.profiler_enabled()
    assert not private_api.profiler_enabled()


def test_in_a_mode():
    assert not private_api.in_a_mode()
    for mode in FlopCounterMode(display=False), resolve_name("torch._subclasses:FakeTensorMode")():
        with mode:
            assert private_api.in_a_mode()


def test_in_a_transform():
    def state():
        return private_api.in_a_transform(), private_api.in_torch_func()

    seen = [state()]
    with torch.autograd.forward_ad.dual_level():
        seen.append(state())
    torch.vmap(lambda x: seen.append(state()) or x)(torch.ones(1))
    assert [*seen, state()] == [(False, False), (True, False), (True, True), (False, False)]


def test_is_batched():
    x, seen = torch.ones(1, requires_grad=True), []
    (y := 2 * x).register_hook(lambda grad: seen.append(private_api.is_batched(None, grad)))
    for size, batched in ((1,), False), ((2, 1), True):
        torch.autograd.grad(y, x, torch.ones(size), retain_graph=True, is_grads_batched=batched)
    assert seen == [False, True]


def test_has_hooks_and_is_plain():
    module, seen = torch.nn.Linear(2, 2), []
    assert not private_api.has_hooks(module)
    for add in module.register_forward_pre_hook, module.register_full_backward_hook:
        with add(print):
            assert private_api.has_hooks(module)
    torch.vmap(lambda x: seen.append(private_api.is_plain(x)) or x)(plain := torch.ones(1))
    subclass = plain.as_subclass(type("Other", (torch.Tensor,), {}))
    seen += map(private_api.is_plain, (plain, module.bias, plain.to("meta"), subclass))
    assert seen == [False, True, True, False, False]


def test_what_dynamo_is_told_and_asked():
    answers = []

    @private_api.assume_constant_result
    def ask():
        answers.append(private_api.tracing_checkpoint())
        return 2

    def twice(x):
        return checkpoint(lambda y: y * ask(), x * ask(), use_reentrant=False)

    assert torch.compile(twice, backend="eager", fullgraph=True)(torch.ones(())) == 4
    assert answers == [False, True]
    hidden = private_api.disable_dynamo(torch.compiler.is_dynamo_compiling)
    assert torch.compile(lambda x: x + hidden(), backend="eager")(torch.zeros(())) == 0


def test_an_ordered_operator_is_not_dropped():
    library, calls = torch.library.Library("private_api_test", "DEF"), []
    library.define("note(Tensor x) -> ()")
    library.impl("note", calls.append, "CPU")
    torch.library.register_fake("private_api_test::note", lambda x: None, lib=library)
    private_api.order_operators(library, "private_api_test::note")
    torch.compile(
        lambda x: torch.ops.private_api_test.note(x), backend="aot_eager", fullgraph=True
    )(torch.ones(1))
    assert len(calls) == 1


def on_a_group():
    model = torch.nn.Linear(2, 2)
    with torch.no_grad():
        model.bias.fill_(dist.get_rank())
    private_api.ignore_in_ddp(model, {"bias"})
    torch.nn.parallel.DistributedDataParallel(model)
    return private_api.backend_name(dist.group.WORLD, torch.device("cpu")), model.bias[0].item()


def test_a_groups_backend_and_parameters_that_ddp_ignores(on_ranks):
    assert on_ranks(3, on_a_group) == [("gloo", 0), ("gloo", 1), ("gloo", 2)]


@pytest.mark.gpu
def test_symmetric_memory_backend(device):
    assert private_api.symmetric_memory_backend(device) in ("CUDA", "NCCL", "NVSHMEM")


def test_version_of():
    before = private_api.version_of(tensor := torch.zeros(1))
    assert private_api.version_of(tensor.add_(1)) == before + 1
    with torch.inference_mode():
        assert private_api.version_of(torch.zeros(1)) is None


def test_is_async_collective():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    plain = torch.ones(2)
    assert private_api.is_async_collective(AsyncCollectiveTensor(plain))
    assert not private_api.is_async_collective(plain)


def test_reshape_result():
    flat = torch.ones(6, requires_grad=True) * 2
    result = private_api.reshape_result(flat, torch.Size([2, 3]))
    assert result.shape == (2, 3) and result.data_ptr() == flat.data_ptr() and result._base is None


def test_another_triton_abi_is_refused():
    """`test_compile` shows that the installed Triton's is accepted."""
    compiled = mock.Mock(asm={"ptx": ".param .u64 k_param_0, .param .u64 k_param_1"})
    compiled.src, compiled.metadata.global_scratch_size = (
        SimpleNamespace(signature={"x": "*i32"}),
        0,
    )
    compiled.metadata.tensordesc_meta = []
    with pytest.raises(MoECommError, match=r"takes 2 parameters, and 3 were expected.*Triton 3"):
        private_api.triton_abi(compiled)


def test_dynamo_marks_a_static_tensor_the_same_way():
    ours, theirs = torch.zeros(1), torch.zeros(1)
    private_api.mark_static(ours)
    resolve_name("torch._dynamo:mark_static_address")(theirs, guard=False)
    assert vars(ours) == vars(theirs)


def sharded():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    before = private_api.is_fully_sharded(model[0])
    fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
    assert not private_api.has_hooks(model)
    private_api.local_tensor(model[0].bias).data = torch.full((1,), 5.0)
    return before, private_api.is_fully_sharded(model[0]), model[0].bias.to_local().item()


def test_what_fsdp2_leaves_on_a_module(on_ranks):
    assert on_ranks(3, sharded) == [(False, True, 5)] * 3


def test_a_kernels_key_does_not_depend_on_what_was_hashed_before(tmp_path):
    (source := tmp_path / "kernels.py").write_text(
        "import triton\nSIZE = triton.language.constexpr(4)\n"
        "@triton.runtime.JITFunction\ndef callee():\n    return SIZE\n"
        "@triton.runtime.JITFunction\ndef kernel():\n    callee()\n"
    )
    first, second = (runpy.run_path(source) for _ in range(2))
    hash(second["callee"])
    for module in first, second:
        private_api.hash_callees_first(module["kernel"])
    assert first["kernel"].cache_key == second["kernel"].cache_key
