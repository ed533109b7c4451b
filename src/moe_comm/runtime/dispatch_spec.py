"""The options of a dispatch, checked once."""

from functools import lru_cache
from typing import Any, NamedTuple, get_args

from torch import Tensor

from moe_comm.formats.config import MAX_ALIGN
from moe_comm.fp8_format import Cast, QuantFormat, cast_of
from moe_comm.plan import Layout
from moe_comm.runtime.quant_args import checked_format
from moe_comm.utils import checks


class DispatchSpec(NamedTuple):
    """All that describes a dispatch but its tensors and sizes.

    Attributes:
        layout, align: As for `Dispatcher.dispatch`. A plan that the call follows has its own.
        cast: The format that tokens are cast to, if any.
        column_major: Whether the batch's scales are stored column by column.
        first_row: Where a zero-copy batch begins. None for any other.
        zero_fill: Whether a batch of fixed size has zeros in its spare rows. A NaN there could
            reach the experts' gradients.
        reports_faults: Whether the call raises the faults of earlier calls. It must not if it is
            a later part of the caller's call, which could not be repeated.
        copies_meta: Whether a batch that follows a plan gets its own counts, offsets and ids.
    """

    layout: Layout = "expert"
    align: int = 1
    cast: Cast | None = None
    column_major: bool = False
    first_row: int | None = None
    zero_fill: bool = False
    reports_faults: bool = True
    copies_meta: bool = False


def cast_options(fp8: object, quant: object = None) -> tuple[Cast | None, bool]:
    """Turns the caller's two ways to ask for a cast into a spec's `cast` and `column_major`."""
    if quant is not None:
        if fp8 is not False:
            raise ValueError(f"fp8={fp8!r} was passed with quant={quant!r}. Leave one out.")
        fp8 = checked_format(quant)
    if isinstance(fp8, QuantFormat):
        return cast_of(fp8), fp8.column_major
    if not isinstance(fp8, bool):
        raise TypeError(f"fp8={fp8!r} is not understood. Pass True, False or an FP8Options.")
    return "float32" if fp8 else None, False


def checked_spec(
    layout: Layout = "expert",
    align: int = 1,
    fp8: object = False,
    quant: object = None,
    zero_copy: bool = False,
    first_row: int = 0,
    zero_fill: bool = False,
    reports_faults: bool = True,
    copies_meta: bool = False,
) -> DispatchSpec:
    """The spec for a caller's options, which `Dispatcher.dispatch` describes."""
    cast, column_major = cast_options(fp8, quant)
    checks.choice("layout", layout, _LAYOUTS)
    checks.choice("zero_copy", zero_copy, (False, True))
    align = checks.integer("align", align, 1, MAX_ALIGN)
    first_row = checks.integer("first_row", first_row, 0)
    if align > 1 and layout != "expert":
        raise ValueError(
            f"align={align} has no meaning with layout={layout!r}. Leave it out, or use "
            "layout='expert'."
        )
    if first_row and not zero_copy:
        raise ValueError(
            f"first_row={first_row} places a zero-copy batch. Pass zero_copy=True, or leave it out."
        )
    place = first_row if zero_copy else None
    return DispatchSpec(
        layout, align, cast, column_major, place, zero_fill, reports_faults, copies_meta
    )


_LAYOUTS = get_args(Layout)


@lru_cache(1024, typed=True)
def _remembered(*options: Any) -> DispatchSpec | None:
    """A tensor may stand for an integer, and for another one in the next call."""
    return None if any(isinstance(o, Tensor) for o in options) else checked_spec(*options)


def cached_spec(*options: Any) -> DispatchSpec:
    """`checked_spec` in less host time. The compiler cannot trace it."""
    try:
        spec = _remembered(*options)
    except TypeError:  # An option has no hash, or the wrong type.
        spec = None
    return spec or checked_spec(*options)
