"""The checked arguments of a dispatch, and the tensors that it allocates."""

import logging
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, get_args

import torch
from torch import Tensor

from moe_comm.formats import routing
from moe_comm.formats.config import DTYPES, MAX_ALIGN, MAX_ROWS, power_of_two
from moe_comm.formats.plan_buffer import PlanLayout
from moe_comm.formats.quant import data_dtype, row_format
from moe_comm.formats.rows import RowFormat, Rows, as_bytes, row_room, row_strides
from moe_comm.fp8_format import Cast, FP8Options, QuantFormat, cast_of
from moe_comm.plan import Batch, BatchMeta, Layout, Plan, PlanSpec, id_dtype_of, make_batch
from moe_comm.runtime.args import ABSENT, CallArgs, Shapes, Tokens, autocast
from moe_comm.runtime.quant_args import checked_global_scale, either_format
from moe_comm.runtime.zero_copy import batch_in, require_outside
from moe_comm.transports.context import RankContext
from moe_comm.utils import checks
from moe_comm.utils.symbolic import describe

_IDS = torch.int64, torch.int32
_MOST_REMEMBERED = 1024
_new = tuple.__new__  # Makes a named tuple in less time than its own constructor.
# The types of x and of the options for which equal values pass the same checks.
_PLAIN = {
    (Tensor, str, int, capacity, fp8, bool, int)
    for capacity in (int, type(None))
    for fp8 in (bool, FP8Options, QuantFormat)
}


@dataclass(frozen=True, eq=False)
class WireFormat:
    """How a dispatch's rows travel, and what the batch has. Equal formats are one object."""

    form: RowFormat
    dtypes: tuple[torch.dtype, torch.dtype | None]  # Of the batch's tokens and scales.
    cast: Cast | None = None
    column_major: bool = False


_wire_format = cache(WireFormat)


@cache
def _unquantised(dtype: torch.dtype, hidden: int, cast: Any, column_major: bool) -> WireFormat:
    if not cast:
        return WireFormat(RowFormat(dtype, hidden), (dtype, None))
    form = row_format(hidden, cast)
    return WireFormat(form, (data_dtype(cast), form.scale_dtype), cast, column_major)


@cache
def _report_zeroing() -> None:
    logging.getLogger("moe_comm").warning(
        "gradients are on, so dispatch zeroes a batch's spare rows, which takes time. For "
        "inference, call it under torch.no_grad()."
    )


def _plan_layout(context: RankContext, layout: Any, align: Any, weighted: bool) -> PlanLayout:
    checks.choice("layout", layout, get_args(Layout))
    align = checks.integer("align", align, 1, MAX_ALIGN)
    if align > 1 and layout != "expert":
        raise ValueError(
            f"align={align} has no meaning with layout={layout!r}. Leave it out, or use "
            "layout='expert'."
        )
    return context.plan_layout(PlanSpec(layout, align, weighted))


def _raw(data: Tensor, scales: Tensor | None) -> Rows:
    return Rows(as_bytes(data), None if scales is None else as_bytes(scales))


class DispatchArgs(CallArgs):
    """`Dispatcher.dispatch` describes the parameters."""

    INPUTS: ClassVar = {
        **dict.fromkeys(("x", "x_scales", "ids", "weights"), "num_tokens"),
        **dict.fromkeys(("out", "out_scales"), "rows"),
    }
    syncs = False  # Whether the host has yet to learn `rows`, `room` and `rounds`.
    large = False  # Whether the ids are counted by a histogram first.
    zero_fill = False  # Whether the batch's spare rows must be zero.
    reports_faults = True  # Whether it raises those of earlier calls.
    expert_counts: tuple[int, ...] = ()
    extent: tuple[int, int] | None = None  # As in `Plan`.
    changes = 0  # For `Barriers`.
    x_scales = ids = weights = out = out_scales = histogram = dst_rows = ABSENT
    own_meta = False  # Whether a batch that follows a plan gets new counts, offsets and ids.
    choices = ABSENT  # Those of a placement, flattened, if the decode kernels are to apply it.
    counts = offsets = recv_ids = recv_weights = ABSENT  # The fields of `BatchMeta`.

    def __init__(
        self,
        context: RankContext,
        region: Tensor,
        x: Tokens,
        topk_idx: Tensor | None,
        topk_weights: Tensor | None,
        layout: Layout,
        align: int,
        capacity: int | None,
        fp8: bool | QuantFormat,
        plan: Plan | None,
        out: Tokens | None,
        zero_copy: bool,
        first_row: int,
        global_scale: Tensor | None,
    ) -> None:
        self.context, self.routed, config = context, plan is None, context.config
        cast: Any
        if isinstance(fp8, bool):
            cast, by_column = fp8 and "float32", False
        elif isinstance(fp8, QuantFormat):
            cast, by_column = cast_of(fp8), fp8.column_major
        else:
            raise TypeError(f"fp8={fp8!r} is not understood. Pass True, False or an FP8Options.")
        if isinstance(x, (tuple, list)):
            self._take_pair(x, fp8)
        else:
            dtype, size = config.dtype, (None, config.hidden)
            self.x = checks.tensor("x", autocast(dtype, x), size, (dtype,), context.device)
            self.wire = _unquantised(dtype, config.hidden, cast, by_column)
        if global_scale is not None:
            self.global_scale = checked_global_scale(global_scale, self.wire.cast, context.device)
        if zero_copy is not False or first_row != 0:
            settled = {"capacity": capacity, "plan": plan, "out": out}
            capacity = self._take_region(region, zero_copy, first_row, layout, **settled)
        if plan is None:
            self._take_routing(topk_idx, topk_weights, layout, align, capacity)
        else:
            given = {"layout": layout, "align": align, "capacity": capacity}
            self._take_plan(plan, topk_idx=topk_idx, topk_weights=topk_weights, **given)
        if out is not None:
            self.write_into(*self._take_out(out))
        self.key = (
            self.wire,
            self.plan_layout,
            self.fixed,
            self.large,
            self.extent,
            global_scale is None,
            *self.describe_inputs(),
        )
        self.new = self.send_shapes() if self.syncs else self.shapes()

    def _take_pair(self, x: Any, fp8: bool | QuantFormat) -> None:
        config, device = self.context.config, self.context.device
        if len(x) != 2:
            raise ValueError(f"x has {len(x)} parts. Pass a tensor, or a (data, scales) pair.")
        if fp8 is True or (fp8 and (cast_of(fp8), fp8.column_major) != ("float32", True)):
            name = "quant" if type(fp8) is QuantFormat else "fp8"
            raise ValueError(
                f"{name}={fp8} asks for a cast, but x is a pair that is quantised already. Leave "
                f"{name} out, or pass FP8Options(column_major=True) to choose only the order of "
                "the scales."
            )
        data = self.x = checks.tensor("x[0]", x[0], (None, None), None, device)
        scales = self.x_scales = checks.tensor("x[1]", x[1], (data.shape[0], None), None, device)
        planes: list[Any] = []
        for name, part in ("x[0]", data), ("x[1]", scales):
            if part.is_complex() or part.shape[1] == 0:
                raise ValueError(
                    f"{name} has dtype {part.dtype} and shape {list(part.shape)}. Pass at least "
                    "one column of a real type."
                )
            planes += torch.uint8 if part.itemsize == 1 else part.dtype, part.shape[1]
        if (form := RowFormat(*planes)).stride > row_room(config):
            raise ValueError(
                f"a row of x takes {form.stride} bytes with its scales, and hidden={config.hidden} "
                f"leaves room for {row_room(config)}. Create the dispatcher with a larger hidden."
            )
        self.wire = _wire_format(form, (data.dtype, scales.dtype), None, bool(fp8))

    def _take_region(
        self, region: Tensor, zero_copy: Any, first_row: Any, layout: Any, **unwanted: object
    ) -> int:
        """Places a zero-copy batch, and returns its rows."""
        checks.choice("zero_copy", zero_copy, (False, True))
        first_row, config = checks.integer("first_row", first_row, 0), self.context.config
        if not zero_copy:
            raise ValueError(
                f"first_row={first_row} places a zero-copy batch. Pass zero_copy=True, or leave "
                "it out."
            )
        for name, value in unwanted.items():
            if value is not None:
                raise ValueError(
                    f"{name} was passed with zero_copy=True, which settles where the rows go. "
                    "Leave one out."
                )
        if layout != "rank":
            raise ValueError(
                f"zero_copy=True has no meaning with layout={layout!r}. Use layout='rank'."
            )
        if config.fixed_rounds > 1 and self.context.node_size is None:
            raise ValueError(
                f"zero_copy=True sends one round, and heap_budget={self.context.heap_budget} cuts "
                f"max_tokens={config.max_tokens} into {config.fixed_rounds}. Raise the budget, or "
                f"dispatch through with_max_tokens({config.round_size})."
            )
        require_outside(self.x, region)
        require_outside(self.x_scales, region)
        rows, wire = config.ranks * config.max_tokens, self.wire
        with torch.inference_mode(False):  # The views are kept for later calls.
            taken, self.out, self.out_scales = batch_in(
                region, first_row, rows, wire.form, wire.dtypes, wire.column_major
            )
        self.extent, self.pitch = (taken.start, taken.stop), config.max_tokens
        self.written = (self.out,)
        return rows

    def _take_routing(self, ids: Any, weights: Any, layout: Any, align: Any, rows: Any) -> None:
        context, tokens = self.context, self.x.shape[0]
        config, size = context.config, (tokens, context.config.top_k)
        if ids is None:
            raise TypeError("topk_idx is missing. Pass it, or the plan of an earlier dispatch.")
        self.ids = ids = checks.tensor("topk_idx", ids, size, _IDS, context.device)
        if weights is not None:
            self.weights = checks.tensor("topk_weights", weights, size, DTYPES, context.device)
        self.plan_layout = _plan_layout(context, layout, align, weights is not None)
        self.room, self.rounds = self.plan_layout.fixed_sizes
        most = MAX_ROWS
        if layout == "batched":
            rows, most = self.room if rows is None else rows, most // config.most_local_experts
        self.num_tokens, self.fixed = tokens, rows is not None
        self.recv_buffer = self.sizes = context.empty
        if rows is None:
            self.syncs, self.rounds = True, config.pipeline_depth
            if tokens > (most := MAX_ROWS // power_of_two(config.top_k)):
                raise ValueError(
                    f"x has {tokens} tokens, above the limit of {most}. Dispatch it in parts."
                )
        else:
            self.rows = checks.integer("capacity", rows, 0, most)
            if tokens > config.max_tokens:
                raise ValueError(
                    f"x has {tokens} tokens, above max_tokens={config.max_tokens}, in a call that "
                    "does not sync with the host. Raise max_tokens, or use the expert or rank "
                    "layout with no capacity, which sends a large batch in rounds."
                )
        self.large = tokens > config.most_direct_tokens

    def _take_plan(self, plan: object, **given: object) -> None:
        """`given` holds the arguments that a plan settles."""
        CallArgs.__init__(self, self.context, plan)
        layout, align, _ = self.plan.spec
        harmless = {"layout": ("expert", layout), "align": (1, align), "capacity": (self.rows,)}
        for name, value in given.items():
            if value is not None and (name not in harmless or value not in harmless[name]):
                shown = name if isinstance(value, Tensor) else f"{name}={value!r}"
                raise ValueError(
                    f"{shown} was passed with a plan, which settles it. Leave one out."
                )
        if self.x.shape[0] != self.num_tokens:
            raise ValueError(
                f"x has {self.x.shape[0]} tokens, but plan was made for {self.num_tokens}. Pass as "
                "many, or dispatch with topk_idx."
            )

    def _take_out(self, out: Any) -> list[Tensor]:
        if self.syncs:
            raise ValueError("out needs a row count known in advance. Pass capacity, or a plan.")
        form, (dtype, scale_dtype), device = self.wire.form, self.wire.dtypes, self.context.device
        rows = self.batch_layout().shape(self.context.config)
        if scale_dtype is None:
            self.out = checks.output("out", out, (*rows, form.width), dtype, device, True)
            return [self.out]
        if not isinstance(out, tuple | list) or len(out) != 2:
            raise TypeError(f"out is a {type(out).__name__}. Pass a (tokens, scales) pair.")
        self.out = checks.output("out[0]", out[0], (*rows, form.width), dtype, device, True)
        size = *rows, form.scale_width
        self.out_scales = checks.output("out[1]", out[1], size, scale_dtype, device)
        return [self.out, self.out_scales]

    def send_shapes(self) -> Shapes:
        """What the sending half of a new plan writes."""
        layout = self.plan_layout
        words = layout.fixed_words(self.rows) if self.fixed else layout.send_words(self.num_tokens)
        new: Shapes = {"send_buffer": ((words,), (1,), torch.int32)}
        if self.large:
            size = routing.histogram_shape(layout.config, self.num_tokens)
            new["histogram"] = size, (size[1], 1), torch.int32
        if self.extent is not None and (self.large or not self.context.decodes):
            size = layout.config.max_tokens, layout.config.fanout
            new["dst_rows"] = size, (size[1], 1), torch.int32
        return new

    def batch_shapes(self) -> Shapes:
        """What the receiving half writes. The sizes must be known."""
        config, rows, (layout, _, weighted) = self.context.config, self.rows, self.plan_layout.spec
        new: Shapes = {}
        if self.routed:
            if not self.fixed:
                words = self.plan_layout.recv_words(self.room, self.rounds)
                new["recv_buffer"] = (words + self.plan_layout.meta_words(rows),), (1,), torch.int32
            new["counts"] = (config.local_experts,), (1,), torch.int32
            if layout != "batched":
                ends = config.ranks if layout == "rank" else config.local_experts
                new["offsets"] = (ends,), (1,), torch.int32
            if layout == "rank":
                new["recv_ids"] = (rows, config.top_k), (config.top_k, 1), self.ids.dtype
                if weighted:
                    new["recv_weights"] = (rows, config.top_k), (config.top_k, 1), torch.float32
        if self.out is None:
            shape = (config.local_experts, rows) if layout == "batched" else (rows,)
            (_, width, _, scale_width), (dtype, scale_dtype) = self.wire.form, self.wire.dtypes
            dims = -1 - len(shape)
            new["out"] = (*shape, width), (rows * width, width, 1)[dims:], dtype
            if scale_dtype is not None:
                strides = row_strides(rows, scale_width, scale_dtype, self.wire.column_major)
                new["out_scales"] = (*shape, scale_width), strides[dims:], scale_dtype
        return new

    def shapes(self) -> Shapes:
        return (self.send_shapes() if self.routed else {}) | self.batch_shapes()

    def for_users(self) -> "DispatchArgs":
        """Prepares a public call.

        With gradients on, its spare rows are zeroed: a NaN there would reach the experts'.
        """
        if not self.routed:
            self.own_meta = True
        if self.fixed and not self.written and torch.is_grad_enabled():
            self.zero_fill = True
            _report_zeroing()
        return self

    def clear_batch(self) -> None:
        for part in self.out, self.out_scales:
            if part is not None:
                as_bytes(part).zero_()

    def rows_given(self) -> Rows:
        return _raw(self.x, self.x_scales)

    def rows_received(self) -> Rows:
        return _raw(self.out, self.out_scales)

    def meta(self) -> BatchMeta:
        return _new(BatchMeta, (self.counts, self.offsets, self.recv_ids, self.recv_weights))

    def batch(self) -> Batch:
        self.finish()
        if self.routed:
            self.plan = _new(Plan, (
                self.context.name, self.plan_layout.spec, self.num_tokens, self.rows,
                self.send_buffer, self.recv_buffer, self.sizes, self.meta(), self.expert_counts,
                None, None, self.extent, 0,
            ))  # fmt: skip
        meta = self.copy_meta(id_dtype_of(self.plan)) if self.own_meta else self.plan.meta
        if self.extent is not None:  # The caller gets views of its own.
            scales = None if self.out_scales is None else self.out_scales.detach()
            return make_batch(self.out.detach(), scales, self.plan, meta)
        return make_batch(self.out, self.out_scales, self.plan, meta)


def _signature(tensor: Tensor, tokens: int) -> tuple[Any, ...]:
    """All that the checks of a dispatch look at in one of its inputs."""
    rows, width = tensor.shape
    return (
        type(tensor), tensor.device, tensor.dtype, tensor.requires_grad, tensor.is_neg(), width,
        rows == tokens, tensor.data_ptr() % 16, tensor.is_contiguous() or describe(tensor),
    )  # fmt: skip


class DispatchChecker:
    """Makes `DispatchArgs`. To save host time, a small call copies those of an earlier call that
    passed the checks, and that differed only in its addresses and its number of tokens."""

    def __init__(self, context: RankContext, region: Tensor) -> None:
        self._context, self._region, self._passed = context, region, dict[Any, dict[str, Any]]()
        self._most = context.config.most_direct_tokens

    def check(
        self, x: Any, topk_idx: Any = None, topk_weights: Any = None, layout: Any = "expert",
        align: Any = 1, capacity: Any = None, fp8: Any = False, plan: Any = None, out: Any = None,
        zero_copy: Any = False, first_row: Any = 0, quant: Any = None, global_scale: Any = None,
    ) -> DispatchArgs:  # fmt: skip
        if quant is not None:
            fp8 = either_format(fp8, quant)
        key, options = None, (layout, align, capacity, fp8, zero_copy, first_row)
        types = type(x), *map(type, options)
        try:
            if types in _PLAIN and plan is out is None and (tokens := x.shape[0]) <= self._most:
                weights = topk_weights is None or _signature(topk_weights, tokens)
                inputs = _signature(x, tokens), _signature(topk_idx, tokens), weights
                key = inputs, options, global_scale is None
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            pass  # The checks will say what is wrong.
        if passed := self._passed.get(key):
            args = object.__new__(DispatchArgs)
            args.__dict__ = passed.copy()
            args.x, args.ids, args.weights, args.num_tokens = x, topk_idx, topk_weights, tokens
            if args.syncs:
                args.new = args.send_shapes()
            if zero_copy:
                require_outside(x, self._region)
            if global_scale is not None:
                args.global_scale = checked_global_scale(global_scale, args.wire.cast, x.device)
            return args
        given = x, topk_idx, topk_weights, layout, align, capacity, fp8, plan, out
        args = DispatchArgs(self._context, self._region, *given, zero_copy, first_row, global_scale)
        as_given = args.x is x and args.ids is topk_idx and args.weights is topk_weights
        if key and as_given and len(self._passed) < _MOST_REMEMBERED:
            self._passed[key] = vars(args) | dict.fromkeys(("x", "ids", "weights", "global_scale"))
        return args
