"""Seeded shapes, and the calls of Triton kernels that a dispatcher and a layer make for each.

A rank's launch plans are traced on a stand-in for the extension, so any number of ranks needs one
process, and no tensor is ever read.
"""

import random
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

from moe_comm import FP8Options, QuantFormat, triton_kernels
from moe_comm.formats.config import EPConfig, ceil_div
from moe_comm.formats.experts import (
    Activated,
    Activation,
    Columns,
    GradientCasts,
    Quantised,
    RowWeights,
    Scoring,
    is_large_fp8,
    router_part,
)
from moe_comm.formats.maps import SortedIds
from moe_comm.formats.placement import CHOICES, Replicas
from moe_comm.formats.quant import empty_quantized, empty_tiles
from moe_comm.formats.recv_counts import HostCounts
from moe_comm.formats.rows import Rows, Span, Terms
from moe_comm.formats.spares import Costs, Spares
from moe_comm.formats.status import Status
from moe_comm.formats.waves import Waves
from moe_comm.runtime.args import CallArgs
from moe_comm.runtime.backward import BackwardArgs, BackwardStages
from moe_comm.runtime.combine_args import CombineArgs, CombineMode
from moe_comm.runtime.decode import combine_stages, dispatch_stages
from moe_comm.runtime.dispatch_checker import DispatchChecker
from moe_comm.runtime.dispatch_spec import checked_spec
from moe_comm.runtime.experts import stages
from moe_comm.runtime.experts.gemm import ExpertGemm
from moe_comm.runtime.experts.schedule import Part, Schedule
from moe_comm.runtime.experts.spec import ExpertsSpec, Weights
from moe_comm.runtime.experts.waves import PullStages, WaveMaps
from moe_comm.runtime.launch_plan import LaunchPlan
from moe_comm.transports.context import RankContext
from moe_comm.transports.nvshmem.bootstrap import Heap
from moe_comm.transports.select import over_nodes
from moe_comm.triton_kernels.launch import TritonKernel
from moe_comm.utils.device import allocator

CPU = torch.device("cpu")

# Experts, top-k, hidden size, an expert's width, and the router's groups and top groups.
MODELS = {
    "Mixtral-8x7B": (8, 2, 4096, 14336, 1, 1),
    "DBRX": (16, 4, 6144, 10752, 1, 1),
    "Llama-4-Scout": (16, 1, 5120, 8192, 1, 1),
    "Granite-3.1-1B": (32, 8, 1024, 512, 1, 1),
    "GPT-OSS-20B": (32, 4, 2880, 2880, 1, 1),
    "Granite-3.1-3B": (40, 8, 1536, 512, 1, 1),
    "Qwen1.5-MoE": (60, 4, 2048, 1408, 1, 1),
    "DeepSeek-V2-Lite": (64, 6, 2048, 1408, 1, 1),
    "OLMoE": (64, 8, 2048, 1024, 1, 1),
    "Granite-4.0-H-Small": (72, 10, 4096, 768, 1, 1),
    "Qwen3-30B-A3B": (128, 8, 2048, 768, 1, 1),
    "GPT-OSS-120B": (128, 4, 2880, 2880, 1, 1),
    "DeepSeek-V2": (160, 6, 5120, 1536, 8, 3),
    "GLM-4.5": (160, 8, 5120, 1536, 1, 1),
    "DeepSeek-V3": (256, 8, 7168, 2048, 8, 4),
    "Kimi-K2": (384, 8, 7168, 2048, 1, 1),
    "Qwen3-Next": (512, 10, 2048, 512, 1, 1),
}
# Ranks, experts and top-k with which ptxas 12.8 has miscompiled a division, or might have.
ONCE_WRONG = (3, 11, 5), (2, 7, 5), (2, 15, 6), (8, 60, 4)
_CASTS = (
    *(True, FP8Options(scale="pow2", column_major=True), FP8Options(scale="ue8m0")),
    *(QuantFormat("mxfp8", column_major=True), QuantFormat("nvfp4")),
)


class Shape(NamedTuple):
    name: str
    ranks: int
    experts: int
    top_k: int
    hidden: int
    width: int
    groups: int = 1
    top_groups: int = 1
    dtype: torch.dtype = torch.bfloat16
    id_dtype: torch.dtype = torch.int32
    strides: str = "dense"  # Of the caller's tensors: or "sliced", or "transposed".
    sm_limited: bool = False

    @staticmethod
    def of(seed):
        """The first are `ONCE_WRONG`. Of the rest, two in three are a published model's."""
        chance = random.Random(seed)
        if seed < len(ONCE_WRONG):
            return Shape("once wrong", *ONCE_WRONG[seed], 128, 64)
        if seed % 3:
            name, sizes = [*MODELS.items()][(seed - seed // 3) % len(MODELS)]
            ranks = chance.choice([1, 2, 4, 8, 16, 32, 64, 72, *chance.sample(range(1, 73), 8)])
        else:
            name, ranks = "uneven", chance.randint(1, 12)
            experts = chance.choice(
                [chance.randint(1, 40), chance.randint(1, 300), 4096 - seed % 2]
            )
            top_k = chance.choice([*range(1, 13), 17, 33, 64])
            sizes = (
                experts,
                top_k,
                chance.choice([2, 34, 130, 1000, 4200]),
                8 * chance.randint(1, 40),
            )
        return Shape(name, ranks, *sizes)._replace(
            dtype=chance.choice([torch.bfloat16] * 3 + [torch.float16, torch.float32]),
            id_dtype=chance.choice([torch.int32, torch.int64]),
            strides=chance.choice(["dense", "dense", "sliced", "transposed"]),
            sm_limited=chance.random() < 0.5,
        )

    def tensor(self, dtype, *size, device=CPU):
        """One of the caller's."""
        if self.strides == "transposed":
            return torch.empty(size[::-1], dtype=dtype, device=device).permute(
                *range(len(size))[::-1]
            )
        spare = 3 * (self.strides == "sliced")
        return torch.empty(*size[:-1], size[-1] + spare, dtype=dtype, device=device)[..., spare:]


class _Rank:
    """Rank 0's transport. Its methods trace a call, and keep the kernels' calls in `origins`."""

    def __init__(self, shape, limits, max_tokens, node_size=None, **conventions):
        self.shape, self.origins, ranks = shape, [], shape.ranks
        sizes = shape.experts, shape.hidden, shape.top_k, max_tokens, shape.dtype
        config = EPConfig(0, ranks, *sizes, **conventions)
        record = Status(0, ranks, CPU, 1, False), torch.zeros(config.local_experts).long()
        rest = *record, torch.empty(0).int(), HostCounts(CPU)
        rows = max(16 * ranks, 3 * config.local_experts)  # For the zero-copy calls below.
        context = RankContext("", config, rows, False, CPU, limits, triton_kernels, *rest)
        size = node_size or ranks
        nodes = tuple(tuple(range(first, first + size)) for first in range(0, ranks, size))

        def open_heap(size, peers):
            return Heap(torch.empty(size, dtype=torch.uint8), [0] * len(peers), range(ranks))

        with mock.patch("moe_comm.transports.nvshmem.costs.goes_direct", lambda *_: False):
            self.transport, _ = over_nodes(mock.Mock(), mock.Mock, open_heap, nodes, context)
        self.context = self.transport.context
        self._check = DispatchChecker(self.context, self.transport.expert_rows).check

    def trace(self, kind, args):
        for stage in LaunchPlan.of(kind, self.transport, args).launches.values():
            self.origins += [k.origin for k, _ in stage if isinstance(k, TritonKernel)]

    def dispatch(
        self, tokens, weighted=True, choices=None, capacity=None, global_scale=None, **options
    ):
        """Returns the batch, if the call does not wait for its size."""
        shape, slots = self.shape, (tokens, self.shape.top_k)
        x, ids = (
            shape.tensor(shape.dtype, tokens, shape.hidden),
            shape.tensor(shape.id_dtype, *slots),
        )
        weights = shape.tensor(torch.float32, *slots) if weighted else None
        spec = checked_spec(**options)
        args = self._check(spec, x, ids, weights, capacity, global_scale=global_scale)
        args = args if choices is None else args.with_choices(choices)
        self.trace(dispatch_stages, args)
        if not args.syncs:
            args.allocate(allocator(CPU), args.new)
            return args.batch()

    def experts(self, plan, chance):
        """Some stages of narrow experts. `_layer` has GEMMs of the model's own width."""
        config, cast = self.context.config, chance.choice([None, None, "float32"])
        sizes = (256, config.hidden), (config.hidden, 128)
        new = partial(torch.empty, config.local_experts, dtype=config.dtype, device="meta")
        spec = ExpertsSpec(Activation(), False, cast, True, True, True)
        engine = SimpleNamespace(context=self.context, config=config, device=CPU)
        gemm = ExpertGemm(triton_kernels, self.context.limits, chance.choice([1, 999]))
        one = chance.choice(["gate_up", "grad_activation", "grad_gate_up"])
        names, by_round = ("keep", "expand", "row_weights", one), chance.random() < 0.5
        schedule = chance.choice([None, Schedule(8, (Part(),) * (1 + by_round), range(0), 0)])
        with mock.patch.object(stages, "choose_gemm", lambda *_: gemm):
            weights = Weights(*(new(*size) for size in sizes))
            waves = schedule and Waves(by_round, plan.send_buffer)
            once = ("tokens", "grad_y") * (cast is None and chance.random() < 0.5)
            args = stages.ExpertArgs(engine, weights, spec, names, once=once)
            args.follow(CallArgs(self.context, plan), waves)
        self.trace(stages.ExpertStages, args)
        if schedule is not None:
            shape, slots = self.shape, (plan.num_tokens, config.top_k)
            x = shape.tensor(shape.dtype, plan.num_tokens, config.hidden)
            routing = shape.tensor(shape.id_dtype, *slots), shape.tensor(torch.float32, *slots)
            dispatch = self._check(checked_spec(), x, *routing, plan.rows)
            if once:
                dispatch.each_once()
            dispatch.allocate(allocator(CPU), dispatch.new)
            self.trace(PullStages, WaveMaps(dispatch, schedule, None, 1).extend(dispatch))

    def results(self, batch):
        return self.shape.tensor(self.shape.dtype, *batch.tokens.shape[:-1], self.shape.hidden)

    def combine(self, batch, y=None, **options):
        y, region = self.results(batch) if y is None else y, self.transport.expert_rows
        self.trace(combine_stages, CombineArgs(self.context, region, y, batch.plan, **options))


def _cast(chance):
    cast = chance.choice(_CASTS)
    scale = torch.ones(1).float() if cast is _CASTS[-1] else None
    return {"fp8": cast, "global_scale": scale}


def _training(shape, limits, chance):
    rank = _Rank(shape, limits, 2048 // shape.top_k + 40)
    large = rank.context.config.max_tokens
    rank.dispatch(min(40, rank.context.config.most_direct_tokens))
    batch = rank.dispatch(large, capacity=99, align=chance.choice([1, 128]))
    rank.combine(batch, fp8=chance.random() < 0.3)
    y = rank.results(batch)
    rank.trace(
        BackwardStages, BackwardArgs(rank.context, batch.tokens, y, batch.plan, 1 / shape.ranks)
    )
    rank.experts(batch.plan, chance)
    batch = rank.dispatch(large, layout="rank", capacity=99, **_cast(chance))
    biases = (shape.tensor(shape.dtype, large, shape.hidden),) * chance.randint(0, 2)
    rank.combine(batch, biases=biases)
    return rank.origins


def _decoding(shape, limits, chance):
    rank, choices = _Rank(shape, limits, 16), None
    if shape.experts > 2 and shape.top_k <= 32 and shape.hidden % 8 == 0 and chance.random() < 0.3:
        choices = torch.empty(CHOICES * (shape.experts - 2), dtype=torch.int32)
    rank.dispatch(8, chance.random() < 0.5, choices, layout="batched", capacity=4, **_cast(chance))
    batch = rank.dispatch(8, layout="rank", zero_copy=True)
    rank.combine(batch, rank.transport.expert_rows[: len(batch.tokens)], zero_copy=True)
    return rank.origins


def _deepep(shape, limits, chance):
    most = 2048 // shape.top_k + 40
    rank = _Rank(shape, limits, most, shares_rows=True, by_last_slot=chance.random() < 0.5)
    tokens, top_k = chance.choice([8, most]), shape.top_k
    batch = rank.dispatch(tokens, False, layout="batched", capacity=3)
    slots = shape.tensor(shape.id_dtype, tokens, top_k), shape.tensor(shape.dtype, tokens, top_k)
    rank.combine(batch, mode=CombineMode(by_slot=True), slots=slots)
    y = rank.transport.expert_rows[: batch.tokens.shape[:2].numel()]
    rank.combine(batch, y.view_as(batch.tokens), zero_copy=True, slots=slots)
    return rank.origins


def _between_nodes(shape, limits, chance):
    sizes = [size for size in range(1, min(shape.ranks, 9)) if shape.ranks % size == 0]
    if not sizes:
        return []
    rank = _Rank(shape, limits, chance.choice([8, 32]), chance.choice([sizes[-1], *sizes]))
    rank.combine(rank.dispatch(8, capacity=99))
    return rank.origins


def _without_plans(shape, limits, chance):
    """The casts on their own, placements, and the adapter's and the collective transport's."""
    new, calls = partial(torch.empty, device="meta"), []
    ints, words = partial(new, dtype=torch.int32), new(16, dtype=torch.int64)
    ids = shape.tensor(shape.id_dtype, 9, shape.top_k, device="meta")
    calls += [("dispatch_layout", ids, ids.byte(), ints(shape.ranks), ints(shape.experts))]
    calls += [("compare_tags", ints(9, chance.choice([1, 7, 32]))[:, 0], 0, False, words)]
    slots = min(shape.experts + chance.randint(0, 2) * shape.ranks, 4096)
    config = EPConfig(
        chance.randrange(shape.ranks), shape.ranks, slots, 1, shape.top_k, 1, shape.dtype
    )
    choices, keep = ints(CHOICES, shape.experts), chance.choice([None, ids.byte()])
    sorted_ids = SortedIds(ints(shape.experts), *[ints(9)] * 5, ints(9).float())
    weights = shape.tensor(shape.dtype, *ids.shape, device="meta")
    seen = (words,) * chance.choice([1, 3])
    calls += [("sort_ids", ids, weights, sorted_ids, n, seen, words) for n in (None, ints(9))]
    calls += [("to_slots", ids, keep, choices, ids.contiguous(), words, words, config)]
    calls += [("split_batch", ints(9, 9), Replicas(choices, choices, choices), choices, config)]
    if 1 < shape.ranks <= shape.experts:
        spares = Spares(shape.experts, shape.ranks, chance.randint(1, 3 * shape.ranks))
        given = ints(9, 9), chance.choice([None, ints(9)]), choices, ints(99), spares, Costs(1, 1)
        calls += [("choose_replicas", *given, config)]

    size = *chance.choice([(9,), (3, 16)]), shape.hidden
    x, out = shape.tensor(shape.dtype, *size, device="meta"), new(size, dtype=shape.dtype)
    kind = chance.choice(["float32", "pow2", "gradient", "ue8m0", "mxfp8", "nvfp4"])
    rows = Rows(*empty_quantized(size, kind, chance.random() < 0.5, x.device))
    if kind in ("mxfp8", "nvfp4"):
        rest = kind, new(1, dtype=torch.float32) if kind == "nvfp4" else None, words
        calls += [("quantize_blocks", x, rows, *rest), ("dequantize_blocks", rows, out, *rest)]
        counts = ints(3) if len(size) == 3 else None
        calls += [("tile_scales", rows.scales, counts, empty_tiles(rows.scales))]
    else:
        calls += [("quantize", x, rows, kind), ("reduce", rows, Rows(out), Span(9), 1, Terms())]
    return [(getattr(triton_kernels, name), (*args, limits), {}) for name, *args in calls]


def _layer(shape, gpu, chance):
    """The router, and one of the experts' GEMMs of each kind."""
    new = partial(torch.empty, device="meta", dtype=shape.dtype)
    held, hidden = ceil_div(shape.experts, shape.ranks), 8 * ceil_div(shape.hidden, 8)
    width = min(shape.width, 2048)  # A wider expert only has more tiles, and takes long to check.
    floats, ends = new(9, 1, dtype=torch.float32), new(held, dtype=torch.int32)
    top_k, sigmoid = min(shape.top_k, shape.experts), shape.groups > 1 or chance.random() < 0.3
    scoring = Scoring(sigmoid, top_k, chance.random() < 0.7, 2.5**sigmoid, *shape[6:8])
    logits, ids, bias = new(9, shape.experts), floats.long(), floats if sigmoid else None
    calls, parts, size = [], None, chance.randrange(3)
    if shape.dtype.itemsize == 2:
        logits = logits.float() if sigmoid else logits
        if size == 0 or (size == 1 and chance.random() < 0.5):
            parts = new(9, ceil_div(hidden, router_part(hidden)), shape.experts).float()
        sides = new(9, hidden), new(shape.experts, hidden)
        calls += [("project", *sides, logits[:, None] if parts is None else parts, size)]
    calls += [
        ("top_k_backward", logits, ids, floats, chance.choice([None, floats]), logits, scoring)
    ]

    form = chance.choice([Activation(), Activation(), Activation(1.702, 1.0, 7.0, True)])
    x, both, inner = new(999, hidden), new(999, 2 * width), new(999, width)
    routing, more = RowWeights(floats, ids, floats), floats if form.interleaved else None
    gate_up = new(held, hidden, 2 * width) if form.interleaved else new(held, 2 * width, hidden).mT
    first = x, gate_up, new(held, 2 * width) if form.interleaved else None
    gemms = [
        (*first, chance.choice([None, both]), Activated(form, inner)),
        (inner, new(held, hidden, width).mT, None, x, None),
        (x, new(held, hidden, width), None, inner, None),
    ]
    each, window = chance.choice([1, 50, 999]), chance.choice([None, ends])
    limits = gpu if window is None else gpu._replace(reserved=8)
    sources, rest = (
        chance.choice([None, ends]),
        (routing, more, ends, 1 / shape.ranks, form, window),
    )
    sides = chance.choice([(sources, None), (None, sources)])
    grad = x, inner, ends[None], new(held, hidden, width), 0, each, chance.choice([1, 32])
    others = [
        ("activate", both, inner, ends, form, window, limits),
        ("activate_backward", both, inner, both, *rest, limits),
        ("grouped_gemm", *chance.choice(gemms), ends, each, window, limits, sources),
        ("weight_grad", *grad, limits, sides),
    ]
    calls = [(*call, gpu) for call in calls] + chance.sample(others, 2)
    calls += [("top_k", logits, bias, ids, floats, floats, scoring, gpu, parts)]
    if each < 999:
        which = chance.randrange(2)
        where = ends, each, None, gpu, None if which else sources, ends.long()
        calls += [("grouped_gemm", *gemms[which], *where)]
    if shape.dtype.itemsize == 2:  # The large tile has most cases.
        calls += [("grouped_gemm", *chance.choice(gemms), ends, 999, window, limits, sources)]
    return [(getattr(triton_kernels, name), tuple(args), {}) for name, *args in calls]


def _quantised(shape, limits, chance):
    """One GEMM on quantised weights, and one or two other kernels of FP8 training."""
    new = partial(torch.empty, device="meta")
    codes, floats = partial(new, dtype=torch.uint8), partial(new, dtype=torch.float32)
    held, fp8 = ceil_div(shape.experts, shape.ranks), chance.random() < 0.6
    step = 8 if fp8 else 32
    hidden, width = (step * ceil_div(n, step) for n in (shape.hidden, min(shape.width, 2048)))
    ends, each = new(held, dtype=torch.int32), chance.choice([1, 50, 999, 999])
    gated, flipped = chance.choice([(True, False), (True, False), (False, False), (False, True)])
    height, depth = (2 * width, hidden) if gated else (hidden, width)
    blocks = ceil_div(height, 128), ceil_div(depth, 128)
    fp8_weight = Quantised(codes(held, height, depth), floats(held, *blocks))
    weight = Quantised(codes(held, height, depth // 2), codes(held, height, depth // 32))
    weight = (fp8_weight if fp8 else weight)._replace(flipped=flipped)

    def rows(channels, cast):
        if not cast:
            return Rows(new(999, channels, dtype=shape.dtype))
        return Rows(codes(999, channels), floats(999, ceil_div(channels, 128)))

    form = chance.choice([Activation(), Activation(), Activation(1.702, 1.0, 7.0, True)])
    x, out = rows(weight.sizes[0], fp8 and not flipped), rows(weight.sizes[1], False).data
    sizes = each, shape.dtype.itemsize, *weight.sizes
    large = x.scales is not None and is_large_fp8(*sizes, limits.arch)
    activated, sources = None, chance.choice([None, new(999, dtype=torch.int32)])
    x = x._replace(row_map=sources)
    if gated and not (large and (form.interleaved or width % 128)):
        activated, out = Activated(form, *rows(width, large)[:2]), chance.choice([None, out])
    bias = new(held, height, dtype=shape.dtype) if form.interleaved and not flipped else None
    where = ends, each, chance.choice([None, ends]), shape.dtype
    left = Columns(codes(9, height, 128), floats(9, height), ends)
    right = Columns(codes(9, depth, 128), floats(9, blocks[1]), ends)
    dense = new(held, height, depth, dtype=shape.dtype)
    by_column, columns = chance.choice([(rows(height, False), left), (rows(depth, True), right)])
    dense = chance.choice([dense, dense.mT.contiguous().mT])
    others = [
        ("quantize_weights", dense, fp8_weight),
        ("quantize_columns", by_column._replace(row_map=sources), ends[None], 2, columns),
        ("fp8_weight_grad", left, right, dense, 0),
    ]
    written = None if fp8 or flipped or each == 999 or where[2] is not None else ends.long()
    gemm = "quantised_gemm", x, weight, bias, out, activated, *where, limits, written
    calls = [gemm, (*chance.choice(others), limits)]
    if shape.dtype.itemsize == 2 and limits.arch == 90 and chance.random() < 0.3:
        inner, form = 128 * ceil_div(width, 128), form._replace(interleaved=False)
        both = Columns(codes(9, 2 * inner, 128), floats(9, 2 * inner), ends)
        one = Columns(codes(9, inner, 128), floats(9, inner), ends)
        casts = GradientCasts(*rows(2 * inner, True)[:2], both, one, floats(999, inner // 128))
        given = rows(2 * inner, False).data, rows(inner, False).data, casts
        routing = RowWeights(floats(9), ends.long(), floats(9, shape.top_k))
        rounds = 1 if where[2] is None else chance.choice([1, 4])
        rest = chance.choice([None, floats(9, 1)]), ends[None], rounds, 1 / shape.ranks, form
        calls += [("activate_backward_fp8", *given, routing, *rest, where[2], limits)]
    return [(getattr(triton_kernels, name), tuple(args), {}) for name, *args in calls]


def calls_for(seed, gpu):
    """Each is a function of `triton_kernels`, its arguments and its keywords.

    `gpu` has the limits of the whole device.
    """
    shape, chance = Shape.of(seed), random.Random(-seed)
    limits = gpu._replace(sms=8, sm_limited=True) if shape.sm_limited else gpu
    shared = limits if shape.sm_limited or seed % 2 else limits._replace(sms=14)
    extra = [_deepep, _between_nodes, _between_nodes][seed // 3 % 3]
    parts = (_training, limits), (_decoding, shared), (extra, limits)
    parts += (_without_plans, limits), (_layer, gpu), (_quantised, gpu)
    return [origin for make, on in parts for origin in make(shape, on, chance)]
