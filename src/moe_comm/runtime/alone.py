"""A small batch on a lone rank, which needs no messages: its ids are sorted, and its rows summed.

The plan has only the maps for those two steps, so it serves one forward pass of the experts.
"""

from typing import ClassVar

from moe_comm.formats.maps import SortedIds
from moe_comm.formats.quant import in_blocks
from moe_comm.formats.rows import Rows, Span, Terms
from moe_comm.runtime.combine_args import CombineArgs
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.launch_plan import Stages


class LoneDispatch(Stages):
    RANGES: ClassVar = {"route": ("route", "place"), "pack": ("pack",)}
    args: DispatchArgs

    def route(self) -> None:
        args, context, maps = self.args, self.context, self.args.recv_maps()
        assert maps.weights is not None
        ends = args.part_ends(False, 0, context.config.experts)
        out = SortedIds(ends, args.sources, maps.rows, maps.weights)
        totals = context.rows_seen, context.status.words
        context.kernels.sort_ids(args.ids, args.weights, out, *totals, context.limits)

    def pack(self) -> None:
        """It runs beside `route`."""
        args, kernels, limits = self.args, self.context.kernels, self.context.limits
        assert not in_blocks(args.wire.cast)
        if args.wire.cast:
            kernels.quantize(args.x, args.rows_received(), args.wire.cast, limits, True)
        else:
            kernels.permute(Rows(args.x), Rows(args.out), Span(args.num_tokens), 1, limits, True)


class LoneCombine(Stages):
    RANGES: ClassVar = {"sum": ("sum",)}
    args: CombineArgs

    def sum(self) -> None:
        args, context, maps = self.args, self.context, self.args.recv_maps()
        rows = Rows(args.y, row_map=maps.rows), Rows(args.out), Span(args.num_tokens)
        terms = Terms(weights=maps.weights)
        context.kernels.reduce(*rows, context.config.top_k, terms, context.limits)
