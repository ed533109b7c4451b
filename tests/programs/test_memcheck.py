"""The kernels under compute-sanitizer."""

import re
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import make_layer
from support.harness import LAYOUTS, dispatcher, oracle_for, round_trip
from support.oracle import Case
from support.programs import environment

from moe_comm import FP8Options, quantize_experts

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]
CLEAN = "ERROR SUMMARY: 0 errors"


def checking(call, log):
    """Each tensor gets a padded allocation of its own, so that no overrun lands in a neighbour."""
    # NVSHMEM's heap is one mapping: the tool takes a bulk copy that spans two for an overrun.
    env = environment(PYTORCH_NO_CUDA_MEMORY_CACHING="1", NVSHMEM_CUMEM_GRANULARITY="512M")
    env.pop("CUDA_MPS_PIPE_DIRECTORY", None)
    tool = ["compute-sanitizer", "--tool=memcheck", "--report-api-errors=no", "--print-limit=5"]
    script = f"from programs.test_memcheck import *; {call}"
    with log.open("w") as file:
        command = ["timeout", "280", *tool, "--padding=1024", sys.executable, "-c", script]
        return subprocess.Popen(command, env=env, stdout=file, stderr=file)


def every_kernel(backend, store, rank, plant_a_fault):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for hidden in 256, 77:
        case = Case((9, 32), experts=5, top_k=3, hidden=hidden)
        with dispatcher(backend, case, zero_copy_rows=200, timeout=200) as ep:
            oracle = oracle_for(ep, case)
            round_trip(ep, Case((70, 2), experts=5, top_k=3, hidden=hidden), "expert", align=8)
            for layout in LAYOUTS:
                batch, _ = round_trip(ep, case, layout)
            ep.dispatch(*oracle.inputs(), align=8, fp8=FP8Options(scale="ue8m0", column_major=True))
            y = ep.combine_buffer(batch.plan).copy_(batch.tokens)
            ep.combine(y, batch.plan, fp8=True)
            ep.combine(y, batch.plan, zero_copy=True)
            round_trip(ep, case, "expert", align=8, capacity=150)
            ep.dispatch(*oracle.inputs(), layout="batched", fp8=FP8Options(column_major=True))
            for fp8 in True, False:
                batch = ep.dispatch(*oracle.inputs(), layout="rank", zero_copy=True, fp8=fp8)
            ep.combine(batch.tokens, batch.plan)
    case = Case((600, 2), experts=5, top_k=3, hidden=3600, max_tokens=600, num_sms=2)
    with dispatcher(backend, case, timeout=200) as ep:  # Warps draw. On one node it is chained.
        batch = ep.dispatch_async(*oracle_for(ep, case).inputs()).wait()
        ep.combine_async(batch.tokens, batch.plan).wait()
    if plant_a_fault:
        from moe_comm import triton_kernels
        from moe_comm.formats.rows import Rows, Span
        from moe_comm.utils.device import DeviceLimits

        rows = Rows(torch.zeros(2, 256, device="cuda"))
        triton_kernels.permute(rows, rows, Span(3), 1, DeviceLimits.of(rows.data.device))
        torch.cuda.synchronize()


@pytest.mark.parametrize("backend", ["nvshmem", "nvshmem-2x1"])
def test_dispatch_and_combine(backend, tmp_path):
    """Rank 1 ends with a planted fault, which shows that the tool sees these kernels."""
    logs = [tmp_path / f"rank{rank}" for rank in (0, 1)]
    ranks = [
        checking(f"every_kernel('{backend}', '{tmp_path}/store', {rank}, {rank})", log)
        for rank, log in enumerate(logs)
    ]
    codes, (clean, planted) = [rank.wait() for rank in ranks], [log.read_text() for log in logs]
    assert codes[0] == 0 and CLEAN in clean, clean + planted
    assert set(re.findall(r"Invalid __global__.*\n.* at (_\w+)", planted)) == {"_permute"}, planted


def both_passes(kind, width):
    """With the tiles of a small batch and of a large one. The last tiles are partial."""
    sizes = {"hidden": 288, "intermediate": width, "max_tokens": 512, "dtype": torch.bfloat16}
    layer = make_layer(fp8_gemms=kind == "fp8_gemms", **sizes)
    if kind in ("fp8", "mxfp4"):
        quantize_experts(layer, kind)
    for tokens in 3, 401:
        x = torch.randn(tokens, 288, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        layer(x).backward(x.detach())
        assert x.grad.isfinite().all()


@pytest.mark.parametrize(
    "kind, width",
    [("bfloat16", 160), ("fp8", 160), ("mxfp4", 160), ("fp8_gemms", 160), ("fp8_gemms", 384)],
)
def test_the_experts(kind, width, tmp_path):
    code = checking(f"both_passes('{kind}', {width})", log := tmp_path / "log").wait()
    assert code == 0 and CLEAN in log.read_text(), log.read_text()
