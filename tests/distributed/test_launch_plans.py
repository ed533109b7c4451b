"""A launch plan is built once for a set of options, and then serves every call that has them."""

import gc
import re
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.decode_model import unflatten
from support.gradients import compare, through
from support.harness import GPU, LAYOUTS, ROOT, dispatcher, marked, oracle_for, round_trip
from support.oracle import Case, assert_same, spread
from torch.multiprocessing.reductions import StorageWeakRef

from moe_comm import FP8Options, quantize_fp8
from moe_comm.formats.maps import RecvMaps
from moe_comm.formats.rows import Rows, Span
from moe_comm.plan import BatchMeta
from moe_comm.runtime.args import CallArgs
from moe_comm.runtime.dispatch import DispatchStages
from moe_comm.runtime.launch_plan import Stages, assemble
from moe_comm.transports.nvshmem import build, copy, decode, rdma, signals
from moe_comm.utils.device import DeviceLimits
from moe_comm.utils.launch import NativeKernel
from moe_comm.utils.symbolic import Scalar, evaluate, maximum, minimum

CASE = Case((6, 20, 3))
ALONE = "nvshmem" if GPU else "model"


@contextmanager
def only_known_plans(ep):
    """Fails a call that builds a plan, or that runs its stages without one."""
    refuse = {"side_effect": AssertionError("no plan was ready")}
    with mock.patch.object(Stages, "__init__", **refuse):
        yield
    assert ep._engine._launch_plans


@torch.no_grad()
def any_form(ep, case, layout, capacity, way):
    oracle = oracle_for(ep, case)
    send, back = (getattr(ep, name + way) for name in ("dispatch", "combine"))
    batch = send(*oracle.inputs(), layout=layout, capacity=capacity)
    batch = batch.wait() if way else batch
    out = back(oracle.experts(batch, layout), batch.plan)
    oracle.check_sum(out.wait() if way else out, layout)
    oracle.check_batch(batch, layout, capacity=capacity)


def one_plan(backend):
    with dispatcher(backend, CASE) as ep:
        # Every rank has at most a round of tokens, or else more: those are routed differently.
        small = ep._engine.config.most_direct_tokens
        for layout, capacity, first, *others in (
            ("batched", 200, (2, 3, 1), (small, 0, 5), (1, 1, 1), (0, 0, 0)),
            ("expert", None, (2, 3, 1), (0, small, 1), (0, 0, 0), (7, 4, 2)),
            ("rank", None, (33, 40, 35), (100, 33, 64), (65, 70, 90), (34, 33, 33)),
        ):
            any_form(ep, replace(CASE, tokens=first), layout, capacity, "")
            with only_known_plans(ep):
                for seed, (tokens, way) in enumerate(
                    zip(others, ("", "_send", "_async"), strict=True)
                ):
                    any_form(ep, replace(CASE, tokens=tokens, seed=seed), layout, capacity, way)
                any_form(ep, replace(CASE, tokens=first), layout, capacity, "_send")
                # Also after the asynchronous calls, which ran on a second stream.
                any_form(ep, replace(CASE, tokens=others[0]), layout, capacity, "")


def test_one_plan_serves_every_token_count_and_form_of_call(heap_backend, on_ranks):
    on_ranks(3, one_plan, heap_backend)


@torch.no_grad()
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


def other_tensors(backend):
    small, large = replace(CASE, max_tokens=600), Case((600, 0, 9), max_tokens=600, strided=True)
    with dispatcher(backend, small, zero_copy_rows=15000) as ep:
        # These are kept, so that later tensors lie elsewhere.
        kept = [calls(ep, case) for case in (small, large)]
        with only_known_plans(ep):
            kept += [calls(ep, replace(case, seed=1)) for case in (small, large)]
        x, ids, weights = oracle_for(ep, small).inputs()
        for wrong in {"align": 8.0}, {"topk_idx": ids.float()}, {"x": x.clone().requires_grad_()}:
            given = {"x": x, "topk_idx": ids, "topk_weights": weights, "align": 8} | wrong
            with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
                ep.dispatch_send(**given, capacity=2400, fp8=True)


@pytest.mark.parametrize("backend", marked("model", "nvshmem", "worst-3x2"))
def test_a_plan_follows_its_tensors_and_skips_no_check(backend, on_ranks):
    on_ranks(3, other_tensors, backend)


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


def any_rows(backend, sms):
    case = Case((40, 20, 33), hidden=512, max_tokens=64, num_sms=sms, dtype=torch.float32)
    with dispatcher(backend, case, zero_copy_rows=1000) as ep:
        for tokens in case.tokens, (70, 70, 70):
            waiting_calls(ep, replace(case, tokens=tokens))
        with only_known_plans(ep):  # Rank 0 sends, and then learns of more rounds, or of no rows.
            for changes in {"seed": 1}, {"tokens": (40, 150, 33)}, {"routing": "one"}:
                waiting_calls(ep, replace(case, **changes))


@pytest.mark.parametrize("sms", [None, 2])
@pytest.mark.parametrize("backend", marked("model", "nvshmem"))
def test_a_plan_serves_any_number_of_rows(backend, sms, on_ranks):
    on_ranks(3, any_rows, backend, sms)


@pytest.mark.parametrize("capacity", [None, 36])
def test_plans_are_told_apart_by_alignment_and_strides(capacity):
    """Tensors that differ only in alignment or strides, each after a plan for the one before."""
    case = Case((9,), routing="distinct")
    with dispatcher(ALONE, case) as ep:
        oracle, memory = oracle_for(ep, case), torch.zeros(4096, dtype=case.dtype, device=ep.device)
        x, *routing = oracle.inputs()
        for start, *strides in (
            (0, 64, 1),
            (1, 64, 1),
            (0, 80, 1),
            (0, 96, 1),
            (0, 65, 1),
            (0, 1, 9),
        ):
            view = memory.zero_().as_strided(x.shape, strides, start).copy_(x)
            batch = ep.dispatch(view, *routing, capacity=capacity)
            oracle.check_batch(batch, "expert", capacity=capacity)
            y = oracle.experts(batch, "expert")
            assert_same(ep.combine(y, batch.plan, out=view), ep.combine(y, batch.plan))


@pytest.mark.parametrize("capacity", [None, 36])
def test_a_plan_keeps_none_of_a_calls_tensors(capacity):
    """Compiled CUDA graphs refuse a call that does, be it the one that builds the plan."""
    case, touched, allocate = Case((9,)), [], CallArgs.allocate

    def watch(args, empty, shapes):
        allocate(args, empty, shapes)
        tensors = [v for v in vars(args).values() if isinstance(v, torch.Tensor) and v.numel()]
        touched.extend(StorageWeakRef(tensor.untyped_storage()) for tensor in tensors)

    with dispatcher(ALONE, case) as ep, mock.patch.object(CallArgs, "allocate", watch):
        for _ in range(2):
            x, ids, weights = (part.clone() for part in oracle_for(ep, case).inputs())
            batch = ep.dispatch(
                x.requires_grad_(), ids, weights.requires_grad_(), capacity=capacity
            )
            ep.combine(batch.tokens * 2, batch.plan).sum().backward()
            del x, ids, weights, batch
            gc.collect()
            assert len(touched) > 20 and all(storage.expired() for storage in touched)


def temporary(stages, tensor):
    rows = Rows(tensor)
    stages.context.kernels.permute(rows, rows, Span(1), 1, stages.context.limits)


FAULTS = {
    "unknown-pointer": (temporary, "may not outlive the launch plan"),
    "pytorch-operator": (lambda stages, tensor: tensor.zero_(), "called PyTorch's zero_"),
    "branch": (lambda stages, _: stages.args.num_tokens > 4, "known only at run time"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_stage_is_refused_when_its_plan_is_built(name, device):
    (stage, text), case, tensor = FAULTS[name], Case((9,)), torch.zeros(1, 8, device=device)
    with dispatcher(ALONE, case) as ep:
        faulty = mock.patch.object(DispatchStages, "pull", lambda stages: stage(stages, tensor))
        with faulty, pytest.raises(TypeError, match=text):
            ep.dispatch(*oracle_for(ep, case).inputs())
        round_trip(ep, case, "expert")  # Nothing was sent.


@pytest.mark.gpu
def test_the_extension_plays_a_plan_as_python_would(device):
    """Every kind of term decides which bytes a copy takes."""
    limits = DeviceLimits.of(device)
    native, zeros = build.load(limits.arch), torch.zeros(64, dtype=torch.uint8, device=device)
    kernel, n = NativeKernel(native.RowCopy(1, False, False), limits), Scalar(("value", "n", 0))
    source = torch.arange(200, dtype=torch.uint8, device=device).view(10, 20)[:, :9]
    start = maximum(minimum(n * 3 - 2, 20), n) // 2 + Scalar(("stride", "source", -2))
    bounds, args = torch.tensor([0, 1], device=device).int(), SimpleNamespace(source=source)
    src, dst = (
        copy.Side(copy.Plane(Scalar(("data_ptr", name, 0)) + at), copy.Plane(), None, None, None)
        for name, at in (("source", start), ("out", 0))
    )
    job = copy.Copy(src, dst, 1, 0, 0, 1, 1, bounds, zeros, -1, zeros[32:].view(torch.int32))
    play = assemble(native, [kernel.lower(job)])
    for args.n, expected in (0, 20), (5, 26), (9, 30), (50, 45):
        args.out = zeros.new_zeros(1)
        play(args, limits.stream())
        assert args.out.item() == evaluate(start.term, args) == expected


STRUCTS = copy.Plane, copy.Side, copy.Copy, copy.Sum, signals.Step, rdma.RdmaStep
STRUCTS += decode.Grid, decode.Receive, decode.Push, decode.Collect, RecvMaps, BatchMeta


@pytest.mark.parametrize("struct", STRUCTS, ids=lambda struct: struct.__name__)
def test_named_tuples_mirror_the_extensions_structs(struct):
    text = "".join(path.read_text() for path in (ROOT / "src/moe_comm/csrc").glob("*.h"))
    body = re.search(rf"struct {struct.__name__} {{(.*?)}};", re.sub(r"//.*", "", text), re.S)[1]
    assert tuple(re.findall(r"(\w+)[;,]", body)) == struct._fields
    bindings = (ROOT / "src/moe_comm/csrc").glob("*bindings.cpp")
    for count in re.findall(
        rf", {struct.__name__}, (\d+)>", "".join(map(Path.read_text, bindings))
    ):
        unflatten(struct, range(int(count)))


def test_stages_carry_profiler_ranges():
    case = Case((9,))
    for backend in ALONE, "gloo":
        with dispatcher(backend, case) as ep:
            with torch.profiler.profile(
                activities=[torch.profiler.ProfilerActivity.CPU]
            ) as profile:
                round_trip(ep, case, "expert")
            names = {event.name for event in profile.events() if event.name.startswith("moe_comm.")}
        stages = "dispatch route pack send wait place pull combine push sum"
        assert names == {f"moe_comm.{stage}" for stage in stages.split()}
