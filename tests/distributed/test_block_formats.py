"""Dispatch with a cast to MXFP8 or NVFP4."""

import pickle
from dataclasses import asdict, replace

import pytest
import torch
from support.harness import LAYOUTS, dispatcher, marked, oracle_for
from support.oracle import Case, assert_same, bits

from moe_comm import FP8Options, QuantFormat, dequantize, quantize, quantize_fp8, tile_scales

CASE = Case((6, 20, 3), hidden=2880)
MXFP8, NVFP4 = QuantFormat("mxfp8"), QuantFormat("nvfp4")


def casts(device):
    scale = torch.tensor([0.0, 311.7], device=device)[1]
    return (MXFP8, None), (NVFP4, scale), (replace(NVFP4, column_major=True), None)


def check_cast(oracle, batch, layout, align, quant, scale):
    """`test_block_kernels` compares the cast on the CPU with torchao's."""
    parts = quantize(oracle.x.cpu(), quant, global_scale=None if scale is None else scale.cpu())
    for got, expected in zip((batch.tokens, batch.scales), parts, strict=True):
        oracle.check_rows(got, expected.to(got.device), layout, align)
    assert (batch.scales.stride(-2) == 1) == quant.column_major


@torch.no_grad()
def cast_on_the_way(backend, case):
    with dispatcher(backend, case) as ep:
        oracle, fits = oracle_for(ep, case), max(case.tokens) <= case.max_tokens
        for quant, scale in casts(ep.device):
            for layout in LAYOUTS[: 2 + fits]:
                align, options = 8 if layout == "expert" else 1, {"quant": quant}
                options["global_scale"] = scale
                batch = ep.dispatch(*oracle.inputs(), layout=layout, align=align, **options)
                oracle.check_summary(batch, layout, align)
                again = ep.dispatch_send(oracle.inputs()[0], plan=batch.plan, **options).wait()
                for result in batch, again:
                    check_cast(oracle, result, layout, align, quant, scale)
                y = oracle.experts(batch, layout, align)
                oracle.check_sum(ep.combine(y, batch.plan), layout)


@pytest.mark.parametrize("case", [CASE, Case((70, 0, 3), hidden=602)], ids=["2880", "rounds"])
def test_dispatch_casts(case, backend, on_ranks):
    on_ranks(3, cast_on_the_way, backend, case)


@torch.no_grad()
def decode(backend):
    with dispatcher(backend, CASE, zero_copy_rows=200) as ep:
        oracle = oracle_for(ep, CASE)
        for value in 1.0, 300.0:  # The second call reuses the first one's checks and launches.
            scale = torch.tensor(value, device=ep.device)
            options = {"layout": "batched", "quant": NVFP4, "global_scale": scale}
            assert ep._engine.fuses(ep._dispatch_args(*oracle.inputs(), **options))
            batch = ep.dispatch(*oracle.inputs(), **options)
            check_cast(oracle, batch, "batched", 1, NVFP4, scale)
        for quant, scale in casts(ep.device):
            batch = ep.dispatch(
                *oracle.inputs(), layout="rank", zero_copy=True, quant=quant, global_scale=scale
            )
            used = (batch.topk_idx >= 0).any(1)
            parts = quantize(oracle.x, quant, global_scale=scale)
            for got, expected in zip((batch.tokens, batch.scales), parts, strict=True):
                oracle.check_rows(bits(got)[used], bits(expected), "rank")
            ep.combine(ep.combine_buffer(batch.plan).zero_(), batch.plan, zero_copy=True)


@pytest.mark.parametrize("backend", marked("model", "model-3x1", "nvshmem", "worst-3x1"))
def test_the_decode_kernels_cast(backend, on_ranks):
    on_ranks(3, decode, backend)


def gradients(backend, compiled, placed):
    case = replace(CASE, hidden=96, routing="distinct")
    with dispatcher(backend, case, placement=range(16) if placed else None) as ep:
        oracle = oracle_for(ep, case)
        for quant, scale in casts(ep.device)[:2]:

            def layer(x, ids, weights, quant=quant, scale=scale):
                options = {"quant": quant, "global_scale": scale}
                batch = ep.dispatch(x, ids, weights, capacity=128, align=4, **options)
                y = dequantize(batch.tokens, batch.scales, source=batch.source, **options)
                return ep.combine(y, batch.plan), tile_scales(batch.scales), batch.scales

            x, ids, weights = oracle.inputs()
            run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
            out, tiles, scales = run(x.requires_grad_(), ids, weights)
            rounded = quantize(x.detach(), quant, global_scale=scale)
            rounded = dequantize(*rounded, quant, global_scale=scale).float()
            total = weights.sum(1, keepdim=True)
            torch.testing.assert_close(out.float(), rounded * total, rtol=0.02, atol=0)
            assert (rounded - x).norm() < (0.12 if quant is NVFP4 else 0.035) * x.float().norm()
            out.backward(torch.ones_like(out))
            torch.testing.assert_close(x.grad.float(), total.expand_as(x), rtol=0.02, atol=0)
            assert_same(tiles[0].permute(2, 1, 0).flatten(0, 1), scales)


@pytest.mark.parametrize(("compiled", "placed"), [(False, True), (True, False)])
def test_gradients_pass_straight_through(compiled, placed, one_node_backend, on_ranks):
    on_ranks(3, gradients, one_node_backend, compiled, placed)


def bad_arguments(backend):
    with dispatcher(backend, CASE) as ep, torch.no_grad():
        (x, ids, _), one = oracle_for(ep, CASE).inputs(), torch.ones(1, device=ep.device)
        ep.dispatch(x, ids, layout="batched", quant=NVFP4, global_scale=one)
        for options, kind, text in [
            ({"quant": "nvfp4"}, TypeError, "quant='nvfp4' is not understood"),
            ({"quant": MXFP8, "fp8": True}, ValueError, "fp8=True was passed with quant="),
            ({"quant": MXFP8, "global_scale": one}, ValueError, "belongs to a cast to nvfp4"),
            ({"quant": NVFP4, "global_scale": 2.0}, TypeError, "global_scale is a float"),
            ({"quant": NVFP4, "global_scale": one.half()}, TypeError, "global_scale has dtype"),
            ({"quant": NVFP4, "global_scale": one.repeat(2)}, ValueError, "Pass one element"),
        ]:
            for call in ep.dispatch, ep.dispatch_send:
                with pytest.raises(kind, match=text):
                    call(x, ids, layout="batched", **options)
        with pytest.raises(ValueError, match=r"quant asks for a cast .*nvfp4.* quantised already"):
            ep.dispatch(quantize(x, NVFP4), ids, quant=NVFP4)
        ep.dispatch(quantize(x, NVFP4), ids)


def test_bad_arguments_are_refused_before_anything_is_sent(one_node_backend, on_ranks):
    on_ranks(3, bad_arguments, one_node_backend)


def test_formats(device):
    x, options = torch.randn(3, 256, device=device), FP8Options(scale="pow2")
    general = QuantFormat(scale="pow2")
    for parts in zip(quantize(x, general), quantize_fp8(x, options), strict=True):
        assert_same(*parts)
    assert asdict(options) == {"scale": "pow2", "column_major": False} and options.kind == "fp8"
    assert pickle.loads(pickle.dumps(NVFP4)) == NVFP4
    assert dequantize(*quantize(x[:0], NVFP4), NVFP4).shape == (0, 256)
    with pytest.raises(ValueError, match="kind='fp4' is unknown"):
        QuantFormat("fp4")
    with pytest.raises(ValueError, match="scales of its own"):
        QuantFormat("mxfp8", scale="pow2")
    with pytest.raises(ValueError, match="255 channels cannot be cast to nvfp4"):
        quantize(x[:, 1:], NVFP4)
    with pytest.raises(ValueError, match=r"scales has shape \[3, 4\]"):
        dequantize(quantize(x, MXFP8)[0], quantize(x, NVFP4)[1], MXFP8)
