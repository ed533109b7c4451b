"""The checked arguments of a dispatch, and the tensors that it allocates."""

from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from moe_comm.formats import routing
from moe_comm.formats.config import DTYPES, MAX_ROWS, power_of_two
from moe_comm.formats.quant import data_dtype, row_format
from moe_comm.formats.rows import RowFormat, Rows, as_bytes, row_room, row_strides
from moe_comm.fp8_format import Cast
from moe_comm.plan import Batch, BatchMeta, Plan, PlanSpec, id_dtype_of, make_batch
from moe_comm.runtime.args import ABSENT, CallArgs, Shapes, Tokens, autocast
from moe_comm.runtime.dispatch_spec import DispatchSpec
from moe_comm.runtime.quant_args import checked_global_scale
from moe_comm.runtime.zero_copy import batch_in, require_outside
from moe_comm.transports.context import RankContext
from moe_comm.utils import checks

_IDS = torch.int64, torch.int32
_new = tuple.__new__  # Makes a named tuple in less time than its own constructor.


@dataclass(frozen=True, eq=False)
class WireFormat:
    """How a dispatch's rows travel, and what the batch has. Equal formats are one object."""

    form: RowFormat
    dtypes: tuple[torch.dtype, torch.dtype | None]  # Of the batch's tokens and scales.
    cast: Cast | None = None
    column_major: bool = False


_wire_format = cache(WireFormat)


@cache
def _unquantised(
    dtype: torch.dtype, hidden: int, cast: Cast | None, column_major: bool
) -> WireFormat:
    if not cast:
        return WireFormat(RowFormat(dtype, hidden), (dtype, None))
    form = row_format(hidden, cast)
    return WireFormat(form, (data_dtype(cast), form.scale_dtype), cast, column_major)


def _raw(data: Tensor, scales: Tensor | None) -> Rows:
    return Rows(as_bytes(data), None if scales is None else as_bytes(scales))


class DispatchArgs(CallArgs):
    """`Dispatcher.dispatch` describes the parameters that follow `spec`."""

    INPUTS: ClassVar = {
        **dict.fromkeys(("x", "x_scales", "ids", "weights"), "num_tokens"),
        **dict.fromkeys(("out", "out_scales"), "rows"),
    }
    syncs = False  # Whether the host has yet to learn `rows`, `room` and `rounds`.
    large = False  # Whether the ids are counted by a histogram first.
    expert_counts: tuple[int, ...] = ()
    extent: tuple[int, int] | None = None  # As in `Plan`.
    changes = 0  # For `Barriers`.
    once = False  # See `each_once`.
    sources = token_rows = ABSENT
    x_scales = ids = weights = out = out_scales = histogram = dst_rows = ABSENT
    choices = ABSENT  # Those of a placement, flattened, if the decode kernels are to apply it.
    counts = offsets = recv_ids = recv_weights = ABSENT  # The fields of `BatchMeta`.

    def __init__(
        self,
        context: RankContext,
        region: Tensor,
        spec: DispatchSpec,
        x: Tokens,
        topk_idx: Tensor | None,
        topk_weights: Tensor | None,
        capacity: int | None,
        plan: Plan | None,
        out: Tokens | None,
        global_scale: Tensor | None,
    ) -> None:
        self.context, self.spec, self.routed, config = context, spec, plan is None, context.config
        if isinstance(x, (tuple, list)):
            self._take_pair(x)
        else:
            dtype, size = config.dtype, (None, config.hidden)
            self.x = checks.tensor("x", autocast(dtype, x), size, (dtype,), context.device)
            self.wire = _unquantised(dtype, config.hidden, spec.cast, spec.column_major)
        if global_scale is not None:
            self.global_scale = checked_global_scale(global_scale, self.wire.cast, context.device)
        if spec.first_row is not None:
            capacity = self._take_region(
                region, spec.first_row, capacity=capacity, plan=plan, out=out
            )
        if plan is None:
            self._take_routing(topk_idx, topk_weights, capacity)
        else:
            self._take_plan(plan, topk_idx=topk_idx, topk_weights=topk_weights, capacity=capacity)
        if out is not None:
            self.write_into(*self._take_out(out))
        self.zero_fill = spec.zero_fill and self.fixed and not self.written
        self.key = (
            self.wire,
            self.plan_layout,
            self.fixed,
            self.large,
            self.tiny,
            self.extent,
            global_scale is None,
            *self.describe_inputs(),
        )
        self.new = self.send_shapes() if self.syncs else self.shapes()

    def _take_pair(self, x: Any) -> None:
        config, device, spec = self.context.config, self.context.device, self.spec
        if len(x) != 2:
            raise ValueError(f"x has {len(x)} parts. Pass a tensor, or a (data, scales) pair.")
        if spec.cast is not None and (spec.cast, spec.column_major) != ("float32", True):
            raise ValueError(
                f"fp8 or quant asks for a cast ({spec.cast}), but x is a pair that is quantised "
                "already. Leave it out, or pass fp8=FP8Options(column_major=True) to choose only "
                "the order of the scales."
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
        self.wire = _wire_format(form, (data.dtype, scales.dtype), None, spec.column_major)

    def _take_region(self, region: Tensor, first_row: int, **unwanted: object) -> int:
        """Places a zero-copy batch, and returns its rows."""
        config, layout = self.context.config, self.spec.layout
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
            taken, self.out, scales = batch_in(
                region, first_row, rows, wire.form, wire.dtypes, wire.column_major
            )
        self.out_scales = ABSENT if scales is None else scales
        self.extent, self.pitch = (taken.start, taken.stop), config.max_tokens
        self.written = (self.out,)
        return rows

    def _take_routing(self, ids: Any, weights: Any, rows: Any) -> None:
        context, tokens, layout = self.context, self.x.shape[0], self.spec.layout
        config, size = context.config, (tokens, context.config.top_k)
        if ids is None:
            raise TypeError("topk_idx is missing. Pass it, or the plan of an earlier dispatch.")
        self.ids = ids = checks.tensor("topk_idx", ids, size, _IDS, context.device)
        if weights is not None:
            self.weights = checks.tensor("topk_weights", weights, size, DTYPES, context.device)
        self.plan_layout = context.plan_layout(
            PlanSpec(layout, self.spec.align, weights is not None)
        )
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
        self.tiny = self.fixed and context.ll_saves_trips and tokens <= context.ll_tokens

    def _take_plan(self, plan: object, **given: object) -> None:
        """`given` holds the arguments that a plan settles."""
        CallArgs.__init__(self, self.context, plan)
        layout, align, _ = self.plan.spec
        harmless = {"layout": ("expert", layout), "align": (1, align), "capacity": (self.rows,)}
        given |= {"layout": self.spec.layout, "align": self.spec.align}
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
        """A new plan's tensors whose sizes do not depend on the batch's."""
        layout = self.plan_layout
        words = layout.fixed_words(self.rows) if self.fixed else layout.send_words(self.num_tokens)
        new: Shapes = {"send_buffer": ((words,), (1,), torch.int32)}
        config, kind = layout.config, layout.spec.layout
        new["counts"] = (config.local_experts,), (1,), torch.int32
        if kind != "batched":
            ends = config.ranks if kind == "rank" else config.local_experts
            new["offsets"] = (ends,), (1,), torch.int32
        if self.large:
            size = routing.histogram_shape(config, self.num_tokens)
            new["histogram"] = size, (size[1], 1), torch.int32
        if self.extent is not None and (self.large or not self.context.decodes):
            size = config.max_tokens, config.fanout
            new["dst_rows"] = size, (size[1], 1), torch.int32
        return new

    def batch_shapes(self) -> Shapes:
        """The others, for which that must be known."""
        config, rows, (layout, _, weighted) = self.context.config, self.rows, self.plan_layout.spec
        new: Shapes = {}
        if self.routed:
            if not self.fixed:
                words = self.plan_layout.recv_words(self.room, self.rounds)
                new["recv_buffer"] = (words + self.plan_layout.meta_words(rows),), (1,), torch.int32
            if layout == "rank":
                new["recv_ids"] = (rows, config.top_k), (config.top_k, 1), self.ids.dtype
                if weighted:
                    new["recv_weights"] = (rows, config.top_k), (config.top_k, 1), torch.float32
            if self.once:
                new["sources"] = (rows,), (1,), torch.int32
        if self.out is None:
            rows = self.rows_of("out")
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

    def with_choices(self, choices: Tensor) -> Self:
        """A copy in which the decode kernels apply a placement as they route."""
        other = object.__new__(type(self))
        other.__dict__ = vars(self) | {"choices": choices.view(-1), "key": (*self.key, "choices")}
        return other

    def can_chain(self) -> bool:
        """A new plan's maps are made first, and that needs the early exchange of counts."""
        return self.extent is None and not (self.routed and self.fixed)

    def rows_of(self, name: str) -> int:
        return self.room if self.once and name in ("out", "out_scales") else super().rows_of(name)

    def each_once(self) -> None:
        """Has a batch in the expert layout hold each token once, in the order of `RecvMaps`.

        A new plan also writes `sources`: the token of each of its rows. A wave's pull finds its
        tokens' places in `token_rows`. The decode kernels cannot do this.
        """
        self.once, self.key = True, (*self.key, "once")
        if not self.syncs:
            self.new = self.shapes()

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
        meta = self.plan.meta
        if self.spec.copies_meta and not self.routed:
            meta = self.copy_meta(id_dtype_of(self.plan))
        if self.extent is not None:  # The caller gets views of its own.
            scales = None if self.out_scales is None else self.out_scales.detach()
            return make_batch(self.out.detach(), scales, self.plan, meta)
        return make_batch(self.out, self.out_scales, self.plan, meta)
