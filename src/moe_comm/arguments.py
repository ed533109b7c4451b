"""Turns the arguments of `Dispatcher`'s methods into checked values, before anything is sent."""

import math
from typing import Any, get_args

import torch
from torch import Tensor

from moe_comm import checks
from moe_comm import shape as limits
from moe_comm.context import Local
from moe_comm.errors import MoECommError
from moe_comm.exchange.dispatch import Payload, Request
from moe_comm.exchange.streams import capturing
from moe_comm.fp8_format import FP8Options, fp8_format
from moe_comm.group import Group
from moe_comm.packing import unpack
from moe_comm.plan import Arrangement, Layout, Plan
from moe_comm.rows import RowFormat, as_bytes
from moe_comm.shape import DTYPES, MAX_ROWS, Shape
from moe_comm.transports.base import row_room

_LAYOUTS = get_args(Layout)
_DEFAULT_CAST = FP8Options()


def shape(
    group: Group, num_experts: int, hidden: int, top_k: int, max_tokens: int, dtype: torch.dtype
) -> Shape:
    if group.size > limits.MAX_RANKS:
        raise ValueError(f"group has {group.size} ranks. Use at most {limits.MAX_RANKS}.")
    checks.choice("dtype", dtype, DTYPES)
    top_k = checks.integer("top_k", top_k, 1, limits.MAX_TOP_K)
    return Shape(
        group.rank,
        group.size,
        checks.integer("num_experts", num_experts, 1, limits.MAX_EXPERTS),
        checks.integer("hidden", hidden, 1, limits.MAX_HIDDEN),
        top_k,
        checks.integer("max_tokens", max_tokens, 1, MAX_ROWS // (group.size * top_k)),
        dtype,
    )


def device(value: torch.device | str | int | None) -> torch.device:
    if value is None:
        value = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(value)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"device={value!r} is not supported. Use 'cpu' or a CUDA device.")
    if chosen.type == "cpu":
        return torch.device("cpu")
    if (chosen.index or 0) >= (gpus := torch.cuda.device_count()):
        raise ValueError(f"device={value!r} is absent: PyTorch sees {gpus} GPUs. Use another.")
    return torch.device(
        "cuda", torch.cuda.current_device() if chosen.index is None else chosen.index
    )


def refuse_in_capture(device: torch.device, what: str, remedy: str) -> None:
    if capturing(device):
        raise MoECommError(f"{what} cannot be captured in a CUDA graph. {remedy}")


def timeout(value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"timeout={value!r} is a {type(value).__name__}. Pass seconds as a number.")
    if not 0 < value <= 1e9:
        raise ValueError(f"timeout={value} is out of range. Pass seconds, above 0 and up to 1e9.")
    return float(value)


def agree(group: Group, settings: dict[str, Any]) -> None:
    """Raises on every rank unless all were given the same settings."""
    everyone = group.gather(settings)
    for name, first in everyone[0].items():
        for rank, other in enumerate(everyone):
            if other.get(name) != first:
                raise ValueError(
                    f"{name} is {first!r} on rank 0 but {other.get(name)!r} on rank {rank}. It "
                    "must be the same on every rank."
                )


def _quantised(local: Local, x: tuple[Any, ...] | list[Any], fp8: bool | FP8Options) -> Payload:
    if len(x) != 2:
        raise ValueError(f"x has {len(x)} parts. Pass a tensor, or a (data, scales) pair.")
    if fp8 is True or (fp8 and fp8 != FP8Options(column_major=True)):
        raise ValueError(
            f"fp8={fp8} asks for a cast, but x is a pair that is quantised already. Leave fp8 out, "
            "or pass FP8Options(column_major=True) to choose only the order of the scales."
        )
    data = checks.tensor("x[0]", x[0], (None, None), None, local.device)
    scales = checks.tensor("x[1]", x[1], (data.shape[0], None), None, local.device)
    for name, part in ("x[0]", data), ("x[1]", scales):
        if part.is_complex() or part.shape[1] == 0:
            raise ValueError(
                f"{name} has dtype {part.dtype} and shape {list(part.shape)}. Pass at least one "
                "column of a real type."
            )
    form = RowFormat(as_bytes(data).dtype, data.shape[1], as_bytes(scales).dtype, scales.shape[1])
    if form.stride > (room := row_room(local.shape)):
        raise ValueError(
            f"a row of x takes {form.stride} bytes with its scales, and hidden="
            f"{local.shape.hidden} leaves room for {room}. Create the dispatcher with a larger "
            "hidden."
        )
    return Payload(data, scales, None, bool(fp8), form)


def autocast(dtype: torch.dtype, value: Any) -> Any:
    """Under autocast, rows are brought to the dispatcher's dtype."""
    if isinstance(value, Tensor) and value.dtype != dtype and value.dtype in DTYPES:
        return value.to(dtype) if torch.is_autocast_enabled(value.device.type) else value
    return value


def payload(local: Local, x: object, fp8: bool | FP8Options) -> Payload:
    if not isinstance(fp8, bool | FP8Options):
        raise TypeError(f"fp8={fp8!r} is not understood. Pass True, False or an FP8Options.")
    if isinstance(x, tuple | list):
        return _quantised(local, x, fp8)
    hidden, dtype = local.shape.hidden, local.shape.dtype
    data = checks.tensor("x", autocast(dtype, x), (None, hidden), (dtype,), local.device)
    if not fp8:
        return Payload(data, None, None, False, RowFormat(dtype, hidden))
    cast = _DEFAULT_CAST if fp8 is True else fp8
    return Payload(data, None, cast.scale, cast.column_major, fp8_format(hidden, cast.scale))


def request(
    local: Local,
    tokens: int,
    topk_idx: object,
    topk_weights: object,
    layout: Layout,
    align: int,
    capacity: int | None,
) -> Request:
    shape, size = local.shape, (tokens, local.shape.top_k)
    if topk_idx is None:
        raise TypeError("topk_idx is missing. Pass it, or the plan of an earlier dispatch.")
    ids = checks.tensor("topk_idx", topk_idx, size, (torch.int64, torch.int32), local.device)
    weights = None
    if topk_weights is not None:
        weights = checks.tensor("topk_weights", topk_weights, size, DTYPES, local.device)
    checks.choice("layout", layout, _LAYOUTS)
    align = checks.integer("align", align, 1, limits.MAX_ALIGN)
    if align > 1 and layout != "expert":
        raise ValueError(
            f"align={align} has no meaning with layout={layout!r}. Leave it out, or use "
            "layout='expert'."
        )
    if layout == "batched":
        capacity = shape.ranks * shape.max_tokens if capacity is None else capacity
        capacity = checks.integer("capacity", capacity, 0, MAX_ROWS // shape.most_local_experts)
    elif capacity is not None:
        capacity = checks.integer("capacity", capacity, 0, MAX_ROWS)
    if capacity is not None and tokens > shape.max_tokens:
        raise ValueError(
            f"x has {tokens} tokens, above max_tokens={shape.max_tokens}, in a call that does not "
            "sync with the host. Raise max_tokens, or use the expert or rank layout with no "
            "capacity, which sends a large batch in rounds."
        )
    if tokens > (most := MAX_ROWS // limits.power_of_two(shape.top_k)):
        raise ValueError(f"x has {tokens} tokens, above the limit of {most}. Dispatch it in parts.")
    return Request(ids, weights, layout, align, capacity)


def ours(name: str, value: object) -> Plan:
    if not isinstance(value, Plan):
        raise TypeError(f"plan is a {type(value).__name__}. Pass the `plan` of a batch.")
    if value.dispatcher != name:
        raise ValueError("plan comes from another dispatcher. Pass it to the one that made it.")
    return value


def plan(local: Local, value: object) -> Plan:
    made = ours(local.name, value)
    return (
        made if made.packed is None or made.outgoing else unpack(local, made.packed, made.summary)
    )


def reused_plan(local: Local, value: object, tokens: int, **given: object) -> Plan:
    """`given` holds the arguments that a plan settles."""
    reused = plan(local, value)
    layout, align, rows, _ = reused.arrangement
    harmless = {"layout": ("expert", layout), "align": (1, align), "capacity": (rows,)}
    for name, argument in given.items():
        if argument is not None and (name not in harmless or argument not in harmless[name]):
            shown = name if isinstance(argument, Tensor) else f"{name}={argument!r}"
            raise ValueError(f"{shown} was passed with a plan, which settles it. Leave one out.")
    if tokens != reused.num_tokens:
        raise ValueError(
            f"x has {tokens} tokens, but plan was made for {reused.num_tokens}. Pass as many, or "
            "dispatch with topk_idx."
        )
    return reused


def dispatch(
    local: Local,
    x: object,
    topk_idx: object,
    topk_weights: object,
    layout: Layout,
    align: int,
    capacity: int | None,
    fp8: bool | FP8Options,
    plan: object,
) -> tuple[Payload, Request | Plan]:
    sent = payload(local, x, fp8)
    tokens = sent.data.shape[0]
    if plan is None:
        return sent, request(local, tokens, topk_idx, topk_weights, layout, align, capacity)
    given = {"layout": layout, "align": align, "capacity": capacity}
    return sent, reused_plan(
        local, plan, tokens, topk_idx=topk_idx, topk_weights=topk_weights, **given
    )


def dispatch_outputs(
    local: Local, out: object, payload: Payload, route: Request | Plan
) -> tuple[Tensor, Tensor | None]:
    if isinstance(route, Plan):
        arrangement = route.arrangement
    elif route.capacity is not None:
        arrangement = Arrangement(route.layout, route.align, route.capacity, True)
    else:
        raise ValueError("out needs a row count known in advance. Pass capacity, or a plan.")
    rows, form = arrangement.batch_shape(local.shape), payload.form
    size, (dtype, scale_dtype) = (*rows, form.width), payload.dtypes
    if scale_dtype is None:
        return checks.output("out", out, size, dtype, local.device, dense_rows=True), None
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise TypeError(f"out is a {type(out).__name__}. Pass a (tokens, scales) pair.")
    return (
        checks.output("out[0]", out[0], size, dtype, local.device, dense_rows=True),
        checks.output("out[1]", out[1], (*rows, form.scale_width), scale_dtype, local.device),
    )


def combine(
    local: Local, y: object, given: object, fp8: bool, zero_copy: bool, out: object
) -> tuple[Tensor, Plan, Tensor | None]:
    made, dtype = plan(local, given), local.shape.dtype
    if made.packed is not None and made.packed.weights is not None:
        checks.tensor("plan's topk_weights", made.packed.weights, None, None, None)
    size = *made.arrangement.batch_shape(local.shape), local.shape.hidden
    rows = checks.tensor("y", autocast(dtype, y), size, (dtype,), local.device)
    checks.choice("fp8", fp8, (False, True))
    checks.choice("zero_copy", zero_copy, (False, True))
    if fp8 and zero_copy:
        raise ValueError("fp8=True casts a copy, and zero_copy=True makes none. Choose one.")
    size = made.num_tokens, local.shape.hidden
    return rows, made, None if out is None else checks.output("out", out, size, dtype, local.device)


def zero_copy_rows(local: Local, plan: Plan, first_row: int) -> range:
    """The rows of the zero-copy region that a plan's results take."""
    rows = math.prod(plan.arrangement.batch_shape(local.shape))
    if first_row + rows > local.zero_copy_rows:
        raise ValueError(
            f"this batch needs {rows} rows from first_row={first_row}, but the dispatcher has "
            f"zero_copy_rows={local.zero_copy_rows}. Create it with zero_copy_rows="
            f"{first_row + rows} or more."
        )
    return range(first_row, first_row + rows)


def rows_of(y: Tensor, region: Tensor) -> range:
    """The rows that `y` takes, if it lies in the zero-copy region."""
    start, row = y.data_ptr() - region.data_ptr(), region.shape[1] * region.itemsize
    return range(start // row, limits.ceil_div(start + y.nbytes, row))


def rows_within(local: Local, y: Tensor, region: Tensor, plan: Plan) -> range:
    """Where in the zero-copy region `y` lies."""
    if y.numel() == 0:
        return range(0)
    first_row = rows_of(y, region).start
    inside = 0 <= first_row < len(region) and region[first_row].data_ptr() == y.data_ptr()
    if not inside or not y.is_contiguous():
        raise ValueError(
            "zero_copy=True, but y is not in the dispatcher's memory. Have the experts write into "
            "combine_buffer(plan), and pass that as y."
        )
    return zero_copy_rows(local, plan, first_row)
