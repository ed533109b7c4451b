"""The FP8 cast of `dispatch(fp8=...)` on its own, and its inverse."""

import torch
from torch import Tensor

from moe_comm import checks
from moe_comm.context import kernels_for, on_device
from moe_comm.fp8_format import FP8Options, ScaleKind, empty_scales, fp8_format
from moe_comm.rows import Rows, Span, as_bytes
from moe_comm.shape import DTYPES, MAX_ROWS, Target


def _rows(name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    rows = checks.tensor(name, value, None, dtypes, None)
    if rows.dim() not in (2, 3) or rows.shape[-1] == 0 or rows.shape[:-1].numel() > MAX_ROWS:
        raise ValueError(
            f"{name} has shape {list(rows.shape)}. Pass [rows, hidden] or [experts, rows, hidden], "
            f"with at least one channel and at most {MAX_ROWS} rows."
        )
    return rows


def quantize_fp8(x: Tensor, options: FP8Options | None = None) -> tuple[Tensor, Tensor]:
    """Casts `[..., hidden]` to e4m3. Returns the data, and a scale for each 128 channels."""
    x = _rows("x", x, DTYPES)
    if options is None:
        options = FP8Options()
    elif not isinstance(options, FP8Options):
        raise TypeError(f"options={options!r} is not understood. Pass an FP8Options.")
    form = fp8_format(x.shape[-1], options.scale)
    assert form.scale_dtype is not None
    data = torch.empty(x.shape, dtype=torch.float8_e4m3fn, device=x.device)
    size = *x.shape[:-1], form.scale_width
    scales = empty_scales(size, form.scale_dtype, options.column_major, x.device)
    with on_device(x.device):
        rows = Rows(as_bytes(data), scales)
        kernels_for(x.device).quantize(x, rows, options.scale, Target.of(x.device))
    return data, scales


def dequantize_fp8(data: Tensor, scales: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Multiplies e4m3 `data` by its scales, which may have any form that `FP8Options` offers."""
    data = _rows("data", data, (torch.float8_e4m3fn,))
    scales = checks.tensor("scales", scales, None, (torch.float32, torch.int32), data.device)
    kind: ScaleKind = "ue8m0" if scales.dtype == torch.int32 else "float32"
    size = *data.shape[:-1], fp8_format(data.shape[-1], kind).scale_width
    checks.tensor("scales", scales, size, None, None)
    checks.choice("dtype", dtype, DTYPES)
    out = torch.empty(data.shape, dtype=dtype, device=data.device)
    with on_device(data.device):
        src, span = Rows(as_bytes(data), scales), Span(data.shape[:-1].numel())
        kernels_for(data.device).reduce(src, Rows(out), span, 1, None, None, Target.of(data.device))
    return out
