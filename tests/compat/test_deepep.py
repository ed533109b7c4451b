"""The adapter against DeepEP's recorded outputs, and beyond DeepEP's limits."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from support.deepep_checks import (
    CASE,
    MESSY,
    MIB,
    aligned,
    check_close,
    check_compact,
    check_in_slot_order,
    experts,
    routed,
)
from support.harness import DATA, as_deep_ep, marked, stall
from support.oracle import Oracle, assert_same, bits, gain, spread

import moe_comm
from moe_comm import MoECommError, QuantFormat, quantize


def recording(backend):
    recorded = torch.load(DATA / "deepep-ranks4.pt")[dist.get_rank()]
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        rank, device = dist.get_rank(), oracle_of(replace(CASE, tokens=(1,) * 4)).x.device
        given = {name: value.to(device) for name, value in recorded["inputs"].items()}
        size = deep_ep.Buffer.get_low_latency_rdma_size_hint(8, 2048, 4, 16)
        buffer = deep_ep.Buffer(dist.group.WORLD, MIB, size, low_latency_mode=True)
    ids, weights = given["topk_idx"], given["topk_weights"]
    for _ in range(2):  # The second pass reuses the launch plans.
        got = routed(buffer, ids, 16)
        rows, got["recv_topk_idx"], got["recv_topk_weights"], counts, handle, _ = buffer.dispatch(
            given["x"], **got, topk_idx=ids, topk_weights=weights, expert_alignment=4
        )
        assert got.pop("num_tokens_per_rdma_rank") is None
        got |= {"recv_x": rows, "per_expert_list": torch.tensor(counts)}
        got["rank_prefix_column"] = handle[0][:, rank]
        y = (rows.float() * (rank + 1.5)).bfloat16()
        got["combined_x"], got["combined_topk_weights"], _ = buffer.combine(
            y, handle, got["recv_topk_weights"], given["bias"]
        )
        forms = {"fp8": (0, 0), "fp8_pow2": (1, 0), "fp8_ue8m0": (1, 1), "bf16": None}
        for name, form in forms.items():
            options = (
                {"use_fp8": False}
                if form is None
                else {"round_scale": form[0], "use_ue8m0": form[1]}
            )
            rows, counts, handle, _, _ = buffer.low_latency_dispatch(
                given["ll_x"], ids, 8, 16, **options
            )
            valid = torch.arange(32, device=device) < counts[:, None]
            got[f"ll_{name}_x"] = rows[valid] if form is None else rows[0].view(torch.uint8)[valid]
            if form is not None:
                got[f"ll_{name}_scales"] = rows[1][valid]
                got[f"ll_{name}_scale_strides"] = torch.tensor(rows[1].stride())
        y = (rows * (torch.arange(4, device=device)[:, None, None] + 4 * rank + 1.5)).bfloat16()
        got["ll_recv_count"], got["ll_combined_x"] = (
            counts,
            buffer.low_latency_combine(y, ids, weights, handle)[0],
        )
        assert got.keys() == recorded["outputs"].keys()
        for name, expected in recorded["outputs"].items():
            assert_same(got[name], expected)
        buffer.get_next_low_latency_combine_buffer(handle).copy_(y)
        out, _, _ = buffer.low_latency_combine(y * 0, ids, weights, handle, zero_copy=True)
        assert_same(out, got["ll_combined_x"])
    buffer.destroy()


@pytest.mark.parametrize("backend", marked("gloo", "model", "nvshmem", "gloo-gpu"))
def test_every_recorded_output_is_reproduced(backend, on_ranks):
    on_ranks(4, recording, backend)


def normal_round_trip(buffer, oracle, **options):
    x, ids, weights = oracle.inputs()
    keywords = routed(buffer, ids, oracle.case.experts) | options
    rows, *routing, counts, handle, event = buffer.dispatch(
        x, topk_idx=ids, topk_weights=weights, **keywords
    )
    check_compact(oracle, rows, *routing, options.get("num_worst_tokens"))
    assert (
        counts == ([] if "num_worst_tokens" in options else aligned(oracle, 1)) and not event.event
    )
    out, sums, _ = buffer.combine(experts(oracle, rows, "rank"), handle, routing[1])
    oracle.check_sum(out, "rank")
    assert_same(sums, torch.where(ids >= 0, weights, 0))
    return handle


def any_shape(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        buffer = deep_ep.Buffer(dist.group.WORLD, MIB if "x" not in backend else 4 * MIB)
    long = replace(MESSY, tokens=(25, 0, 9), hidden=5000, strided=True)
    for case in MESSY, replace(CASE, experts=2, top_k=33, routing="messy", hidden=7), long:
        oracle = oracle_of(case)
        handle = normal_round_trip(buffer, oracle)
    assert handle.route.view.rounds > 2
    normal_round_trip(buffer, oracle, num_worst_tokens=25 * dist.get_world_size())
    owners = torch.bucketize(
        oracle.tokens_here, torch.tensor(oracle.ends).to(oracle.ids), right=True
    )
    starts = torch.tensor([0, *oracle.ends]).to(owners)
    assert len(handle) == 6 and handle[4].dtype == torch.bool
    assert_same(handle[3], (oracle.tokens_here - starts[owners]).int())

    # A handle takes rows of any other kind, even those that are too wide for its rounds.
    oracle = oracle_of(MESSY)
    handle = normal_round_trip(buffer, oracle)
    wide, codes = oracle.x.repeat(1, 3), (oracle.x * 9).to(torch.int8)
    for source in wide, codes, oracle.ids:
        rows, *nothing, _ = buffer.dispatch(source[oracle.mine], handle=handle)
        oracle.check_rows(rows, source, "rank")
        assert nothing == [None] * 4
    pair = codes.repeat(1, 5).view(torch.float8_e4m3fn), oracle.weights
    rows = buffer.dispatch((pair[0][oracle.mine], spread(pair[1][oracle.mine])), handle=handle)[0]
    for part, source in zip(rows, pair, strict=True):
        oracle.check_rows(part, source, "rank")
    biases = wide[oracle.mine], spread(wide[oracle.mine] * 2)
    out = buffer.combine(wide[oracle.tokens_here], handle, bias=biases)[0]
    check_close(out, wide[oracle.mine].float() * (3 + handle[4].sum(1, keepdim=True)))

    buffer.destroy()
    with pytest.raises(MoECommError, match="destroyed"):
        normal_round_trip(buffer, oracle)


def test_one_small_buffer_takes_any_shape_and_token_count(small_backend, on_ranks):
    on_ranks(3, any_shape, small_backend)


def own_layouts(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        buffer = deep_ep.Buffer(dist.group.WORLD, 4 * MIB)
    oracle = oracle_of(MESSY)
    x, ids, weights = oracle.inputs()
    keywords = routed(buffer, ids, MESSY.experts)
    visited = torch.stack([torch.isin(ids, held).any(1) for held in oracle.held], dim=1)
    assert_same(keywords["is_token_in_rank"], visited)
    assert_same(keywords["num_tokens_per_rank"], visited.sum(0).int())
    assert_same(keywords["num_tokens_per_expert"], ids[ids >= 0].bincount(minlength=14).int())
    if (per_node := keywords.pop("num_tokens_per_rdma_rank")) is not None:
        assert_same(per_node, visited.view(-1, 3, 2).any(2).sum(0).int())
    assert (per_node is None) == ("x" not in backend)

    rows, *routing, counts, handle, _ = buffer.internode_dispatch(x, **keywords, expert_alignment=4)
    oracle.check_rows(rows, oracle.x, "rank")
    assert routing == [None, None] and counts == aligned(oracle, 4)
    oracle.check_sum(buffer.internode_combine(experts(oracle, rows, "rank"), handle)[0], "rank")

    # The route follows is_token_in_rank where that leaves a rank out.
    keywords["is_token_in_rank"][:, 1] = False
    rows, *_, counts, _, _ = buffer.dispatch(x, topk_idx=ids, topk_weights=weights, **keywords)
    assert (len(rows), counts) == (
        (0, [0] * len(counts))
        if oracle.rank == 1
        else (len(oracle.tokens_here), aligned(oracle, 1))
    )
    if len(x):
        keywords["is_token_in_rank"][4] = True
        with pytest.raises(ValueError, match=r"is_token_in_rank\[4, \d\] is set.*Pass the layout"):
            buffer.dispatch(x, topk_idx=ids, topk_weights=weights, **keywords)


def test_routes_follow_is_token_in_rank(small_backend, on_ranks):
    on_ranks(3, own_layouts, small_backend)


def low_latency(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        size = deep_ep.Buffer.get_low_latency_rdma_size_hint(32, 72, dist.get_world_size(), 36)
        buffer = deep_ep.Buffer(dist.group.WORLD, 2 * MIB, size, True)
    oracle = oracle_of(MESSY).sharing_rows()
    (x, ids, weights), ranks = oracle.inputs(), dist.get_world_size()
    seen, waited = torch.ones_like(oracle.counts).int(), ids.new_zeros(2, ranks)
    buffer.low_latency_dispatch(x, ids, 32, 14, seen * 0, waited[0] * 0, False)
    x.cpu()
    dist.barrier()
    stall(x, 0.3 * (oracle.rank == 2))
    rows, counts, handle, _, hook = buffer.low_latency_dispatch(
        x, ids, 32, 14, seen, waited[0], False
    )
    oracle.check_rows(rows, oracle.x, "batched")
    assert hook is None and handle[2:] == (32, 72, 14) and torch.equal(seen, oracle.counts + 1)
    assert backend == "gloo" or oracle.rank == 2 or waited[0].argmax() == 2
    if x.is_cuda and oracle.rank != 2:  # The stall is of 4.5e8 cycles, which are fewer ns.
        assert waited[0, 2] > 3.9e8
    assert_same(counts, oracle.counts.int())
    ends = torch.tensor(oracle.ends).to(ids)
    for expert, (sources, runs) in enumerate(zip(handle[0], handle[1], strict=True)):
        tokens = oracle.token_of_row[oracle.expert_of_row == expert]
        owners = torch.bucketize(tokens, ends, right=True)
        assert_same(
            sources[: len(tokens)], (tokens - torch.cat([ends[:1] * 0, ends])[owners]).int()
        )
        each = owners.bincount(minlength=ranks)
        assert_same(runs, (each.cumsum(0) - each) * 2**32 + each)

    # Two zero-copy combines in flight, with weights that the dispatch never saw.
    y, calls = experts(oracle, rows, "batched"), []
    for scale in 1, 2:
        buffer.get_next_low_latency_combine_buffer(handle).copy_(y * scale)
        options = {
            "zero_copy": True,
            "return_recv_hook": True,
            "combine_wait_recv_cost_stats": waited[1],
        }
        calls.append(buffer.low_latency_combine(y, ids, weights, handle, **options))
    for scale, (out, _, hook) in enumerate(calls, 1):
        hook()
        check_in_slot_order(oracle, out / scale)
    check_in_slot_order(oracle, buffer.low_latency_combine(y, ids, weights, handle, True)[0])
    with pytest.raises(MoECommError, match="enable_shrink=True"):
        buffer.low_latency_clean_mask_buffer()


def test_low_latency_handles_statistics_and_zero_copy(small_backend, on_ranks):
    on_ranks(3, low_latency, small_backend)


def nvfp4(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        buffer = deep_ep.Buffer(dist.group.WORLD, 0, 8 * MIB, True)
    oracle, form = oracle_of(replace(CASE, tokens=(64, 64, 3), experts=6)), QuantFormat("nvfp4")
    (x, ids, _), held = oracle.inputs(), len(oracle.local)
    scale, size = x.new_full((held,), 500.0, dtype=torch.float32), 64 * dist.get_world_size()
    expected = quantize(oracle.x, form, global_scale=scale[0])
    for hooked in True, False:
        options = {"use_nvfp4": True, "x_global_scale": scale, "return_recv_hook": hooked}
        (data, scales), *_, hook = buffer.low_latency_dispatch(
            x, ids, 64, 6, use_fp8=False, **options
        )
        hooked and hook()
        assert data.shape == (size, 128, held) and data.permute(2, 0, 1).is_contiguous()
        assert scales.shape == (32, 4, -(-size // 128), 4, 4, held)
        assert scales.dtype == torch.float8_e4m3fn
        assert scales.permute(5, 2, 4, 0, 1, 3).is_contiguous()
        oracle.check_rows(data.permute(2, 0, 1), expected[0], "batched")
        by_row = bits(scales).permute(5, 2, 1, 0, 4, 3).reshape(held, -1, 16)
        oracle.check_rows(by_row, expected[1].view(torch.uint8), "batched")
    with pytest.raises(ValueError, match="Pass use_fp8=False"):
        buffer.low_latency_dispatch(x, ids, 64, 6, use_nvfp4=True)
    with pytest.raises(TypeError, match=r"(?s)^global_scale has dtype.*is x_global_scale"):
        buffer.low_latency_dispatch(x, ids, 64, 6, use_fp8=False, use_nvfp4=True, x_global_scale=x)


def test_nvfp4_arrives_as_flashinfer_reads_it(small_backend, on_ranks):
    on_ranks(3, nvfp4, small_backend)


def test_size_hints_and_events():
    moe_comm.compat.install()
    from deep_ep import Buffer, Config, EventHandle, EventOverlap

    assert Buffer.get_low_latency_rdma_size_hint(8, 2048, 4, 4) == 532_864  # As in DeepEP.
    hints = [Buffer.get_low_latency_rdma_size_hint(128, 7168, n, 256) for n in (2, 8, 16, 32, 64)]
    assert [size // MIB for size in hints] == [170, 108, 624, 1268, 1820]  # The manual's table.
    assert hints[-1] == 1_908_410_496
    assert Config().get_nvl_buffer_size_hint(14336, 8) == 335_709_824
    assert Config().get_rdma_buffer_size_hint(14336, 8) == 0
    assert Config(24, 8, 512, 16, 120).get_rdma_buffer_size_hint(14336, 32) == 201_628_416
    calls, event = [], EventOverlap(EventHandle())
    event.register_hook_after_wait(lambda: calls.append(1))
    with event(release_handle=True), EventOverlap():
        assert not calls
    assert calls == [1] and event.event is None
    with pytest.raises(AssertionError, match="no event"):
        event.current_stream_wait()


def graphs(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        buffer = deep_ep.Buffer(dist.group.WORLD, 0, 16 * MIB, True)
    first, graph = oracle_of(CASE), torch.cuda.CUDAGraph()
    x, ids, weights = inputs = first.inputs()
    gains = gain(first.local)[:, None, None]
    with torch.cuda.graph(graph):  # With no call before it, and an odd number of calls.
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, 32, 12, use_fp8=False, return_recv_hook=True
        )
        hook()
        out, event, _ = buffer.low_latency_combine(
            (rows * gains).bfloat16(), ids, weights, handle, async_finish=True
        )
        event.current_stream_wait()
        keywords = routed(buffer, ids, 12) | {"num_worst_tokens": 32 * dist.get_world_size()}
        compact = buffer.dispatch(x, topk_idx=ids, topk_weights=weights, **keywords)[:3]
    for seed in range(1, 4):
        oracle = oracle_of(replace(CASE, seed=seed))
        for static, new in zip(inputs, oracle.inputs(), strict=True):
            static.copy_(new)
        graph.replay()
        check_in_slot_order(oracle, out)
        check_compact(oracle, *compact, keywords["num_worst_tokens"])
        normal_round_trip(buffer, oracle_of(MESSY))

    normal_round_trip(buffer, Oracle(oracle.case, oracle.rank, "cpu"))


@pytest.mark.parametrize("backend", marked("nvshmem", "nvshmem-3x2"))
def test_graphs_and_cpu_tensors_beside_a_gpu(backend, on_ranks):
    on_ranks(3, graphs, backend)


def test_run_reaches_child_processes_and_nothing_else_shadows_deepep(tmp_path):
    (tmp_path / "deep_ep.py").write_text("REAL = True\n")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path[::-1]])}
    variables["PYTHONPATH"] = variables["PYTHONPATH"].replace(str(moe_comm.compat.FOLDER), "")

    def python(*words):
        return subprocess.run(
            [sys.executable, *words], env=variables, capture_output=True, text=True, timeout=120
        )

    child = "import deep_ep.utils; exit(7 * hasattr(deep_ep, 'Buffer'))"
    parent = f"import subprocess, sys; exit(subprocess.call([sys.executable, '-c', {child!r}]))"
    assert python("-m", "moe_comm", "run", "--", sys.executable, "-c", parent).returncode == 7
    shown = "import os; print(*map(os.getenv, ['EP_DISABLE_GIN', 'VLLM_DEEPEP_BUFFER_SIZE_MB']))"
    for mode, expected in ("deepep_low_latency", "1 0\n"), ("deepep_high_throughput", "1 None\n"):
        assert python("-m", "moe_comm", "run", sys.executable, "-c", shown, mode).stdout == expected
    late = python("-c", "import moe_comm, deep_ep; assert deep_ep.REAL; moe_comm.compat.install()")
    assert "deep_ep has been imported already" in late.stderr
