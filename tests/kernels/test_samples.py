"""The samples on which each variant is checked when it is first compiled, and that check."""

import os
from unittest import mock

import pytest
import torch
from support.harness import Pool, dispatcher, oracle_for, round_trip
from support.oracle import Case
from support.shapes import ONCE_WRONG, calls_for

from moe_comm import MoECommError, kernel_samples, reference_kernels, triton_kernels
from moe_comm.formats.rows import Rows, Span
from moe_comm.triton_kernels.variants import Variant, launches_of
from moe_comm.triton_kernels.verify import find_fault
from moe_comm.utils.device import DeviceLimits

CPU, H200 = torch.device("cpu"), DeviceLimits(132, False, 90)
KERNELS = sorted(
    name for name, value in vars(triton_kernels).items() if hasattr(value, "__wrapped__")
)


def samples_of(origin):
    function, args, kwargs = origin
    return kernel_samples.for_call(function.__name__, args, kwargs, 0)


@pytest.mark.parametrize("default_dtype", [torch.float32, torch.bfloat16])
def test_each_variant_serves_its_samples_and_fails_them_if_it_writes_nothing(default_dtype):
    seen, seeds = set(), (0, 6, 9, 12, 18) if default_dtype == torch.float32 else (3, 4, 15, 21, 24)
    torch.set_default_dtype(default_dtype)
    try:
        for origin in (origin for seed in seeds for origin in calls_for(seed, H200)):
            seen.add(name := origin[0].__name__)
            for sample in samples_of(origin):
                made = launches_of((origin[0], sample.args, {}))
                pairs = zip(Variant.all_of(origin), made, strict=True)
                assert all(variant.serves(launch) for variant, launch in pairs), name
                assert sample.fault(lambda *_: None, CPU, lambda: None), name
    finally:
        torch.set_default_dtype(torch.float32)
    assert len(seen) > 20


def first_call_of(name, limits):
    """With the smallest shapes, and for a GEMM in a dtype that the interpreter can multiply."""
    for origin in (origin for seed in range(0, 300, 3) for origin in calls_for(seed, limits)):
        leaves = torch.utils._pytree.tree_leaves(origin[1])
        multiplies = "gemm" in name or "weight_grad" in name or name == "project"
        in_bfloat16 = any(getattr(leaf, "dtype", leaf) is torch.bfloat16 for leaf in leaves)
        if origin[0].__name__ == name and not (multiplies and in_bfloat16):
            return origin
    raise AssertionError(f"the sweep never calls {name}")


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_passes_its_samples(name, device):
    if name == "activate_backward_fp8" and DeviceLimits.of(device).arch != 90:
        pytest.skip("needs Hopper")
    origin = first_call_of(name, DeviceLimits.of(device)._replace(sm_limited=device.type == "cpu"))
    if device.type == "cuda":
        assert find_fault(origin, [variant.compile() for variant in Variant.all_of(origin)]) is None
    else:
        for sample in samples_of(origin):
            assert sample.fault(origin[0], device, lambda: None) is None


def test_a_write_beside_a_tensor_fails_a_sample():
    def strays(src, dst, *rest):
        reference_kernels.permute(src, dst, *rest)
        dst.data.as_strided((1,), (1,), dst.data.storage_offset() - 1).zero_()

    rows = Rows(torch.empty(2, 40))
    (sample,) = samples_of((triton_kernels.permute, (rows, rows, Span(2), 1, H200), {}))
    assert sample.fault(strays, CPU, lambda: None).startswith("1 values of argument 1 differ")


def test_a_variant_does_not_serve_rows_that_are_less_well_aligned():
    def call(rows):
        return triton_kernels.permute, (Rows(rows), Rows(rows), Span(2), 1, H200), {}

    aligned, shifted = torch.empty(2, 32)[:, :16], torch.empty(2, 32)[:, 1:17]
    for rows, other, serves in (aligned, shifted, False), (shifted, aligned, True):
        assert Variant.all_of(call(rows))[0].serves(launches_of(call(other))[0]) == serves


def once_wrong(ranks, experts, top_k):
    case = Case((40,) * ranks, experts, 128, top_k, 64, id_dtype=torch.int32)
    with dispatcher("nvshmem", case) as ep:
        round_trip(ep, case, "expert")


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ONCE_WRONG[:3], ids=str)
def test_uneven_splits_with_int32_ids(shape, on_ranks):
    on_ranks(shape[0], once_wrong, *shape)


def with_a_cold_cache(cache):
    os.environ["TRITON_CACHE_DIR"] = cache
    case = Case((9,), hidden=40)
    with dispatcher("nvshmem", case) as ep, torch.no_grad():
        inputs, graph = (oracle := oracle_for(ep, case)).inputs(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), torch.autocast("cuda"), torch.device("cuda"):
            batch = ep.dispatch(*inputs, capacity=99)
        graph.replay()
        oracle.check_batch(batch, "expert", capacity=99)
        checked = sum(name.endswith(".verdict") for *_, names in os.walk(cache) for name in names)

        # To the check, a reference that writes nothing makes the kernel look wrong.
        with (
            mock.patch.object(reference_kernels, "zero_gaps", lambda *_: None),
            pytest.raises(MoECommError, match="made a wrong zero_gaps kernel"),
        ):
            ep.dispatch(*inputs, capacity=999, align=8)
        round_trip(ep, case, "expert", capacity=99)
    return checked


@pytest.mark.gpu
def test_a_first_call_is_checked_within_a_capture_and_a_wrong_kernel_is_not_run(tmp_path):
    with Pool(1) as pool:
        assert pool.run(with_a_cold_cache, str(tmp_path)) == [1]


def test_a_sample_ordered_by_round_gives_each_row_one_token():
    """Two threads would race for a row's source, and a right kernel could then fail its check."""
    origins = (origin for seed in range(12) for origin in calls_for(seed, H200))
    placing = (origin for origin in origins if origin[0] is triton_kernels.build_recv_maps)
    samples = [s for origin in placing for s in samples_of(origin) if s.args[10] is not None]
    assert len(samples) > 5
    for sample in samples:
        sample.reference(*sample.args)
        maps, round_ = sample.args[1], sample.args[5].round
        rows = maps.rows[slice(*maps.bounds[round_ : round_ + 2].tolist())]
        assert rows.min() >= -1 and len(rows[rows >= 0].unique()) == (rows >= 0).sum() > 0
