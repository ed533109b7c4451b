"""The FP8 cast of `dispatch(fp8=...)` on its own, and its inverse.

Autograd would round the gradient of an e4m3 tensor to e4m3. So quantised tensors have none, and the
inverse passes its gradient straight to the cast's source.
"""

from typing import cast

import torch
from torch import Tensor

from moe_comm.formats.config import DTYPES, MAX_ROWS
from moe_comm.formats.quant import empty_fp8, fp8_format
from moe_comm.formats.rows import Rows, Span, Terms
from moe_comm.fp8_format import FP8Options, ScaleKind
from moe_comm.ops.define import differentiable, is_traced
from moe_comm.transports.context import kernels_for
from moe_comm.utils import checks
from moe_comm.utils.device import DeviceLimits, on_device

_E4M3 = torch.float8_e4m3fn


def _require_rows(name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    rows = checks.tensor(name, value.detach() if isinstance(value, Tensor) else value, None, dtypes)
    if rows.dim() not in (2, 3) or rows.shape[-1] == 0 or rows.shape[:-1].numel() > MAX_ROWS:
        raise ValueError(
            f"{name} has shape {list(rows.shape)}. Pass [rows, hidden] or [experts, rows, hidden], "
            f"with at least one channel and at most {MAX_ROWS} rows."
        )
    return rows


def _quantize(x: Tensor, kind: str, column_major: bool) -> tuple[Tensor, Tensor]:
    x = _require_rows("x", x, DTYPES)
    scale = cast(ScaleKind, kind)
    rows = Rows(*empty_fp8(x.shape, scale, column_major, x.device))
    with on_device(x.device):
        kernels_for(x.device).quantize(x, rows, scale, DeviceLimits.of(x.device))
    return rows.data, cast(Tensor, rows.scales)


def _dequantize(data: Tensor, scales: Tensor, source: Tensor | None, dtype: torch.dtype) -> Tensor:
    data = _require_rows("data", data, (torch.uint8,))
    scales = checks.tensor("scales", scales, None, (torch.float32, torch.int32), data.device)
    kind: ScaleKind = "ue8m0" if scales.dtype == torch.int32 else "float32"
    size = *data.shape[:-1], fp8_format(data.shape[-1], kind).scale_width
    checks.tensor("scales", scales, size)
    if source is not None:
        checks.tensor("source", source, data.shape, DTYPES, data.device)
    out = torch.empty(data.shape, dtype=dtype, device=data.device)
    with on_device(data.device):
        span, limits = Span(data.shape[:-1].numel()), DeviceLimits.of(data.device)
        kernels_for(data.device).reduce(Rows(data, scales), Rows(out), span, 1, Terms(), limits)
    return out


_quantize_op = differentiable(
    "quantize_fp8",
    _quantize,
    lambda x, kind, by_column: empty_fp8(x.shape, kind, by_column, x.device),
    lambda ctx, _, output: ctx.mark_non_differentiable(*output),
    lambda ctx, *grads: (None,) * 3,
)
_dequantize_op = differentiable(
    "dequantize_fp8",
    _dequantize,
    lambda data, _, __, dtype: data.new_empty(data.shape, dtype=dtype),
    lambda *_: None,
    lambda ctx, grad: (None, None, grad if ctx.needs_input_grad[2] else None, None),
)


def quantize_fp8(x: Tensor, options: FP8Options | None = None) -> tuple[Tensor, Tensor]:
    """Casts `[..., hidden]` to e4m3. Returns the data, and a scale for each 128 channels."""
    if options is None:
        options = FP8Options()
    elif not isinstance(options, FP8Options):
        raise TypeError(f"options={options!r} is not understood. Pass an FP8Options.")
    quantize = _quantize_op if is_traced(x) else _quantize
    data, scales = quantize(x, options.scale, options.column_major)
    return data.view(_E4M3), scales


def dequantize_fp8(
    data: Tensor,
    scales: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    *,
    source: Tensor | None = None,
) -> Tensor:
    """Multiplies e4m3 `data` by its scales, which may have any form that `FP8Options` offers.

    Args:
        source: What `data` was cast from, or a batch's `source`. Its values are not read. It
            receives the result's gradient unchanged.
    """
    # Only the operator may ask for the tensor's memory, which a tracer's tensors do not have.
    if not isinstance(data, Tensor) or data.dtype != _E4M3 or data.requires_grad:
        data = checks.tensor("data", data, None, (_E4M3,))
    checks.choice("dtype", dtype, DTYPES)
    dequantize = _dequantize_op if is_traced(source, scales) else _dequantize
    return dequantize(data.view(torch.uint8), scales, source, dtype)
