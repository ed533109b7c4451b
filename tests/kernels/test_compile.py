"""The Triton kernels compile for every supported architecture. None of this needs a GPU."""

import logging
import os
import re
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.harness import LAYOUTS, dispatcher, oracle_for
from support.oracle import Case

import moe_comm
from moe_comm.cli.launcher.pool import RankPool
from moe_comm.formats.experts import (
    Activated,
    Activation,
    Columns,
    GradientCasts,
    Quantised,
    RowWeights,
    Scoring,
)
from moe_comm.formats.maps import NodeRecvMaps, NodeSendMaps, SendMaps, SortedIds
from moe_comm.formats.node_message import MessageBanks, NodeMessageLayout, RankMap
from moe_comm.formats.placement import Replicas
from moe_comm.formats.routing import RecvRouting
from moe_comm.formats.rows import Rows, Span
from moe_comm.formats.spares import Costs, Spares
from moe_comm.runtime.combine import CombineStages
from moe_comm.runtime.combine_args import CombineMode
from moe_comm.runtime.dispatch_spec import DispatchSpec
from moe_comm.runtime.experts.schedule import Part, Schedule
from moe_comm.runtime.experts.spec import ExpertsSpec, Weights
from moe_comm.runtime.experts.stages import ExpertArgs, ExpertStages
from moe_comm.runtime.experts.waves import PullStages, WaveMaps
from moe_comm.runtime.opening import for_config
from moe_comm.utils.device import DeviceLimits, allocator
from moe_comm.utils.launch import NativeKernel, recorded, report_compile
from moe_comm.utils.symbolic import evaluate, term_of

SWITCH = "MOE_COMM_CHECK_KERNELS"  # A check needs a GPU.
ARCHS = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # The most KiB of shared memory for a block.
SHARED_KIB = 48  # What every GPU gives a block without being asked.
HOPPER_KIB = {"transpose_batch": 50, "cast_gradients": 112}  # These are for sm_90 alone.


@pytest.fixture(scope="module")
def compiler():
    """Two processes in which Triton compiles, whether or not it interprets in this one."""
    with RankPool(2, {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", SWITCH: "0"}) as pool:
        yield pool


@contextmanager
def compiling_for(arch):
    """Triton compiles and loads nothing. A kernel's handle is the compiled kernel itself."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    with mock.patch.object(CompiledKernel, "__getitem__", lambda k, _: setattr(k, "function", k)):
        yield


def launches_of(function, *args):
    with recorded() as launches:
        function(*args)
    return launches


def every_launch(limits):
    """The Triton launches for the plans of real calls, which the reference kernels run."""
    from moe_comm import triton_kernels

    case = Case((300, 300), experts=64, hidden=2880, top_k=8, max_tokens=304)
    with dispatcher("model", case, zero_copy_rows=2000) as ep:
        inputs, engine = oracle_for(ep, case).inputs(), ep._engine
        engine.context.status.drops_rows = True
        for layout in LAYOUTS:
            align, capacity = 16 if layout == "expert" else 1, 60 if layout == "batched" else None
            plan = ep.dispatch(*inputs, layout=layout, align=align, capacity=capacity).plan
        few = [part[:9] for part in inputs]
        ep.dispatch(*few, layout="batched", capacity=60, fp8=True)
        for given in few, (moe_comm.quantize_fp8(few[0]), *few[1:]), inputs:
            ep.dispatch(*given, layout="rank", zero_copy=True)
        ep.dispatch(*few, layout="rank", zero_copy=True, fp8=moe_comm.FP8Options(scale="ue8m0"))
        for fp8 in True, moe_comm.FP8Options(scale="ue8m0"):
            ep.dispatch(inputs[0], plan=plan, fp8=fp8)
        for kind, scale in ("mxfp8", None), ("nvfp4", torch.ones(1)):
            cast = {"quant": moe_comm.QuantFormat(kind), "global_scale": scale}
            ep.dispatch(*few, layout="rank", zero_copy=True, **cast)
            ep.dispatch(inputs[0], plan=plan, **cast)
        y = ep.combine_buffer(plan).zero_()
        for options in {}, {"fp8": True}, {"zero_copy": True}:
            ep.combine(y, plan, **options)
        by_slot = engine.combine_args(
            y, plan, mode=CombineMode(by_slot=True), biases=inputs[:1] * 2
        )
        engine.player(CombineStages, by_slot)  # Built but not played: this heap has no room.
        engine.combine_backward(y.clone(), y, plan, 0.5)
        weights = Weights(*(inputs[0].new_zeros(32, *size) for size in ((16, 2880), (2880, 8))))
        spec = ExpertsSpec(Activation(), False, None, True, True, True)
        plan = ep.dispatch(*inputs).plan
        stages = "keep", "expand", "row_weights", "grad_activation"
        (experts := ExpertArgs(engine, weights, spec, stages)).follow(engine.view(plan))
        engine.player(ExpertStages, experts)
        args = engine.dispatch_args(DispatchSpec(), *inputs, capacity=99)
        args.allocate(allocator(engine.device), args.new)
        schedule = Schedule(1, (Part(), Part()), range(0), 0)
        engine.player(PullStages, WaveMaps(args, schedule, None, 1).extend(args))
        adapters = for_config(engine, replace(engine.config, shares_rows=True, by_last_slot=True))
        for given, capacity in (inputs, None), (few, None), (few, 99):
            adapters.dispatch(adapters.dispatch_args(DispatchSpec(), *given, capacity=capacity))
        plans = [*engine._launch_plans.values(), *adapters._launch_plans.values()]
    with dispatcher("model-2x1", case, placement=range(64)) as ep:
        ep.dispatch(*few, layout="batched", fp8=True)
        plans += ep._engine._launch_plans.values()
    stages = [stage for play in plans for stage in play.__self__.launches.values()]
    calls = [
        (kernel.__name__, *(limits if isinstance(arg, DeviceLimits) else arg for arg in args))
        for stage in stages
        for kernel, args in stage
        if not isinstance(kernel, NativeKernel)
    ]
    # Two ranks cannot make nodes that have relays, and no plan has the adapter's layout.
    messages, words = NodeMessageLayout(replace(engine.config, ranks=32), 8), torch.zeros(8).int()
    sent = MessageBanks(words, words.long(), 1), NodeSendMaps(*[words] * 4), RankMap(words, words)
    received = RecvRouting(words, words.long(), 0, 0, 8), words, NodeRecvMaps(*[words] * 4)
    config, counters = replace(engine.config, experts=72), [words.long()] * 2
    replicas = Replicas.of([*range(64), *range(8)], config, None)
    choices, sorted_ids = replicas.choices, SortedIds(*[words] * 6, words.float())
    calls += [
        ("pack_node_messages", words, words, *sent, messages, limits),
        ("unpack_node_messages", *received, messages, limits),
        ("sort_ids", *inputs[1:], sorted_ids, None, tuple(counters), counters[0], limits),
        ("sort_ids", *inputs[1:], sorted_ids, words, tuple(counters), counters[0], limits),
        ("compare_tags", words.view(-1)[::2], 0, False, words.long(), limits),
        (
            "match_slots",
            *inputs[1:],
            SendMaps(*[words] * 5),
            words,
            inputs[2],
            counters[0],
            config,
            limits,
        ),
        ("dispatch_layout", inputs[1], words.byte(), words, words, limits),
        ("to_slots", inputs[1], inputs[1].byte(), choices, inputs[1], *counters, config, limits),
        ("split_batch", choices[:2], replicas, choices, config, limits),
        (
            "choose_replicas",
            choices,
            words,
            choices,
            words,
            Spares(60, 8, 9),
            Costs(1, 1),
            config,
            limits,
        ),
    ]
    for kind in "mxfp8", "nvfp4":
        data, scales = moe_comm.quantize(inputs[0], moe_comm.QuantFormat(kind))
        calls += [
            (
                "dequantize_blocks",
                Rows(data.view(torch.uint8), scales),
                inputs[0],
                kind,
                None,
                words.long(),
                limits,
            ),
            ("tile_scales", scales, words, words, limits),
        ]
    for itemsize, form in (2, Activation()), (4, Activation(1.702, 1.0, 7.0, True)):
        rows = torch.zeros(64, 512, dtype=torch.bfloat16 if itemsize == 2 else torch.float32)
        weight, scoring = rows.new_zeros(8, 512, 512), Scoring(itemsize == 4, 3, True, 2.5, 4, 2)
        routing, gated = RowWeights(rows.float(), words.long(), rows.float()), Activated(form, rows)
        calls += [
            *(
                ("grouped_gemm", rows, weight.mT, rows, rows, gated, words, n, words, limits)
                for n in (999, 50, 1)
            ),
            *(
                ("weight_grad", rows, rows, words[None], weight, 0, each, rounds, limits)
                for each, rounds in ((99, 1), (99, 32), (1, 1))
            ),
            ("grouped_gemm", rows, weight, None, rows, None, words, 999, None, limits, words),
            ("weight_grad", rows, rows, words[None], weight, 0, 99, 1, limits, (None, words)),
            ("activate", rows, rows, words, form, None, limits),
            ("activate_backward", rows, rows, rows, routing, None, words, 0.5, form, words, limits),
            ("top_k", rows, rows, words.long(), routing.grads, routing.grads, scoring, limits),
            (
                "top_k_backward",
                rows,
                words.long(),
                routing.grads,
                routing.grads,
                rows,
                scoring,
                limits,
            ),
        ]
    rows, parts, written = rows.bfloat16(), torch.zeros(64, 2, 64), words.long()
    small, gated = (words, 1, None, limits, None, written), Activated(Activation(), rows)
    calls += [
        *(("project", rows, rows, out, n, limits) for n, out in enumerate((parts, parts[:, :1]))),
        ("project", rows, rows, rows[:, None], 2, limits),
        ("grouped_gemm", rows, weight.bfloat16().mT, None, None, gated, *small),
        ("grouped_gemm", rows, weight.bfloat16().mT, None, rows, None, *small),
    ]
    codes, floats = torch.zeros(8, 512, 512, dtype=torch.uint8), torch.zeros(8, 4, 4).float()
    fp8, mxfp4 = (
        Quantised(codes, floats),
        Quantised(codes[:, :, :256].clone(), codes[:, :, :16].clone()),
    )
    cast, columns = Rows(codes[0], floats[0]), Columns(codes[:, :, :128].clone(), floats[0], words)
    for dtype, each in *((torch.bfloat16, n) for n in (999, 50, 1)), (torch.float32, 50):
        rows, where = codes[0].to(dtype), (words, each, None, dtype, limits)
        sides = [(cast, fp8), (Rows(rows), mxfp4), (Rows(rows), fp8.mT)]
        sides += [(cast._replace(row_map=words), fp8)] * (each == 999)
        calls += [("quantised_gemm", *pair, None, rows, None, *where) for pair in sides]
        calls += [("quantised_gemm", *sides[1], None, rows, None, *where, written)] * (each == 1)
        grad = codes.to(dtype) if each == 999 else codes.to(dtype).mT
        calls += [("fp8_weight_grad", columns, columns, grad, 0, limits)] * (each > 1)
    calls += [
        *(("quantize_weights", each, fp8, limits) for each in (weight, weight.mT.contiguous().mT)),
        ("quantize_columns", cast, words[None], 2, columns, limits),
    ]
    if limits.arch == 90:
        rows, routing = codes[0].bfloat16(), RowWeights(floats, words.long(), floats[0])
        casts = GradientCasts(codes[0], floats, columns, columns, floats)
        rest = routing, None, words[None], 2, 0.5, Activation(), words, limits
        calls += [("activate_backward_fp8", rows, rows, casts, *rest)]
    return [
        made for name, *args in calls for made in launches_of(getattr(triton_kernels, name), *args)
    ]


def compile_every_stage(arch):
    from support.sweep import PACKED_INTEGERS

    # One rank compiles the launch shapes for a few SMs, and the other those for a whole GPU.
    rank, seen = torch.distributed.get_rank(), set()
    limits, largest = (
        DeviceLimits(4, rank == 0, arch),
        mock.Mock(num_tokens=300, rows=999, room=608, round=0),
    )
    with compiling_for(arch):
        for kernel, (blocks, operands, numbers) in every_launch(limits):
            name, params = kernel.function.__name__, kernel.function.params
            # A compiled kernel is reused whatever its plain numbers are.
            assert all(p.do_not_specialize for p in params[len(operands) :][: len(numbers)]), name
            # Away from sm_90, the ranks share out one form of each kernel, and all that cast.
            casts = name == "_reduce" and not (operands[1].base is operands[3].base is None)
            casts |= name == "_quantize_blocks"
            mine = (name in ("_reduce", "_quantize")) == (rank == 1)
            gemm = (
                "gemm" in name or "weight_grad" in name or name == "_project"
            )  # Each of their tiles must fit every GPU.
            if (arch != 90 or gemm) and not (mine and (casts or gemm or name not in seen)):
                continue
            seen.add(name if name.startswith("_") else f"_{name}")
            _, (compiled, _, _, shared, _, count, *values) = kernel.lower(blocks, operands, numbers)
            if gemm:
                assert shared <= 1024 * ARCHS[arch] and len(values) <= 150, kernel.constants
                continue
            ptx = compiled.asm["ptx"]
            most = 1024 * HOPPER_KIB.get(name, SHARED_KIB)
            widths = re.findall(r"\.param \.\w(32|64)[^,)]*_param_\d", ptx)
            assert count == len(values) - 1 == len(widths) <= 90, name
            for width, value in zip(widths[:-2], values, strict=False):
                term = term_of(value)
                address = "data_ptr" in str(term) or (isinstance(term, int) and term > 2**32)
                assert width == "64" or not address, name
            assert shared <= most and compiled.metadata.enable_fp_fusion, name
            assert evaluate(term_of(blocks), largest) <= limits.sms or not limits.sm_limited, name
            assert ("griddepcontrol.wait" in ptx) == limits.use_pdl, name
            assert not PACKED_INTEGERS.search(ptx), name
            if name.startswith(("_quantize", "transpose")):  # Through float16 it rounds twice.
                assert ("e4m3x2.f32" in ptx) == (arch >= 90) and "e4m3x2.f16x2" not in ptx
    return seen


@pytest.mark.parametrize("arch", ARCHS)
def test_triton(arch, compiler):
    from moe_comm import triton_kernels

    exported = {name for name, value in vars(triton_kernels).items() if callable(value)}
    names = {*exported, "count", "accumulate", "count_parts", "sort_parts"}
    names -= {"histogram", "activate_backward_fp8"}
    if arch == 90:
        names |= {f"large_{a}{b}" for a in ("", "fp8_") for b in ("gemm", "weight_grad")}
        names ^= {"quantize_columns", "transpose_batch", "transpose_weights", "small_mxfp4_gemm"}
        names |= {"large_mxfp4_gemm", "cast_gradients", "sum_dots"}
    assert set.union(*compiler.run(compile_every_stage, arch)) == {f"_{name}" for name in names}


@contextmanager
def as_a_new_process(cache, **variables):
    """Yields a function that lowers a permute of these rows, with no kernel in memory at first."""
    from moe_comm import triton_kernels
    from moe_comm.triton_kernels import launch

    def lower(rows, times=1):
        args = rows, rows, Span(2), 1, DeviceLimits(4, True, 90)
        ((kernel, values),) = launches_of(triton_kernels.permute, *args)
        kernel.function.device_caches.clear()
        return [kernel.lower(*values)[1] for _ in range(times)]

    launch._compiled.clear()
    folder = f"{cache}/{torch.distributed.get_rank()}"
    with compiling_for(90), mock.patch.dict(os.environ, variables, TRITON_CACHE_DIR=folder):
        yield lower


def notices(cache, widths):
    """The warnings of a process that has said nothing yet, and needs kernels for these widths."""
    report_compile.cache_clear()
    with (
        as_a_new_process(cache) as lower,
        mock.patch.object(logging.getLogger("moe_comm"), "warning") as warning,
    ):
        for width in widths:
            lower(Rows(torch.zeros(2, width)))
    return [call.args[0] % call.args[1:] for call in warning.call_args_list]


def test_compiling_is_announced_once_and_a_cached_kernel_is_not(compiler, tmp_path):
    (notice,), _ = compiler.run(notices, tmp_path, (3, 5))
    assert "is compiling its Triton kernels" in notice
    assert compiler.run(notices, tmp_path, (3, 5)) == [[], []]


def lowered(cache, binary_only):
    """A launch's values but the handle, and the stages of the kernel that its cache has kept."""
    with as_a_new_process(cache, TRITON_STORE_BINARY_ONLY=binary_only) as lower:
        ((compiled, *rest),) = lower(rows := Rows(torch.zeros(2, 9)))
    return [0 if value == rows.data.data_ptr() else value for value in rest], {*compiled.asm}


def test_a_cache_of_binaries_alone_gives_the_same_launch(compiler, tmp_path):
    (whole, stages), _ = compiler.run(lowered, tmp_path / "whole", "0")
    (bare, kept), _ = compiler.run(lowered, tmp_path / "bare", "1")
    assert "ptx" in stages - kept and bare == whole


def packed_integers():
    from support.shapes import ONCE_WRONG, calls_for
    from support.sweep import PACKED_INTEGERS

    from moe_comm.triton_kernels.variants import Variant

    seeds = range(torch.distributed.get_rank(), len(ONCE_WRONG), 2)
    routes = [calls_for(seed, DeviceLimits(132, False, 90))[0] for seed in seeds]
    with compiling_for(90):
        binaries = [variant.compile() for route in routes for variant in Variant.all_of(route)]
    return [(binary.name, PACKED_INTEGERS.findall(binary.asm["ptx"])) for binary in binaries]


def test_uneven_splits_compile_to_no_packed_integers(compiler):
    assert compiler.run(packed_integers) == [[("_route", [])] * 2] * 2


def start_up(cache, faults):
    """What a new process makes of one kernel, if its checks find these faults in turn."""
    from moe_comm.triton_kernels import verify

    with (
        as_a_new_process(cache, **{SWITCH: "1"}) as lower,
        mock.patch("torch.cuda.get_device_name", lambda _: "H200"),
        mock.patch.object(verify, "find_fault", side_effect=faults) as checks,
        mock.patch.object(logging.getLogger("moe_comm"), "warning") as warning,
    ):
        try:
            build = [each[0].metadata.ptx_options for each in lower(Rows(torch.zeros(2, 7)), 2)]
        except moe_comm.MoECommError as error:
            build = str(error)
    return build, checks.call_count, sum("slower" in c.args[0] for c in warning.call_args_list)


@pytest.mark.parametrize(
    ("faults", "build", "warnings"),
    [([None], [None] * 2, 0), (["3 values differ", None], ["--opt-level=0"] * 2, 1)],
)
def test_a_verdict_is_reached_once_and_then_read(faults, build, warnings, compiler, tmp_path):
    assert compiler.run(start_up, tmp_path, faults)[0] == (build, len(faults), warnings)
    assert compiler.run(start_up, tmp_path, [])[0] == (build, 0, warnings)


def test_a_kernel_that_is_wrong_in_every_build_is_refused(compiler, tmp_path):
    for faults in ["3 values differ"] * 2, []:
        (message, checks, _), _ = compiler.run(start_up, tmp_path, faults)
        assert "made a wrong permute kernel" in message and "3 values differ" in message
        assert checks == len(faults)
