"""Where batches and results lie in a dispatcher's zero-copy rows."""

import math

import torch
from torch import Tensor

from moe_comm.formats.config import ceil_div, round_up
from moe_comm.formats.rows import LINE, RowFormat, row_strides
from moe_comm.plan import Plan


def take_rows(region: Tensor, first_row: int, rows: int) -> range:
    """The rows of the region that a batch, or its results, take."""
    if first_row + rows > len(region):
        raise ValueError(
            f"this batch needs {rows} rows from first_row={first_row}, but the dispatcher has "
            f"zero_copy_rows={len(region)}. Create it with zero_copy_rows="
            f"{first_row + rows} or more."
        )
    return range(first_row, first_row + rows)


def rows_of(y: Tensor, region: Tensor) -> range:
    """The rows of the region that `y` touches."""
    start, row = y.data_ptr() - region.data_ptr(), region.shape[1] * region.itemsize
    return range(start // row, ceil_div(start + y.nbytes, row))


def require_outside(x: Tensor | None, region: Tensor) -> None:
    if x is not None and 0 <= x.data_ptr() - region.data_ptr() < region.nbytes and x.numel():
        raise ValueError(
            "x is in the dispatcher's zero-copy rows, which other ranks write during a dispatch "
            "with zero_copy=True. Pass x.clone()."
        )


def results_row(y: Tensor, plan: Plan, region: Tensor) -> int:
    """Where the `y` of a zero-copy combine begins."""
    taken, rows = rows_of(y, region), math.prod(y.shape[:-1])
    inside = 0 <= taken.start < region.shape[0] and len(taken) == rows and y.is_contiguous()
    if not inside or (plan.extent is not None and taken.start not in plan.extent):
        raise ValueError(
            "zero_copy=True, but y is not in the dispatcher's memory for this batch. Have the "
            "experts write into combine_buffer(plan), and pass that as y."
        )
    return take_rows(region, taken.start, rows).start


def batch_in(
    region: Tensor,
    first_row: int,
    rows: int,
    form: RowFormat,
    dtypes: tuple[torch.dtype, torch.dtype | None],
    column_major: bool,
) -> tuple[range, Tensor, Tensor | None]:
    """The rows of the region that a zero-copy dispatch takes, and its tokens and scales there."""
    dtype, scale_dtype = dtypes
    if scale_dtype is None:
        taken = take_rows(region, first_row, rows)
        return taken, region[taken.start : taken.stop], None
    row = region.shape[1] * region.itemsize
    start = round_up(first_row * row, LINE)
    end = start + rows * form.width * dtype.itemsize
    size, *strides = row_strides(rows, form.scale_width, scale_dtype, column_major)
    last = round_up(end, LINE) + size * scale_dtype.itemsize
    taken = take_rows(region, first_row, max(rows, ceil_div(last, row) - first_row))
    memory = region.view(-1).view(torch.uint8)
    scales = memory[round_up(end, LINE) : last].view(scale_dtype)
    tokens = memory[start:end].view(dtype).view(rows, -1)
    return taken, tokens, scales.as_strided((rows, form.scale_width), strides)
