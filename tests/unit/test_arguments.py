"""Bad input gets an error that names it, and the dispatcher carries on."""

from contextlib import suppress

import pytest
import torch
from support.harness import round_trip
from support.oracle import Case

from moe_comm import Dispatcher, FP8Options, MoECommError, dequantize_fp8, quantize_fp8

SIZES = {"num_experts": 16, "hidden": 64, "top_k": 4, "max_tokens": 32, "device": "cpu"}
X, IDS = torch.ones(5, 64, dtype=torch.bfloat16), torch.zeros(5, 4, dtype=torch.int64)
DATA, SCALES = quantize_fp8(X)


@pytest.fixture
def ep():
    with Dispatcher(**SIZES, zero_copy_rows=25) as ep:
        yield ep
        round_trip(ep, Case((9,)), "expert")


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"num_experts": 4097}, ValueError, "num_experts=4097 .* 1 to 4096"),
        ({"top_k": 65}, ValueError, "top_k=65 .* 1 to 64"),
        ({"hidden": 0}, ValueError, "hidden=0"),
        ({"hidden": 64.0}, TypeError, "hidden=64.0 is a float"),
        ({"max_tokens": 2**29}, ValueError, "max_tokens=536870912 .* 268435456"),
        ({"max_tokens": True}, TypeError, "max_tokens=True"),
        ({"dtype": torch.float64}, ValueError, "dtype=torch.float64 .*bfloat16"),
        ({"device": "tpu"}, ValueError, "device='tpu'"),
        ({"device": "cuda:99"}, ValueError, "device='cuda:99' is absent"),
        ({"timeout": float("inf")}, ValueError, "timeout=inf"),
        ({"timeout": float("nan")}, ValueError, "timeout=nan"),
        ({"timeout": None}, TypeError, "timeout=None"),
        ({"num_sms": 0}, ValueError, "num_sms=0"),
        ({"ranks_per_node": 0}, ValueError, "ranks_per_node=0"),
        ({"zero_copy_rows": -1}, ValueError, "zero_copy_rows=-1"),
        ({"transport": "nccl"}, ValueError, "transport='nccl' .*collective"),
        ({"transport": "nvshmem"}, MoECommError, "the device is a CPU"),
        ({"group": -100}, TypeError, "group=-100"),
    ],
)
def test_constructor(options, error, text):
    with pytest.raises(error, match=text):
        Dispatcher(**SIZES | options)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"x": X.float()}, TypeError, "x has dtype torch.float32. Convert it to torch.bfloat16"),
        ({"x": X[None]}, ValueError, r"x has shape \[1, 5, 64\].*\[any, 64\]"),
        ({"x": X.to("meta")}, ValueError, "x is on meta. Move it to cpu"),
        ({"x": X.to_sparse()}, TypeError, "x has layout torch.sparse_coo"),
        ({"capacity": torch.tensor(2.5)}, TypeError, r"capacity=tensor\(2.5"),
        ({"x": 3}, TypeError, "x is a int"),
        ({"x": (DATA,)}, ValueError, "x has 1 parts"),
        ({"x": (DATA, SCALES[:2])}, ValueError, r"x\[1\] has shape \[2, 1\]"),
        ({"x": (DATA, torch.ones(5, 0))}, ValueError, "at least one column"),
        ({"x": (DATA, torch.ones(5, 64))}, ValueError, "takes 384 bytes .* room for 128"),
        ({"x": (DATA, SCALES), "fp8": True}, ValueError, "quantised already"),
        ({"fp8": "e4m3"}, TypeError, "fp8='e4m3'"),
        ({"topk_idx": None}, TypeError, "topk_idx is missing"),
        ({"topk_idx": IDS[:, :3]}, ValueError, r"topk_idx has shape \[5, 3\].*\[5, 4\]"),
        ({"topk_idx": IDS.float()}, TypeError, "topk_idx has dtype"),
        ({"topk_weights": IDS}, TypeError, "topk_weights has dtype"),
        ({"layout": "dense"}, ValueError, "layout='dense' .*batched"),
        ({"align": 0}, ValueError, "align=0"),
        ({"align": 4, "layout": "rank"}, ValueError, "align=4 has no meaning"),
        ({"capacity": -1}, ValueError, "capacity=-1"),
        (
            {"x": X.repeat(7, 1), "topk_idx": IDS.repeat(7, 1), "capacity": 999},
            ValueError,
            "35 tokens, above max_tokens=32",
        ),
        ({"out": X}, ValueError, "Pass capacity"),
        ({"out": X, "capacity": 20}, ValueError, r"out has shape \[5, 64\].*\[20, 64\]"),
        ({"out": X[:1].expand(20, 64), "capacity": 20}, ValueError, r"out has strides \[0, 1\]"),
        ({"out": X, "capacity": 5, "fp8": True}, TypeError, r"\(tokens, scales\) pair"),
        ({"plan": ()}, TypeError, "plan is a tuple"),
    ],
)
def test_dispatch(options, error, text, ep):
    for call in ep.dispatch, ep.dispatch_send, ep.dispatch_async:
        with pytest.raises(error, match=text):
            call(**{"x": X, "topk_idx": IDS} | options)


@torch.no_grad()
def test_options_are_remembered_by_value_and_type(ep):
    align = torch.tensor(8)
    assert ep.dispatch(X, IDS, align=align).offsets[0] == 24
    assert ep.dispatch(X, IDS, align=align.fill_(16)).offsets[0] == 32
    assert ep.dispatch(X, IDS, align=1).offsets[0] == 20
    for wrong in True, 1.0, [1]:
        with pytest.raises(TypeError, match=r"align=.* Pass an integer"):
            ep.dispatch(X, IDS, align=wrong)


def test_a_compiled_call_names_a_bad_option(ep):
    torch.compiler.reset()
    with pytest.raises(ValueError, match="layout='token' is not supported"):
        torch.compile(lambda x: ep.dispatch(x, IDS, layout="token").tokens, backend="eager")(X)


def test_plans_and_combine(ep):
    batch = ep.dispatch(X, IDS)
    y, plan = batch.tokens, batch.plan
    foreign = Dispatcher(**SIZES).dispatch(X, IDS).plan
    for attempt, error, text in [
        (lambda: ep.dispatch(X, IDS, plan=plan), ValueError, "topk_idx was passed with a plan"),
        (lambda: ep.dispatch(X, plan=plan, layout="rank"), ValueError, "layout='rank' was passed"),
        (lambda: ep.dispatch(X[:2], plan=plan), ValueError, "2 tokens, but plan was made for 5"),
        (lambda: ep.combine(y, batch), TypeError, "plan is a Batch"),
        (lambda: ep.combine(y, foreign), ValueError, "another dispatcher"),
        (lambda: ep.combine(y[1:], plan), ValueError, r"y has shape \[19, 64\].*\[20, 64\]"),
        (lambda: ep.combine(y.half(), plan), TypeError, "y has dtype"),
        (lambda: ep.combine(y, plan, out=y), ValueError, "out has shape"),
        (lambda: ep.combine(y, plan, fp8=FP8Options()), ValueError, "fp8="),
        (lambda: ep.combine(y, plan, zero_copy=True), ValueError, "combine_buffer"),
        (lambda: ep.combine(y, plan, zero_copy=True, fp8=True), ValueError, "Choose one"),
        (lambda: ep.combine_async(y, plan, after=3), TypeError, "after=3"),
        (lambda: ep.combine_send(y, plan, zerocopy=True), TypeError, "zerocopy"),
        (lambda: ep.combine_buffer(plan, first_row=6), ValueError, "zero_copy_rows=26 or more"),
    ]:
        with pytest.raises(error, match=text):
            attempt()


def test_cast():
    for attempt, error, text in [
        (lambda: FP8Options(scale="e8m0"), ValueError, "scale='e8m0' .*ue8m0"),
        (lambda: quantize_fp8(X[0]), ValueError, r"x has shape \[64\]"),
        (lambda: quantize_fp8(X, "pow2"), TypeError, "options='pow2'"),
        (lambda: dequantize_fp8(X, SCALES), TypeError, "data has dtype"),
        (lambda: dequantize_fp8(DATA, SCALES.T), ValueError, r"scales has shape \[1, 5\]"),
    ]:
        with pytest.raises(error, match=text):
            attempt()


def test_a_lost_gradient_is_not_silent(ep):
    x = X.clone().requires_grad_()
    batch = ep.dispatch(X, IDS, torch.ones(IDS.shape, requires_grad=True), capacity=64)
    for name, call in [
        ("x", lambda: ep.dispatch_send(x, IDS)),
        ("x", lambda: ep.dispatch(x, IDS, capacity=64, out=batch.tokens.detach())),
        ("y", lambda: ep.combine_async(batch.tokens, ep.dispatch(X, IDS, capacity=64).plan)),
        ("plan's topk_weights", lambda: ep.combine_send(batch.tokens.detach(), batch.plan)),
    ]:
        with pytest.raises(ValueError, match=f"{name} requires grad, but no gradient flows"):
            call()
    with torch.no_grad():
        assert not ep.combine_send(batch.tokens, batch.plan).wait().requires_grad


def test_inference_mode_and_default_device_do_not_stick():
    with torch.inference_mode():
        ep = Dispatcher(**SIZES)
        batch = ep.dispatch(X, IDS)
    with torch.device("meta"):
        out = ep.combine(batch.tokens, batch.plan)
        assert ep.dispatch(X, IDS).counts[0] == 20
    assert (out == 4).all()


WEIGHTS = torch.ones(5, 4)


@pytest.mark.parametrize(
    "wrong",
    [
        {"x": X.float()},
        {"x": X[:, :32]},
        {"x": X.to("meta")},
        {"x": X.to_sparse()},
        {"x": X[0, 0]},
        {"x": X.clone().requires_grad_()},
        {"x": X.repeat(7, 1), "topk_idx": IDS.repeat(7, 1), "topk_weights": WEIGHTS.repeat(7, 1)},
        {"topk_idx": IDS[:4]},
        {"topk_idx": IDS.short()},
        {"topk_idx": IDS.tolist()},
        {"topk_weights": WEIGHTS[:4]},
        {"topk_weights": WEIGHTS.clone().requires_grad_()},
        {"align": True},
        {"capacity": 20.0},
        {"fp8": 0},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_call_that_passed_excuses_no_later_one(ep, wrong):
    good = {"x": X, "topk_idx": IDS, "topk_weights": WEIGHTS, "capacity": 20}
    ep.dispatch(**good)
    # These modes accept some of what is refused outside them.
    with torch.no_grad(), torch.autocast("cpu"), suppress(TypeError, ValueError):
        ep.dispatch(**good | wrong)
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(wrong))}"):
        ep.dispatch_send(**good | wrong)
