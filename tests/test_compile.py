"""The GPU code compiles for every supported architecture. None of this needs a GPU."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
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
from moe_comm.shape import Target
from moe_comm.transports import build

ARCHS = 80, 89, 90, 100, 120
SHARED_MEMORY = 48 * 1024  # What every GPU gives a block without being asked.


def toolchain():
    with suppress(moe_comm.MoECommError):
        return build.find_nvcc(), build.find_nvshmem()


needs_nvcc = pytest.mark.skipif(not toolchain(), reason="needs nvcc and the NVSHMEM wheel")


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
        mock.patch("moe_comm.dispatcher.kernels_for", lambda device: kernels),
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
        triton_kernels.weigh(rows, rows, rows.float(), plan.incoming, target)
        ep.dispatch(inputs[0], plan=plan, fp8=moe_comm.FP8Options(scale="ue8m0"))
        y = ep.combine_buffer(plan).zero_()
        for options in {}, {"fp8": True}, {"zero_copy": True}:
            ep.combine(y, plan, **options)
        # Two ranks cannot make nodes that have relays, so these stages only compile.
        parcels, words = Parcels(replace(ep._local.shape, ranks=32), 8), torch.zeros(8).int()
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
    names += " wrap unwrap weigh"
    assert set.union(*compiler.run(compile_every_stage, arch)) == {f"_{n}" for n in names.split()}


@needs_nvcc
@pytest.mark.parametrize("module", [build.CORE, build.NETWORK], ids=["core", "network"])
def test_cuda(module, monkeypatch):
    # Host code takes the longest, and is the same for every architecture. The core's is built by
    # the next test. The level of optimisation is the host compiler's alone.
    monkeypatch.setattr(build, "_FLAGS", [flag.replace("-O2", "-O0") for flag in build._FLAGS])
    whole = 90 if module is build.NETWORK else None
    sources = tuple(name for name in module.sources[1:] if name != "runtime.cu")
    kernels = module._replace(name=f"{module.name}_kernels", sources=sources)
    with ThreadPoolExecutor(2) as pool:
        built = pool.map(
            lambda arch: build.build(arch, module if arch == whole else kernels), ARCHS
        )
    for arch, library in zip(ARCHS, built, strict=True):
        assert f"-arch sm_{arch} ".encode() in library.read_bytes()


@needs_nvcc
def test_ranks_that_start_at_once_build_once(tmp_path):
    script = (
        "import logging; logging.basicConfig(level='INFO');"
        "from moe_comm.transports import build; print(build.load(90).world())"
    )
    variables = {"MOE_COMM_CACHE": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "-c", script]
    ranks = [subprocess.Popen(command, env=os.environ | variables, **pipes) for _ in range(3)]
    outputs = [rank.communicate(timeout=240)[0] for rank in ranks]
    assert [output.splitlines()[-1] for output in outputs] == ["None"] * 3, outputs
    assert sum("compiling the extension" in output for output in outputs) == 1


@needs_nvcc
def test_a_failed_build_says_why_and_caches_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_COMM_CACHE", str(tmp_path))
    with pytest.raises(moe_comm.MoECommError, match=r"compute_13.*whole output is in"):
        build.build(13)
    assert not list(tmp_path.glob("*.so"))
    (tmp_path / "file").touch()
    monkeypatch.setenv("MOE_COMM_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(moe_comm.MoECommError, match="Set MOE_COMM_CACHE"):
        build.build(90)
