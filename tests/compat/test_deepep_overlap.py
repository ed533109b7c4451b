"""The low-latency calls that SGLang adds: a combine that follows a GEMM, and NVFP4 by token."""

import os
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.deepep_checks import CASE, MIB, check_in_slot_order, experts
from support.harness import as_deep_ep, marked, stall

from moe_comm import MoECommError


def dispatched(deep_ep, oracle):
    buffer = deep_ep.Buffer(dist.group.WORLD, 0, 32 * MIB, True)
    (x, ids, weights), most = oracle.inputs(), oracle.case.max_tokens
    rows, counts, handle, *_ = buffer.low_latency_dispatch(x, ids, most, 12, use_fp8=False)

    def combine(y, **signals):
        options = {"overlap": bool(signals), "return_recv_hook": True}
        out, _, hook = buffer.low_latency_combine(y, ids, weights, handle, **options, **signals)
        hook()
        return out

    check_in_slot_order(oracle, combine(y := experts(oracle, rows, "batched")))
    return buffer, y, counts, combine


@contextmanager
def beside(like, work):
    """Runs `work` late, on another stream or thread."""
    if like.is_cuda:
        (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            stall(like, 0.05)
            work()
        yield
        torch.cuda.synchronize()
    else:
        (thread := threading.Timer(0.2, work)).start()
        yield
        thread.join()


def follows(backend, by_block):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        _, results, counts, combine = dispatched(deep_ep, oracle := oracle_of(CASE))
        starts = torch.arange(0, results.shape[1], 5 if by_block else 999, device=counts.device)
        done, y = (
            7 * (starts < counts[:, None]).int().flatten(),
            torch.full_like(results, torch.nan),
        )
        signal, last = done.clone(), int(done.nonzero()[-1])
        signal[last], (expert, block) = 6, divmod(last, len(starts))
        y[:expert], y[expert, : starts[block]] = results[:expert], results[expert, : starts[block]]
        options = {"src_signals": signal, "src_signal_expect_value": 7}
        if by_block:
            options = {
                "comp_signal": signal,
                "packed_recv_count": counts,
                "block_m": 5,
                "threshold": 7,
            }
        with beside(y, lambda: (y.copy_(results), signal.copy_(done))):
            out = combine(y, **options)
        check_in_slot_order(oracle, out)


@pytest.mark.parametrize("by_block", [True, False])
def test_a_combine_waits_for_the_gemms_signals(by_block, small_backend, on_ranks):
    on_ranks(3, follows, small_backend, by_block)


def sends_early(tokens):
    """The first expert's rows are spoilt before the last expert's are written."""
    case = replace(CASE, tokens=tokens, max_tokens=max(tokens), routing="distinct")
    with as_deep_ep("nvshmem") as (deep_ep, oracle_of):
        _, results, counts, combine = dispatched(deep_ep, oracle := oracle_of(case))
        starts = torch.arange(0, results.shape[1], 5, device=counts.device)
        done, y = (starts < counts[:, None]).int(), torch.full_like(results, torch.nan)
        combine(results, comp_signal=done.flatten(), block_m=5, threshold=1)
        signal = torch.zeros_like(done)

        def gemm():
            y[:-1], signal[:-1] = results[:-1], done[:-1]
            stall(y, 0.3)
            y[0], y[-1], signal[-1] = -results[0], results[-1], done[-1]

        gemm()  # A kernel that is loaded later would wait for the combine.
        y.fill_(torch.nan), signal.zero_()
        torch.cuda.synchronize()
        dist.barrier()
        with beside(y, gemm):
            out = combine(y, comp_signal=signal.flatten(), block_m=5, threshold=1, num_sms=1)
        check_in_slot_order(oracle, out)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [(32, 9, 20), (700, 0, 600)])
def test_finished_blocks_leave_while_the_gemm_runs(tokens, on_ranks):
    on_ranks(3, sends_early, tokens)


def never_signals(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        dispatched(deep_ep, oracle := oracle_of(CASE))  # So that no compile outlasts the timeout.
        with mock.patch.dict(os.environ, MOE_COMM_TIMEOUT="3"):
            buffer, y, counts, combine = dispatched(deep_ep, oracle)
        with pytest.raises(ValueError, match="comp_signal has 1 entries"):
            combine(y, comp_signal=counts[:1], threshold=1)
        stuck, signals = dist.get_rank() == 1, torch.ones_like(counts)
        time.sleep(1 - stuck)
        with pytest.raises(MoECommError, match="did not reach" if stuck else "no answer"):
            combine(y, src_signals=signals, src_signal_expect_value=1 + stuck)
            buffer._engines.base().faults.check()
        dist.barrier()


@pytest.mark.parametrize("backend", marked("gloo", "model", "nvshmem"))
def test_signals_that_never_come_are_an_error_on_every_rank(backend, on_ranks):
    on_ranks(3, never_signals, backend)


def by_token(backend, hooked):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        oracle, buffer = oracle_of(CASE), deep_ep.Buffer(dist.group.WORLD, 0, 8 * MIB, True)
        _, ids, weights = oracle.inputs()
        raw = oracle.x.view(torch.uint8)
        data, scales, own = raw[:, :128], raw[:, 128:144], oracle.x[:, 0].float()
        given = data[oracle.mine], scales[oracle.mine], ids, 32, 12
        options = {"per_token_scale": own[oracle.mine], "return_recv_hook": hooked}
        for swizzle in False, True:
            (rows, blocks, each), _, handle, _, hook = buffer.low_latency_dispatch_fp4(
                *given, **options, swizzle_scales=swizzle
            )
            if hooked:
                hook()
            blocks = blocks.view(torch.uint8)
            if swizzle:  # From [row in 32, quarter, tile, byte, word, expert].
                blocks = (
                    blocks.permute(5, 2, 1, 0, 4, 3).flatten(4).flatten(1, 3)[:, : rows.shape[1]]
                )
            for actual, expected in (rows, data), (blocks, scales), (each[..., None], own[:, None]):
                oracle.check_rows(actual, expected, "batched")
        plain = buffer.low_latency_dispatch(oracle.inputs()[0], ids, 32, 12, use_fp8=False)[0]
        y = experts(oracle, plain, "batched")
        check_in_slot_order(oracle, buffer.low_latency_combine(y, ids, weights, handle)[0])


@pytest.mark.parametrize("hooked", [False, True])
def test_nvfp4_rows_arrive_with_both_kinds_of_scale(hooked, small_backend, on_ranks):
    on_ranks(3, by_token, small_backend, hooked)
