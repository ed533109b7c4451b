"""A lone rank's tokens need no messages: their ids are sorted, and their rows summed.

The plan's `RecvMaps` have an item for each token, and an entry for each slot. Of those maps it has
only the ones in `SortedIds`, so it serves nothing but the experts' two passes.
"""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from moe_comm.formats.maps import SORTED_PARTS, SortedIds
from moe_comm.formats.quant import in_blocks, row_format
from moe_comm.formats.rows import Rows, Span, Terms
from moe_comm.fp8_format import Cast
from moe_comm.plan import Batch, BatchMeta, Plan, make_batch
from moe_comm.runtime.args import ABSENT, CallArgs, Shapes
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.launch_plan import Stages
from moe_comm.runtime.placement import Counters
from moe_comm.transports.base import Transport
from moe_comm.utils.device import DeviceLimits, aligned, allocator


def is_alone(ranks: int, rows: int, capacity: int | None) -> bool:
    """Whether a pass that sends T K rows needs no messages. Only a dispatch can leave rows out."""
    return ranks == 1 and (capacity is None or rows <= capacity)


def new_plan(given: DispatchArgs) -> Plan:
    """Has room for the maps of those tokens, however many they are."""
    context, layout, tokens = given.context, given.plan_layout, given.num_tokens
    empty, rows = allocator(context.device), given.rows if given.fixed else given.ids.numel()
    received = sizes = context.empty
    if given.fixed:
        sent = empty((layout.fixed_words(rows),), (1,), torch.int32)
    else:
        words = layout.send_words(0), layout.recv_words(tokens, 1) + layout.meta_words(rows)
        sent, received = (empty((size,), (1,), torch.int32) for size in words)
        sizes = torch.tensor([tokens, 1, 0], dtype=torch.int32, device="cpu")
    meta = BatchMeta(context.empty, None)
    return Plan(context.name, layout.spec, tokens, rows, sent, received, sizes, meta)


class Copies(NamedTuple):
    """How the tokens reach the GEMMs.

    Attributes:
        gathered: Whether the GEMMs take each token once. Otherwise it is copied to its rows.
        kept: If not None, the tokens must be packed, once each, into a batch of so many rows.
    """

    cast: Cast | None
    gathered: bool
    kept: int | None = None


class LoneStages(Stages):
    RANGES: ClassVar = {"sort": ("place",), "pack": ("pack",), "spread": ("pull",), "sum": ("sum",)}
    args: "LoneArgs"

    def __init__(self, transport: Transport, args: "LoneArgs") -> None:
        super().__init__(transport, args)
        self.names, self._limits = [*args.stages], DeviceLimits.of(self.context.device)

    def sort(self) -> None:
        args, context, maps = self.args, self.context, self.args.recv_maps()
        assert maps.weights is not None
        ends = args.part_ends(False, 0, context.config.experts)
        entries = maps.bounds, maps.num_valid, maps.rows, maps.slots, maps.weights
        out = SortedIds(ends, args.sources, *entries)
        totals = context.rows_seen, *(() if args.asked is None else (args.asked, args.sent))
        given = args.ids, args.weights, out, args.counts, totals, context.status.words
        context.kernels.sort_ids(*given, self._limits)

    def pack(self) -> None:
        """It runs beside `sort`."""
        args, kernels, limits = self.args, self.context.kernels, self._limits
        packed = Rows(args.packed, args.packed_scales)
        if args.cast is not None:
            assert not in_blocks(args.cast)
            kernels.quantize(args.x, packed, args.cast, limits, args.routed)
        else:
            kernels.permute(Rows(args.x), packed, Span(args.num_tokens), 1, limits, args.routed)

    def spread(self) -> None:
        args, top_k = self.args, self.context.config.top_k
        once = Rows(args.packed, args.packed_scales) if "pack" in args.stages else Rows(args.x)
        rows = Rows(args.spread, args.spread_scales, args.recv_maps().rows)
        self.context.kernels.permute(once, rows, Span(args.num_tokens), top_k, self._limits)

    def sum(self) -> None:
        args, context, maps = self.args, self.context, self.args.recv_maps()
        rows = Rows(args.y, row_map=maps.rows), Rows(args.out), Span(args.num_tokens)
        terms = Terms(weights=maps.weights) if args.routed else Terms(scale=args.scale)
        context.kernels.reduce(*rows, context.config.top_k, terms, self._limits)


class LoneArgs(CallArgs):
    """`dispatch` and `combine` stand in for the engine's. The inputs have passed its checks.

    Args:
        routing: The ids and weights, in a forward pass.
        counters: The layer's, if `sort` is to add to them.
        scale: Without `routing`, the weight of every row in `combine`.
    """

    INPUTS: ClassVar = dict.fromkeys(("x", "ids", "weights"), "num_tokens")
    NUMBERS: ClassVar = *CallArgs.NUMBERS, "packed_rows"
    sources = counts = packed = packed_scales = spread = spread_scales = y = out = ABSENT

    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        x: Tensor,
        copies: Copies,
        routing: tuple[Tensor, Tensor] | None = None,
        counters: Counters = (None, None),
        scale: float = 1.0,
    ) -> None:
        super().__init__(engine.context, plan)
        (self.cast, self.gathered, kept), self._engine = copies, engine
        self.routed, self.scale = routing is not None, scale
        self.ids, self.weights = routing or (ABSENT, ABSENT)
        self.asked, self.sent = counters[0], counters[1]
        packs = kept is not None or self.cast is not None
        self.x = aligned(x) if self.gathered and not packs else x
        self.packed_rows = kept or self.num_tokens
        self.large = self.num_tokens > engine.config.most_direct_tokens
        before = ("sort",) * self.routed + ("pack",) * packs + ("spread",) * (not self.gathered)
        self.stages = *before, "sum"
        options = self.stages, self.cast, self.fixed, self.large, scale, self.asked is None
        self.key = *options, *self.describe_inputs()

    def _batch_shapes(self) -> Shapes:
        config, new = self._engine.config, Shapes()
        if self.routed:
            new["sources"] = (self.rows,), (1,), torch.int32
            if self.large:
                new["counts"] = (2 * SORTED_PARTS, config.experts), (config.experts, 1), torch.int32
        if "pack" in self.stages:
            new |= self._rows("packed", self.packed_rows, self.cast)
        return new if self.gathered else new | self._rows("spread", self.rows, self.cast)

    def _rows(self, name: str, rows: int, cast: Cast | None = None) -> Shapes:
        hidden, dtype = self._engine.config.hidden, self._engine.config.dtype
        if cast is None:
            return {name: ((rows, hidden), (hidden, 1), dtype)}
        form = row_format(hidden, cast)
        assert form.scale_dtype is not None
        scales = (rows, form.scale_width), (form.scale_width, 1), form.scale_dtype
        return {name: ((rows, hidden), (hidden, 1), torch.uint8), f"{name}_scales": scales}

    def shapes(self) -> Shapes:
        sums = self._rows("y", self.rows) | self._rows("out", self.num_tokens)
        return self._batch_shapes() | sums

    def dispatch(self) -> Batch:
        self.allocate(allocator(self._engine.device), self._batch_shapes())
        if len(self.stages) > 1:
            self._engine.player(LoneStages, self)(self.stages[:-1], self)
        rows, scales = self.packed if "pack" in self.stages else self.x, self.packed_scales
        if not self.gathered:
            rows, scales = self.spread, self.spread_scales
            self.spread = self.spread_scales = ABSENT
        return make_batch(rows, scales, self.plan, self.plan.meta)

    def combine(self, y: Tensor) -> Tensor:
        """`y` is contiguous and aligned."""
        self.y = y
        self.allocate(allocator(self._engine.device), self._rows("out", self.num_tokens))
        self._engine.player(LoneStages, self)(("sum",), self)
        self.y = ABSENT
        return self.out
