"""The MXFP8 and NVFP4 kernels against their references, and those against torchao."""

import pytest
import torch
from support.kernels import compare, require_speed, unwritten
from support.oracle import assert_same, bits, spread

from moe_comm.formats.quant import empty_quantized, empty_tiles
from moe_comm.formats.rows import Rows
from moe_comm.formats.status import SILENT

CASTS = [("mxfp8", None), ("nvfp4", None), ("nvfp4", 3.0), ("nvfp4", 2688 / 17.375)]


def torchao(module):
    return pytest.importorskip(f"torchao.prototype.mx_formats.{module}")


def status():
    return torch.zeros(SILENT, dtype=torch.int64)


def cast(x, kind, global_scale, device, limits, column_major=False):
    rows = unwritten(Rows(*empty_quantized(x.shape, kind, column_major, "cpu")))
    compare(device, "quantize_blocks", x, rows, kind, global_scale, status(), limits)
    return rows


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def hard_blocks(size):
    """Every bfloat16 as a block's largest, ties for each rounding, and the ends of float32."""
    generator = torch.Generator().manual_seed(0)
    every = torch.arange(2**15).to(torch.int16).view(torch.bfloat16).float()
    every = every[every.isfinite() & (every.log2().abs() < 20)]
    ends = [0, 1e-44, 1e-39, 448 * 2.0**-127, 449 * 2.0**-127, 448.00003, 3e38, torch.inf]
    largest = torch.cat([every, torch.tensor(ends)])[:, None]
    fractions = torch.rand(len(largest), size - 1, generator=generator) * 2 - 1
    blocks = torch.cat([largest, (largest.clamp(max=3e38) * fractions).bfloat16()], dim=1)
    # Beside these largest values a scale is 1, so the others are rounded as they are.
    top = 6 if size == 16 else 448
    below = every[every <= top]
    below = torch.cat([below, -below, below.nextafter(below * 2), below.nextafter(below / 2)])
    below = below.clamp(max=top)[: len(below) // (size - 1) * (size - 1)].view(-1, size - 1)
    blocks = torch.cat([blocks, torch.nn.functional.pad(below, (1, 0), value=top)])
    return torch.cat([blocks, blocks[: -len(blocks) % 32]]).view(-1, 32 * size)


@pytest.mark.parametrize(("kind", "scale"), CASTS)
def test_bits_equal_torchaos(kind, scale, device, fp8_limits):
    require_speed(fp8_limits._replace(arch=90 * (device.type == "cuda")), True)
    x, global_scale = hard_blocks(16 if kind == "nvfp4" else 32), scale and torch.tensor([scale])
    rows, out = cast(x, kind, global_scale, device, fp8_limits), torch.empty_like(x)
    back = rows, out, kind, global_scale, status(), fp8_limits
    compare(device, "dequantize_blocks", *back, same=same)
    if kind == "mxfp8":
        mx, mode = torchao("mx_tensor"), torchao("config").ScaleCalculationMode.RCEIL
        scales, data = mx.to_mx(x, torch.float8_e4m3fn, 32, mode)
        theirs = mx.MXTensor.to_mx(x, torch.float8_e4m3fn, 32, mode)
    else:
        nv, per_tensor = torchao("nvfp4_tensor"), 1 / torch.tensor(scale or 1.0)
        scales, data = nv.nvfp4_quantize(x, 16, per_tensor)
        theirs = nv.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor)
    assert_same(rows.data, bits(data))
    assert_same(rows.scales.view(torch.uint8), bits(scales).view(len(x), -1))
    same(out, theirs.dequantize(torch.float32))


@pytest.mark.parametrize(("kind", "scale"), CASTS[::2])
@pytest.mark.parametrize(
    ("size", "dtype"),
    [((9, 2880), torch.bfloat16), ((2, 5, 130), torch.float16), ((9, 2), torch.float32)],
)
def test_any_shape_and_strides(size, dtype, kind, scale, device, fp8_limits):
    torch.manual_seed(0)
    x = (torch.randn(size) * torch.logspace(-7, 3, size[-2])[:, None]).to(dtype)
    x[..., 1, :], x[..., 2, 0], x[..., 3, -1] = 0, torch.nan, -torch.inf
    x, global_scale = spread(x) if dtype == torch.float16 else x, scale and torch.tensor([scale])
    rows = cast(x, kind, global_scale, device, fp8_limits, column_major=size[-1] > 100)
    out = torch.zeros(size)
    back = rows, out, kind, global_scale, status(), fp8_limits
    compare(device, "dequantize_blocks", *back, same=same)
    block = 16 if kind == "nvfp4" else 32
    spoilt = torch.zeros(size, dtype=torch.bool)
    spoilt[..., 2, :block] = True
    assert torch.equal(out.isnan(), spoilt)


@pytest.mark.parametrize(("rows", "words"), [(128, 8), (300, 23), (1, 1)])
def test_tiles_equal_torchaos(rows, words, device, limits):
    to_blocked = torchao("utils").to_blocked
    scales = torch.randint(
        2**31, (3, rows, words), generator=torch.Generator().manual_seed(0)
    ).int()
    for given, counts in (scales[0], None), (spread(scales), torch.tensor([rows, 0, 129]).int()):
        tiles = unwritten(empty_tiles(given))
        compare(device, "tile_scales", given, counts, tiles, limits)
        groups = [(tiles, rows)] if counts is None else zip(tiles, counts, strict=True)
        for source, (group, count) in zip(scales, groups, strict=False):
            expected = to_blocked(source[:count].view(torch.uint8)) if count else bits(source[:0])
            used = group.view(torch.uint8).flatten()[: expected.numel()]
            assert used.tolist() == expected.flatten().tolist()
            assert (group.flatten()[expected.numel() // 4 :] == 77).all()
