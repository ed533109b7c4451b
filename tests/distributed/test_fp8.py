"""The FP8 cast, quantised payloads, and FP8 in combine."""

import pytest
import torch
import torch.distributed as dist
from support.harness import DATA, LAYOUTS, dispatcher, marked, oracle_for
from support.oracle import Case, assert_same, bits, spread

from moe_comm import FP8Options, dequantize_fp8, quantize_fp8

FORMATS = {"ll_fp8": "float32", "ll_fp8_pow2": "pow2", "ll_fp8_ue8m0": "ue8m0"}
CASE = Case((6, 20, 3), hidden=2880)


def replay_recording(backend):
    path = DATA / "deepep-ranks4.pt"
    inputs, recorded = (torch.load(path)[dist.get_rank()][key] for key in ("inputs", "outputs"))
    with dispatcher(backend, Case((), hidden=2048, max_tokens=8)) as ep:
        x, ids = inputs["ll_x"].to(ep.device), inputs["topk_idx"].to(ep.device)
        for name, scale in FORMATS.items():
            options = FP8Options(scale=scale, column_major=True)
            batch = ep.dispatch(x, ids, layout="batched", fp8=options)
            valid = torch.arange(32, device=ep.device) < batch.counts[:, None]
            assert batch.tokens.dtype == torch.float8_e4m3fn
            assert_same(batch.counts, recorded["ll_recv_count"])
            assert_same(bits(batch.tokens)[valid], recorded[f"{name}_x"])
            assert_same(batch.scales[valid], recorded[f"{name}_scales"])
            assert list(batch.scales.stride()) == recorded[f"{name}_scale_strides"].tolist()


@pytest.mark.parametrize("backend", marked("gloo", "model", "model-2x2", "nvshmem", "worst-2x2"))
def test_bits_equal_deepeps(backend, on_ranks):
    on_ranks(4, replay_recording, backend)


@pytest.mark.parametrize("scale", FORMATS.values())
def test_cast_against_its_definition(scale, device):
    torch.manual_seed(0)
    x = (torch.randn(2, 5, 2880) * torch.logspace(-3, 3, 5)[:, None]).to(device, torch.bfloat16)
    data, scales = quantize_fp8(x, FP8Options(scale=scale, column_major=True))
    width = 6 if scale == "ue8m0" else 23
    assert scales.shape == (2, 5, width) and scales.stride() == (8 * width, 1, 8)
    restored = dequantize_fp8(data, scales, torch.float32)
    if scale == "ue8m0":
        exponents = scales.contiguous().view(torch.uint8)
        assert not exponents[..., 23].any()
        scales = 2.0 ** (exponents.float() - 127)
    for group, columns in enumerate(torch.arange(2880).split(128)):
        step = x[..., columns].double().abs().amax(-1) / 448
        step = step if scale == "float32" else 2 ** step.log2().ceil()
        torch.testing.assert_close(scales[..., group].double(), step, rtol=1e-6, atol=0)
        error = (restored[..., columns] - x[..., columns]).abs()
        assert (error <= x[..., columns].abs().float() / 15.9 + step[..., None] / 1000).all()


@pytest.mark.parametrize("scale", FORMATS.values())
def test_nan_and_inf_stay_in_their_group(scale, device):
    x, options = torch.randn(4, 300, dtype=torch.bfloat16, device=device), FP8Options(scale=scale)
    clean = dequantize_fp8(*quantize_fp8(x, options))
    x[1, 299], x[2, 0] = torch.nan, torch.inf
    restored = dequantize_fp8(*quantize_fp8(x, options))
    assert restored[1, 299].isnan() and not restored[2, 0].isfinite()
    restored[1, 256:], restored[2, :128] = clean[1, 256:], clean[2, :128]
    assert_same(restored, clean)


def test_cast_of_no_rows(device):
    data, scales = quantize_fp8(torch.empty(0, 200, device=device))
    assert scales.shape == (0, 2) and dequantize_fp8(data, scales).shape == (0, 200)


def each_form(case):
    layouts = LAYOUTS[: 2 if max(case.tokens) > case.max_tokens else 3]
    return [(layout, 8 if layout == "expert" else 1) for layout in layouts]


def cast_on_the_way(backend, case):
    with dispatcher(backend, case) as ep:
        oracle = oracle_for(ep, case)
        for options in FP8Options(), FP8Options(scale="ue8m0", column_major=True):
            data, scales = quantize_fp8(oracle.x.cpu(), options)
            for layout, align in each_form(case):
                batch = ep.dispatch(*oracle.inputs(), layout=layout, align=align, fp8=options)
                oracle.check_summary(batch, layout, align)
                oracle.check_rows(batch.tokens, data.to(ep.device), layout, align)
                oracle.check_rows(batch.scales, scales.to(ep.device), layout, align)
                assert (batch.scales.stride(-2) == 1) == options.column_major
                oracle.check_sum(
                    ep.combine(oracle.experts(batch, layout, align), batch.plan), layout
                )


@pytest.mark.parametrize("case", [CASE, Case((70, 0, 3), hidden=601)], ids=["2880", "rounds"])
def test_dispatch_casts(case, backend, on_ranks):
    on_ranks(3, cast_on_the_way, backend, case)


PAYLOADS = {
    "fp8": (torch.float8_e4m3fn, 2880, torch.float32, 23),
    "mxfp8": (torch.float8_e5m2, 2880, torch.float8_e8m0fnu, 90),
    "fp4": (torch.float4_e2m1fn_x2, 1440, torch.float8_e4m3fn, 180),
    "int8-per-token": (torch.int8, 2879, torch.bfloat16, 1),
}


def quantised(backend, name):
    with dispatcher(backend, CASE) as ep:
        oracle, (dtype, width, scale_dtype, scale_width) = oracle_for(ep, CASE), PAYLOADS[name]
        generator, total = torch.Generator().manual_seed(0), len(oracle.x)
        data, scales = (
            torch.randint(256, (total, n * kind.itemsize), generator=generator)
            .byte()
            .to(ep.device)
            .view(kind)
            for kind, n in ((dtype, width), (scale_dtype, scale_width))
        )
        pair = data[oracle.mine], spread(bits(scales)[oracle.mine]).view(scale_dtype)
        for layout, align in each_form(CASE):
            order = FP8Options(column_major=True) if layout != "rank" else False
            batch = ep.dispatch(pair, *oracle.inputs()[1:], layout=layout, align=align, fp8=order)
            out = tuple(torch.empty_like(part) for part in (batch.tokens, batch.scales))
            again = ep.dispatch(pair, plan=batch.plan, out=out)
            assert again.tokens is out[0] and again.scales is out[1]
            for result in batch, again:
                oracle.check_rows(result.tokens, data, layout, align)
                oracle.check_rows(result.scales, scales, layout, align)


@pytest.mark.parametrize("name", PAYLOADS)
def test_quantised_payloads_travel_as_bytes(name, backend, on_ranks):
    on_ranks(3, quantised, backend, name)


def fp8_combine(backend):
    with dispatcher(backend, CASE) as ep:
        oracle = oracle_for(ep, CASE)
        for layout in LAYOUTS:
            batch = ep.dispatch(*oracle.inputs(), layout=layout)
            out = ep.combine(oracle.experts(batch, layout), batch.plan, fp8=True)
            terms = oracle.terms(layout)
            error, size = out - terms.sum(1), terms.abs().sum(1)
            # e4m3 has three bits of mantissa: at worst 1/16, and about 2.6% in the mean square.
            assert (error.abs() <= size * 0.07 + size.amax(1, keepdim=True) * 1e-5).all()
            assert 0.005 < error.norm() / terms.sum(1).norm() < 0.03


def test_combine_in_fp8(backend, on_ranks):
    on_ranks(3, fp8_combine, backend)


def test_the_cast_and_its_inverse_can_be_exported():
    class RoundTrip(torch.nn.Module):
        def forward(self, x):
            return dequantize_fp8(*quantize_fp8(x))

    x = torch.randn(5, 256, dtype=torch.bfloat16)
    assert_same(torch.export.export(RoundTrip(), (x,), strict=False).module()(x), RoundTrip()(x))
