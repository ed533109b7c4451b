import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from moe_comm.formats.quant import BLOCKS, E2M1_MAX, E4M3_MAX, E4M3_TINY, GLOBAL_SCALES, TILE_ROWS
from moe_comm.formats.rows import Rows
from moe_comm.formats.status import BAD_SCALE
from moe_comm.fp8_format import BlockKind
from moe_comm.reference_kernels.addressing import write
from moe_comm.reference_kernels.quant import to_e4m3
from moe_comm.utils.device import DeviceLimits

E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


def _tensor_scale(global_scale: Tensor | None, status: Tensor, like: Tensor) -> Tensor:
    if global_scale is None:
        return like.new_ones(1, dtype=torch.float32)
    if GLOBAL_SCALES[0] <= float(global_scale) <= GLOBAL_SCALES[1]:
        return 1 / global_scale
    status[BAD_SCALE] = 2**32 + int(global_scale.view(torch.int32)) % 2**32
    return global_scale * torch.nan


def to_e2m1(values: Tensor) -> Tensor:
    grid = values.new_tensor(E2M1)
    halfway = (grid[1:] + grid[:-1]) / 2
    down, up = (torch.bucketize(values.abs(), halfway, right=tie) for tie in (False, True))
    return down.where(down % 2 == 0, up) | values.signbit() * 8


def encode_blocks(
    x: Tensor, kind: str, global_scale: Tensor | None, status: Tensor
) -> tuple[Tensor, Tensor]:
    """`[rows, H]` to bytes, and int32 scales."""
    width, size = x.shape[1], BLOCKS[kind]
    blocks = F.pad(x.float(), (0, -width % size)).contiguous().unflatten(1, (-1, size))
    amax = blocks.abs().amax(2)
    if kind == "nvfp4":
        per_tensor = _tensor_scale(global_scale, status, x)
        scales = to_e4m3((amax / amax.new_tensor(E2M1_MAX) / per_tensor).clamp(min=E4M3_TINY))
        factor = (1 / per_tensor) / scales.view(torch.float8_e4m3fn).float()
        codes = to_e2m1(blocks * factor[:, :, None]).masked_fill(amax.isnan()[:, :, None], 0)
        codes = codes.flatten(1)[:, :width]
        data = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
    else:
        power = (amax.double() / E4M3_MAX).log2().ceil().clamp(-127, 127)
        scales = (power + 127).nan_to_num(255).to(torch.uint8)
        factor = (-power).exp2().where(scales > 0, 1).float()
        data = to_e4m3(blocks * factor[:, :, None]).flatten(1)[:, :width]
    return data, F.pad(scales, (0, -scales.shape[1] % 4)).view(torch.int32)


def quantize_blocks(
    x: Tensor,
    dst: Rows,
    kind: BlockKind,
    global_scale: Tensor | None,
    status: Tensor,
    limits: DeviceLimits,
    skip_wait: bool = False,
) -> None:
    assert dst.scales is not None
    if len(rows := x.flatten(0, -2)):
        positions = torch.arange(len(rows), device=x.device)
        data, scales = encode_blocks(rows, kind, global_scale, status)
        write(dst.data, dst, positions, data)
        write(dst.scales, dst, positions, scales)


def dequantize_blocks(
    src: Rows,
    out: Tensor,
    kind: BlockKind,
    global_scale: Tensor | None,
    status: Tensor,
    limits: DeviceLimits,
) -> None:
    assert src.scales is not None
    scales = src.scales.unsqueeze(-1).clone(memory_format=torch.contiguous_format)
    scales = scales.view(torch.uint8).flatten(-2)
    if kind == "nvfp4":
        grid = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.float32)
        codes = torch.stack([src.data & 15, src.data >> 4], dim=-1).flatten(-2)
        values = grid.to(out.device)[codes.long()]
        factors = scales.view(torch.float8_e4m3fn).float() * _tensor_scale(
            global_scale, status, out
        )
    else:
        values = src.data.view(torch.float8_e4m3fn).float()
        factors = scales.view(torch.float8_e8m0fnu).float()
    out.copy_(values * factors.repeat_interleave(BLOCKS[kind], dim=-1)[..., : out.shape[-1]])


def tile_scales(scales: Tensor, counts: Tensor | None, out: Tensor, limits: DeviceLimits) -> None:
    groups, tiles = (scales, out) if scales.dim() == 3 else (scales[None], out[None])
    for at, rows in enumerate(groups):
        rows = rows if counts is None else rows[: max(int(counts[at]), 0)]
        rows = F.pad(rows, (0, 0, 0, -len(rows) % TILE_ROWS))
        form = "(tile quarter row) word -> tile word row quarter"
        tiles[at, : len(rows) // TILE_ROWS] = rearrange(rows, form, quarter=4, row=32)
