"""Calls that recur are replayed from tapes. Without a GPU there are no launches to tape."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from harness import LAYOUTS, dispatcher, oracle_for, round_trip
from oracle import Case, spread
from test_gradients import compare, through

from moe_comm import FP8Options, quantize_fp8, tape
from moe_comm.shape import Target

CASE = Case((6, 20, 3))


def calls(ep, case):
    oracle, kept = oracle_for(ep, case), []
    for layout in LAYOUTS:
        options = {"layout": layout, "align": 8 if layout == "expert" else 1, "capacity": 2400}
        kept.append(batch := round_trip(ep, case, **options)[0])
        x, ids, weights = oracle.inputs()
        cast = ep.dispatch_send(x, ids, weights, fp8=True, **options)
        again = ep.dispatch(x, plan=batch.plan, out=torch.empty_like(batch.tokens))
        oracle.check_rows(cast.wait().tokens, quantize_fp8(oracle.x)[0], layout, options["align"])
        oracle.check_batch(again, **options)
        y = oracle.experts(batch, layout, options["align"])
        oracle.check_sum(ep.combine_send(y, batch.plan, out=spread(x)).wait(), layout)
        y = ep.combine_buffer(batch.plan).copy_(y)
        oracle.check_sum(ep.combine(y, batch.plan, zero_copy=True), layout)
    return kept


def replays(backend):
    small, large = replace(CASE, max_tokens=600), Case((600, 0, 9), max_tokens=600, strided=True)
    with dispatcher(backend, small, zero_copy_rows=15000) as ep:
        # These are kept, so that later tensors lie elsewhere.
        kept = [calls(ep, case) for case in (small, large) * 2]
        with mock.patch.object(tape, "record", side_effect=AssertionError("taped twice")):
            for seed, case in enumerate((small, large, small), 1):
                kept.append(calls(ep, replace(case, seed=seed)))
        x, ids, weights = oracle_for(ep, small).inputs()
        for wrong in {"align": 8.0}, {"topk_idx": ids.cpu()}, {"x": x.clone().requires_grad_()}:
            given = {"x": x, "topk_idx": ids, "topk_weights": weights, "align": 8} | wrong
            with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
                ep.dispatch_send(**given, capacity=2400, fp8=True)


@pytest.mark.parametrize("backend", ["nvshmem", "worst-3x2", "nvshmem-8x1"])
@pytest.mark.gpu
def test_replays_give_the_same_results_and_the_same_errors(backend, on_ranks):
    on_ranks(3, replays, backend)


def waiting_calls(ep, case):
    oracle = oracle_for(ep, case)
    x, ids, weights = oracle.inputs()
    for layout, align in ("expert", 8), ("rank", 1):
        batch, _ = round_trip(ep, case, layout, align)
        oracle.check_batch(ep.dispatch(x, plan=batch.plan), layout, align)
        for fp8 in True, FP8Options(column_major=True):
            cast = ep.dispatch(x, ids, weights, layout=layout, align=align, fp8=fp8)
            for actual, expected in zip(
                (cast.tokens, cast.scales), quantize_fp8(oracle.x), strict=True
            ):
                oracle.check_rows(actual, expected, layout, align)
        y = ep.combine_buffer(batch.plan).copy_(oracle.experts(batch, layout, align))
        oracle.check_sum(ep.combine(y, batch.plan, zero_copy=True), layout)
    compare(oracle, lambda *inputs: through(ep, oracle, "expert", *inputs))
    return batch


def waiting_replays(sms):
    case = Case((40, 20, 33), hidden=512, max_tokens=64, num_sms=sms, dtype=torch.float32)
    with dispatcher("nvshmem", case, zero_copy_rows=1000) as ep:
        kept = [waiting_calls(ep, case) for _ in range(2)]
        with mock.patch.object(tape, "record", side_effect=AssertionError("taped twice")):
            kept += [waiting_calls(ep, replace(case, seed=seed)) for seed in range(1, 5)]
        assert len({len(batch.tokens) for batch in kept}) > 1
        # Rank 0 replays its send, and then learns of more rounds, or of no rows.
        others = [{"tokens": (40, 150, 33)}, {"tokens": (40, 9, 70)}, {"routing": "one"}, {}]
        for seed, changes in enumerate(others * 3):
            with mock.patch.object(tape, "record", wraps=tape.record) as record:
                batch = waiting_calls(ep, replace(case, seed=seed % 4, **changes))
            assert seed < 8 or not record.called
        with pytest.raises(ValueError, match="y has shape"):
            ep.combine(batch.tokens[1:], batch.plan)


@pytest.mark.parametrize("sms", [None, 2])
@pytest.mark.gpu
def test_a_replay_serves_any_number_of_rows(sms, on_ranks):
    on_ranks(3, waiting_replays, sms)


def test_a_tape_moves_addresses_within_slots_and_no_others():
    played = []

    class Stretch(list):
        def add(self, *step):
            self.append(step)

        def play(self, bases, stream):
            for _, values, patches in self:
                moves = {index: bases[slot] for index, slot in patches}
                played.append([value + moves.get(at, 0) for at, value in enumerate(values)])

    native, own = mock.Mock(Tape=Stretch), torch.zeros(4)

    def launches(x, out):
        values = x[2].data_ptr(), own.data_ptr(), out[1, 1].data_ptr(), 2, tape.RowCount(len(out))
        return [tape.Launch(None, values, (0, 1, 2))]

    slots = [torch.zeros(3, 5), None, torch.zeros(2, 4)]
    stretches = tape.cut(native, [launches(slots[0], slots[2])], slots)
    recorded = tape.Tape(Target(1, True, 0), stretches, slots, [2], lambda slots, _: slots[2], [2])
    out = recorded.run([x := torch.zeros(3, 5), None, None], 9, None, 0)
    assert out.shape == (9, 4) and out.data_ptr() != slots[2].data_ptr()
    assert played == [list(launches(x, out)[0].values)]
    assert tape.cut(native, [[]], [x[:, :2], x[:, 2:]]) is None


def test_stages_carry_profiler_ranges(device):
    case = Case((9,))
    with dispatcher("nvshmem" if device.type == "cuda" else "gloo", case) as ep:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            round_trip(ep, case, "expert")
        names = {event.name for event in profile.events() if event.name.startswith("moe_comm.")}
    stages = "dispatch route pack send wait place pull combine push sum"
    assert names == {f"moe_comm.{stage}" for stage in stages.split()}
