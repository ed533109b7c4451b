"""The casts of `dispatch` on their own, their inverses, and the tiles of block scales.

Autograd would round the gradient of an e4m3 tensor to e4m3. So quantised tensors have none, and the
inverse passes its gradient straight to the cast's source.
"""

from typing import cast

import torch
from torch import Tensor

from moe_comm.formats import cast_faults
from moe_comm.formats.config import DTYPES, MAX_ROWS
from moe_comm.formats.quant import (
    BLOCKS,
    data_dtype,
    empty_quantized,
    empty_tiles,
    in_blocks,
    per_byte,
    row_format,
)
from moe_comm.formats.rows import Rows, Span, Terms
from moe_comm.fp8_format import Cast, FP8Options, QuantFormat, cast_of
from moe_comm.ops.define import differentiable, is_traced, operator
from moe_comm.runtime.quant_args import checked_format, checked_global_scale, require_nvfp4
from moe_comm.transports.kernels import kernels_for
from moe_comm.utils import checks
from moe_comm.utils.device import DeviceLimits, on_device


def _require_rows(name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    rows = checks.tensor(name, value.detach() if isinstance(value, Tensor) else value, None, dtypes)
    if rows.dim() not in (2, 3) or rows.shape[-1] == 0 or rows.shape[:-1].numel() > MAX_ROWS:
        raise ValueError(
            f"{name} has shape {list(rows.shape)}. Pass [rows, hidden] or [experts, rows, hidden], "
            f"with at least one channel and at most {MAX_ROWS} rows."
        )
    return rows


def _quantize(
    x: Tensor, kind: str, column_major: bool, global_scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    x = _require_rows("x", x, DTYPES)
    if global_scale is not None:
        global_scale = checked_global_scale(global_scale, kind, x.device)
    data, scales = empty_quantized(x.shape, form := cast(Cast, kind), column_major, x.device)
    with on_device(x.device):
        kernels, limits, rows = kernels_for(x.device), DeviceLimits.of(x.device), Rows(data, scales)
        if in_blocks(form):
            status = cast_faults.words(x.device)
            kernels.quantize_blocks(x, rows, form, global_scale, status, limits)
            cast_faults.raise_any()
        else:
            kernels.quantize(x, rows, form, limits)
    return data, scales


def _empty_plain(data: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    return data.new_empty(*data.shape[:-1], data.shape[-1] * per_byte(kind), dtype=dtype)


def _dequantize(
    data: Tensor,
    scales: Tensor,
    source: Tensor | None,
    dtype: torch.dtype,
    kind: str,
    global_scale: Tensor | None,
) -> Tensor:
    """For FP8, the dtype of `scales` tells their kind."""
    data = _require_rows("data", data, (torch.uint8,))
    out, device, blocks = _empty_plain(data, kind, dtype), data.device, kind in BLOCKS
    dtypes = (torch.int32,) if blocks else (torch.float32, torch.int32)
    scales = checks.tensor("scales", scales, None, dtypes, device)
    if not blocks:
        kind = "ue8m0" if scales.dtype == torch.int32 else "float32"
    size = *data.shape[:-1], row_format(out.shape[-1], form := cast(Cast, kind)).scale_width
    rows = Rows(data, checks.tensor("scales", scales, size))
    if source is not None:
        checks.tensor("source", source, out.shape, DTYPES, device)
    if global_scale is not None:
        global_scale = checked_global_scale(global_scale, kind, device)
    with on_device(device):
        kernels, limits = kernels_for(device), DeviceLimits.of(device)
        if in_blocks(form):
            status = cast_faults.words(device)
            kernels.dequantize_blocks(rows, out, form, global_scale, status, limits)
            cast_faults.raise_any()
        else:
            kernels.reduce(rows, Rows(out), Span(data.shape[:-1].numel()), 1, Terms(), limits)
    return out


def tile_into(scales: Tensor, counts: Tensor | None, out: Tensor) -> Tensor:
    """`tile_scales` with no checks, into `empty_tiles(scales)`."""
    with on_device(scales.device):
        limits = DeviceLimits.of(scales.device)
        kernels_for(scales.device).tile_scales(scales, counts, out, limits)
    return out


def _tile_scales(scales: Tensor, counts: Tensor | None) -> Tensor:
    scales = _require_rows("scales", scales, (torch.int32,))
    if counts is not None:
        size = (scales.shape[:-2].numel(),)
        counts = checks.tensor("counts", counts, size, (torch.int32,), scales.device).contiguous()
    return tile_into(scales, counts, empty_tiles(scales))


_tile_scales_op = operator("tile_scales", _tile_scales, lambda scales, _: empty_tiles(scales))
_quantize_op = differentiable(
    "quantize",
    _quantize,
    lambda x, kind, by_column, _: empty_quantized(x.shape, kind, by_column, x.device),
    lambda ctx, _, output: ctx.mark_non_differentiable(*output),
    lambda ctx, *grads: (None,) * 4,
)
_dequantize_op = differentiable(
    "dequantize",
    _dequantize,
    lambda data, _, __, dtype, kind, ___: _empty_plain(data, kind, dtype),
    lambda *_: None,
    lambda ctx, grad: (None, None, grad if ctx.needs_input_grad[2] else None, None, None, None),
    twice=True,
)


def quantize(
    x: Tensor, quant: QuantFormat, *, global_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Casts `[..., hidden]` as `dispatch` does. Returns the data and the scales."""
    kind, traced = cast_of(checked_format(quant)), is_traced(x)
    if global_scale is not None:
        require_nvfp4(kind)
    run = _quantize_op if traced else _quantize
    data, scales = run(x, kind, quant.column_major, global_scale)
    return data.view(data_dtype(kind)), scales


def dequantize(
    data: Tensor,
    scales: Tensor,
    quant: QuantFormat,
    dtype: torch.dtype = torch.bfloat16,
    *,
    global_scale: Tensor | None = None,
    source: Tensor | None = None,
) -> Tensor:
    """The inverse of `quantize`, given the same format and global scale.

    Args:
        source: What `data` was cast from, or a batch's `source`. Its values are not read. It
            receives the result's gradient unchanged.
    """
    kind = cast_of(checked_format(quant))
    if global_scale is not None:
        require_nvfp4(kind)
    run = _dequantize_op if is_traced(source, scales) else _dequantize
    return run(_bytes_of(data, kind, dtype), scales, source, dtype, kind, global_scale)


def tile_scales(scales: Tensor, counts: Tensor | None = None) -> Tensor:
    """Rearranges block scales into the 128 x 4 tiles that cuBLAS and CUTLASS read on Blackwell.

    Args:
        scales: int32 `[rows, words]` or `[experts, rows, words]`, with four scales in a word.
        counts: int32 `[experts]`: the rows in use. Tiles that hold none are not written.

    Returns:
        int32 `[..., ceil(rows / 128), words, 32, 4]`. Row `128 t + 32 q + r` has its word `w` at
        `[t, w, r, q]`, and the rest of a tile is zero.
    """
    return (_tile_scales_op if is_traced(scales) else _tile_scales)(scales, counts)


def _bytes_of(data: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """Checks what an inverse is to read, and the `dtype` that it is to write."""
    # Only the operator may ask for the tensor's memory, which a tracer's tensors do not have.
    if not isinstance(data, Tensor) or data.dtype != data_dtype(kind) or data.requires_grad:
        data = checks.tensor("data", data, None, (data_dtype(kind),))
    checks.choice("dtype", dtype, DTYPES)
    return data.view(torch.uint8)


def quantize_fp8(x: Tensor, options: FP8Options | None = None) -> tuple[Tensor, Tensor]:
    """Casts `[..., hidden]` to e4m3. Returns the data, and a scale for each 128 channels."""
    if options is None:
        options = FP8Options()
    elif not isinstance(options, FP8Options):
        raise TypeError(f"options={options!r} is not understood. Pass an FP8Options.")
    return quantize(x, options)


def dequantize_fp8(
    data: Tensor,
    scales: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    *,
    source: Tensor | None = None,
) -> Tensor:
    """`dequantize` for FP8, whose scales may have any form that `FP8Options` offers."""
    run = _dequantize_op if is_traced(source, scales) else _dequantize
    return run(_bytes_of(data, "float32", dtype), scales, source, dtype, "float32", None)
