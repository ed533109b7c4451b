"""The Triton kernels compile for every supported architecture. None of this needs a GPU."""

import re
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from harness import LAYOUTS, dispatcher, oracle_for
from oracle import Case

import moe_comm
from moe_comm import torch_kernels
from moe_comm.local.pool import RankPool
from moe_comm.parcels import Parcels, Seating, Slots
from moe_comm.plan import Unwrapped, Wrapped
from moe_comm.routing import Mail
from moe_comm.rows import Rows, Span, Terms
from moe_comm.shape import Target

ARCHS = 80, 89, 90, 100, 120
SHARED_MEMORY = 48 * 1024  # What every GPU gives a block without being asked.


@pytest.fixture(scope="module")
def compiler():
    """Two processes in which Triton compiles, whether or not it interprets in this one."""
    with RankPool(2, {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}) as pool:
        yield pool


def compile_every_stage(arch):
    """Runs real calls on the twins, and compiles what Triton would have launched for each."""
    import triton
    from triton.backends.compiler import GPUTarget

    from moe_comm import triton_kernels
    from moe_comm.triton_kernels.launch import as_launch

    # One rank compiles the launch shapes for a few SMs, and the other those for a whole GPU.
    target, compiled = Target(4, torch.distributed.get_rank() == 0, arch), []
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    run, seen = triton.JITFunction.run, set()

    def compile_only(self, *args, grid, warmup, **options):
        # `launch` reuses a kernel whatever its plain numbers are.
        for param, arg in zip(self.params, args, strict=True):
            assert type(arg) is not int or param.is_constexpr or param.do_not_specialize, param.name
        # Away from sm_90, the ranks share out one form of each kernel, and all that cast.
        name = self.__name__
        casts = name == "_reduce" and (args[1].base is not None or args[3].base is not None)
        mine = (name in ("_reduce", "_quantize")) == (torch.distributed.get_rank() == 1)
        if arch != 90 and not (mine and (casts or name not in seen)):
            return
        seen.add(name)
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        # A tape's values are the kernel's parameters, one for one.
        _, values, pointers = as_launch(kernel, grid[0], False, args)
        wide = [kind == "64" for kind in re.findall(r"\.param \.\w(32|64)", kernel.asm["ptx"])]
        assert [at in pointers for at in range(6, len(values) - 2)] + [True] * 2 == wide, name
        assert not kernel.metadata.global_scratch_size and values[5] == len(wide) <= 90
        compiled.append((kernel.name, grid[0], kernel.metadata.shared, kernel.asm["ptx"]))

    def both(name):
        def stage(*args):
            getattr(triton_kernels, name)(*args)
            return getattr(torch_kernels, name)(*args)

        return stage

    kernels = SimpleNamespace(**{name: both(name) for name in triton_kernels.__all__})
    case = Case((300, 40), experts=64, hidden=2880, top_k=8, max_tokens=304)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch("moe_comm.engine.kernels_for", lambda device: kernels),
        mock.patch.object(Target, "of", lambda *_: target),
        mock.patch.object(Target, "stream", lambda _: 0),
        dispatcher("model", case, zero_copy_rows=2000) as ep,
    ):
        inputs = oracle_for(ep, case).inputs()
        for layout in LAYOUTS:
            align, capacity = 16 if layout == "expert" else 1, 60 if layout == "batched" else None
            plan = ep.dispatch(*inputs, layout=layout, align=align, capacity=capacity).plan
        ep.dispatch(inputs[0], plan=plan, fp8=True)
        rows = torch.zeros(2000, 2880).bfloat16()
        triton_kernels.weigh(rows, rows, rows.float(), plan.incoming, 0.5, target)
        triton_kernels.census(inputs[1], rows.byte(), *torch.zeros(2, 8).int(), target)
        ep.dispatch(inputs[0], plan=plan, fp8=moe_comm.FP8Options(scale="ue8m0"))
        y = ep.combine_buffer(plan).zero_()
        for options in {}, {"fp8": True}, {"zero_copy": True}:
            ep.combine(y, plan, **options)
        slots, span = (
            Rows(rows, None, *plan.incoming[2:3], *[rows.long()] * 2),
            plan.span(0, ep._engine.local.shape),
        )
        triton_kernels.spread(y, slots, plan.incoming, span, target)
        terms = Terms(None, rows.float(), rows.int(), rows.long(), (rows, rows))
        triton_kernels.reduce(Rows(rows), Rows(rows), Span(9), 8, terms, target)
        # Two ranks cannot make nodes that have relays, so these stages only compile.
        parcels, words = Parcels(replace(ep._engine.local.shape, ranks=32), 8), torch.zeros(8).int()
        slots, lines = Slots(words, words.long(), 1), words.long()
        wrapped, seating = Wrapped(*[words] * 4), Seating(words, words)
        triton_kernels.wrap(words, words, slots, wrapped, seating, parcels, target)
        triton_kernels.unwrap(
            Mail(words, lines, 0, 0, 8), words, Unwrapped(*[words] * 4), parcels, target
        )

    for name, programs, shared, ptx in compiled:
        assert shared <= SHARED_MEMORY, (name, shared)
        assert programs <= target.sms or not target.bounded, f"{name} ignores num_sms"
        assert ("griddepcontrol.wait" in ptx) == target.chained, name
        if name == "_quantize":  # A cast by way of float16 would round twice.
            assert ("e4m3x2.f32" in ptx) == (arch >= 90) and "e4m3x2.f16x2" not in ptx
    return {name for name, *_ in compiled}


@pytest.mark.parametrize("arch", ARCHS)
def test_triton(arch, compiler):
    names = "permute zero_gaps announce quantize reduce count accumulate route tally place"
    names += " wrap unwrap weigh spread census"
    assert set.union(*compiler.run(compile_every_stage, arch)) == {f"_{n}" for n in names.split()}
