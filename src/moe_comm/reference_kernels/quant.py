import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from moe_comm.formats.quant import E4M3_MAX, GROUP, SMALLEST_AMAX, SMALLEST_GRADIENT
from moe_comm.formats.rows import Rows
from moe_comm.fp8_format import Fp8Cast
from moe_comm.reference_kernels.addressing import write
from moe_comm.utils.device import DeviceLimits


def to_e4m3(values: Tensor) -> Tensor:
    code = values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    return code.masked_fill(values.isnan(), 0x7F)


def scaling(groups: Tensor, dims: int | tuple[int, ...], kind: Fp8Cast) -> tuple[Tensor, Tensor]:
    """The scales of values that share one along `dims`, and the factors that cast them."""
    least = SMALLEST_GRADIENT if kind == "gradient" else SMALLEST_AMAX
    amax = torch.where(groups.isnan(), 0.0, groups.abs()).amax(dims).clamp(min=least)
    scales = amax * (1 / E4M3_MAX)
    if kind == "float32":
        return scales, torch.full_like(amax, E4M3_MAX) / amax
    scales = ((scales.view(torch.int32) + 0x7FFFFF) >> 23 << 23).view(torch.float32)
    return scales, 1 / scales


def encode(x: Tensor, kind: Fp8Cast) -> tuple[Tensor, Tensor]:
    """`[rows, H]` to e4m3 bytes and scales."""
    width = x.shape[1]
    padded = F.pad(x.float(), (0, -width % GROUP))
    groups = rearrange(padded, "row (group channel) -> row group channel", channel=GROUP)
    scales, factor = scaling(groups, 2, kind)
    if kind == "ue8m0":
        exponent = (scales.view(torch.int32) >> 23).to(torch.uint8)
        scales = F.pad(exponent, (0, -exponent.shape[1] % 4)).view(torch.int32)
    values = (groups * factor[:, :, None]).flatten(1)[:, :width]
    return to_e4m3(values), scales


def decode(code: Tensor, scales: Tensor) -> Tensor:
    if scales.dtype == torch.int32:
        scales = (scales.view(torch.uint8).int() << 23).view(torch.float32)
    per_channel = scales.repeat_interleave(GROUP, dim=1)[:, : code.shape[1]]
    return code.view(torch.float8_e4m3fn).float() * per_channel


def write_encoded(x: Tensor, dst: Rows, positions: Tensor, kind: Fp8Cast) -> None:
    assert dst.scales is not None
    if len(positions):
        code, scales = encode(x, kind)
        write(dst.data, dst, positions, code)
        write(dst.scales, dst, positions, scales)


def quantize(
    x: Tensor,
    dst: Rows,
    kind: Fp8Cast,
    limits: DeviceLimits,
    skip_wait: bool = False,
    window: Tensor | None = None,
) -> None:
    rows = x.flatten(0, -2)
    first, end = (0, len(rows)) if window is None else window.tolist()
    write_encoded(rows[first:end], dst, torch.arange(first, end, device=x.device), kind)
