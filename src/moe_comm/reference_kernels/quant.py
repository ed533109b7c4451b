import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from moe_comm.formats.quant import E4M3_MAX, GROUP, SMALLEST_AMAX
from moe_comm.formats.rows import Rows
from moe_comm.fp8_format import ScaleKind
from moe_comm.reference_kernels.addressing import write
from moe_comm.utils.device import DeviceLimits


def to_e4m3(values: Tensor) -> Tensor:
    code = values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    return code.masked_fill(values.isnan(), 0x7F)


def encode(x: Tensor, kind: ScaleKind) -> tuple[Tensor, Tensor]:
    """`[rows, H]` to e4m3 bytes and scales."""
    width = x.shape[1]
    padded = F.pad(x.float(), (0, -width % GROUP))
    groups = rearrange(padded, "row (group channel) -> row group channel", channel=GROUP)
    amax = torch.where(groups.isnan(), 0.0, groups.abs()).amax(2).clamp(min=SMALLEST_AMAX)
    scales = amax * (1 / E4M3_MAX)
    if kind == "float32":
        factor = torch.full_like(amax, E4M3_MAX) / amax
    else:
        exponent = (scales.view(torch.int32) + 0x7FFFFF) >> 23
        scales = (exponent << 23).view(torch.float32)
        factor = 1 / scales
        if kind == "ue8m0":
            packed = F.pad(exponent.to(torch.uint8), (0, -exponent.shape[1] % 4))
            scales = packed.view(torch.int32)
    values = (groups * factor[:, :, None]).flatten(1)[:, :width]
    return to_e4m3(values), scales


def decode(code: Tensor, scales: Tensor) -> Tensor:
    if scales.dtype == torch.int32:
        scales = (scales.view(torch.uint8).int() << 23).view(torch.float32)
    per_channel = scales.repeat_interleave(GROUP, dim=1)[:, : code.shape[1]]
    return code.view(torch.float8_e4m3fn).float() * per_channel


def write_encoded(x: Tensor, dst: Rows, positions: Tensor, kind: ScaleKind) -> None:
    assert dst.scales is not None
    if len(positions):
        code, scales = encode(x, kind)
        write(dst.data, dst, positions, code)
        write(dst.scales, dst, positions, scales)


def quantize(
    x: Tensor, dst: Rows, kind: ScaleKind, limits: DeviceLimits, skip_wait: bool = False
) -> None:
    rows = x.flatten(0, -2)
    write_encoded(rows, dst, torch.arange(len(rows), device=x.device), kind)
