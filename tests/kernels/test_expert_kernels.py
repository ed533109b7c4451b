"""The kernels of the experts and the routers, and their references, against float64 autograd."""

from itertools import pairwise

import pytest
import torch
from support.harness import GPU

import moe_comm
from moe_comm import reference_kernels, triton_kernels
from moe_comm.formats.experts import Activated, Activation, Columns, RowWeights, Scoring
from moe_comm.formats.maps import RecvMaps
from moe_comm.formats.rows import Rows
from moe_comm.utils.device import DeviceLimits

COUNTS = 3, 0, 150, 1, 17
SPARE = 5  # Rows after the last expert's.
FORMS = {"swiglu": Activation(), "gpt-oss": Activation(1.702, 1.0, 1.5, True)}
# Triton's interpreter cannot multiply bfloat16 matrices.
DTYPES = torch.float32, torch.float16, *[torch.bfloat16] * GPU
SCORINGS = {
    "softmax": (128, Scoring(False, 8, True)),
    "few": (7, Scoring(False, 7, False)),
    "many": (1100, Scoring(False, 3, True)),
    "sigmoid": (20, Scoring(True, 3, False, 1.0, 4, 4)),
    "groups": (36, Scoring(True, 5, True, 2.5, 6, 2)),
    "groups-of-one": (5, Scoring(True, 2, True, 1.0, 5, 3)),
}


@pytest.fixture(params=["triton", "reference"])
def kernels(request, device):
    """The kernels, their device and its limits."""
    module = triton_kernels if request.param == "triton" else reference_kernels
    where = device if request.param == "triton" else torch.device("cpu")
    torch.manual_seed(0)
    return module, where, DeviceLimits.of(where)


def close(actual, expected):
    tolerance = 3 * max(torch.finfo(actual.dtype).eps, 1e-6)
    assert (actual.double() - expected).abs().max() <= tolerance * expected.abs().max()


def batch(width, dtype, where, counts=COUNTS):
    """Random rows, then spare ones of NaN."""
    rows = torch.randn(sum(counts) + SPARE, width).to(where, dtype)
    rows[-SPARE:] = torch.nan
    return rows


def ends_of(counts, where):
    return torch.tensor(counts).cumsum(0).to(where, torch.int32)


def with_tma(limits):
    """On a CPU, those of a GPU whose large tiles Triton's interpreter can run."""
    return limits if limits.arch else DeviceLimits(3, True, 100)


def stored_elsewhere(x):
    """The rows of `x` in another order, and the `sources` that find them there."""
    order = torch.randperm(len(x), device=x.device)
    return x[order], order.argsort().int()


def untouched(*tensors):
    return all((tensor[-SPARE:] == 7).all() for tensor in tensors)


def activation(both, form):
    gate, up = both.unflatten(1, (-1, 2)).unbind(2) if form.interleaved else both.chunk(2, 1)
    if form.limit:
        gate, up = gate.clamp(max=form.limit), up.clamp(-form.limit, form.limit)
    return torch.nn.functional.silu(form.alpha * gate) / form.alpha * (up + form.shift)


@pytest.mark.parametrize(
    ("dtype", "rows_each", "depth", "width", "form", "transposed"),
    [
        (torch.float32, 1, 72, 80, "swiglu", True),
        (torch.float32, 999, 40, 136, "gpt-oss", False),
        (torch.float16, 1, 256, 72, None, False),
        (torch.float16, 50, 8, 8, "swiglu", False),
        (DTYPES[-1], 999, 136, 272, "swiglu", True),
        (DTYPES[-1], 999, 128, 272, "gpt-oss", False),
        (DTYPES[-1], 999, 72, 520, "swiglu", False),
        (torch.float16, 999, 200, 520, None, True),
        (DTYPES[-1], 1, 24, 1, None, True),
    ],
)
def test_grouped_gemm(kernels, dtype, rows_each, depth, width, form, transposed):
    module, where, limits = kernels
    limits = with_tma(limits)
    x, weight = batch(depth, dtype, where), (torch.randn(5, depth, width) / 8).to(where, dtype)
    weight = weight.mT.contiguous().mT if transposed else weight
    bias = None if transposed else torch.randn(5, width).to(where, dtype)
    out, ends = x.new_full((len(x), width), 7), ends_of(COUNTS, where)
    activated = form and Activated(FORMS[form], x.new_full((len(x), width // 2), 7))
    module.grouped_gemm(x, weight, bias, out, activated, ends, rows_each, None, limits)
    experts = torch.repeat_interleave(torch.tensor(COUNTS, device=where))
    expected = torch.einsum("ri,rio->ro", x[:-SPARE].double(), weight.double()[experts])
    close(out[:-SPARE], expected if bias is None else expected + bias[experts])
    assert untouched(out)
    (elsewhere, sources), gathered = stored_elsewhere(x), torch.full_like(out, 7)
    given = elsewhere, weight, bias, gathered, activated
    module.grouped_gemm(*given, ends, rows_each, None, limits, sources)
    assert torch.equal(gathered, out)
    if limits.arch == 90 and dtype.itemsize == 2:  # Blackwell's kernel runs on Hopper too.
        other = limits._replace(arch=100), torch.full_like(out, 7)
        module.grouped_gemm(x, weight, bias, other[1], None, ends, rows_each, None, other[0])
        assert torch.equal(other[1], out)
    if activated:
        close(activated.out[:-SPARE], activation(out[:-SPARE].double(), FORMS[form]))
        again, apart = torch.full_like(activated.out, 7), torch.full_like(activated.out, 7)
        only = Activated(FORMS[form], again)
        module.grouped_gemm(x, weight, bias, None, only, ends, rows_each, None, limits)
        module.activate(out, apart, ends, FORMS[form], None, limits)
        assert untouched(again) and torch.equal(again, activated.out) and torch.equal(apart, again)


@pytest.mark.parametrize("form", FORMS)
def test_a_first_gemm_counts_the_cells_of_each_experts_activation(kernels, form):
    """One block does all the work, so that no count can come before the zeros."""
    module, where, limits = kernels
    x, weight = batch(16, torch.float32, where), torch.randn(5, 16, 136, device=where)
    activated = Activated(FORMS[form], x.new_empty(len(x), 68))
    rest = ends_of(COUNTS, where), 1, None, limits._replace(sms=1, sm_limited=True), None
    written = torch.full((6,), 7, device=where)
    module.grouped_gemm(x, weight, None, None, activated, *rest, written[:5])
    assert written.tolist() == [*(68 * count for count in COUNTS), 7]


def test_an_expert_with_more_tiles_than_run_together(kernels):
    (module, where, limits), counts = kernels, (1, 11 * 16 + 3, 0)
    x, weight = batch(16, torch.float32, where, counts), torch.randn(3, 16, 136, device=where)
    out = x.new_full((len(x), 136), 7)
    module.grouped_gemm(x, weight, None, out, None, ends_of(counts, where), 1, None, limits)
    close(out[1:-SPARE], x[1:-SPARE].double() @ weight[1].double())


@pytest.mark.parametrize(("dtype", "rows_each"), [(torch.float32, 1), (DTYPES[-1], 999)])
def test_only_the_rows_of_a_window_are_computed(kernels, dtype, rows_each):
    module, where, limits = kernels
    limits = with_tma(limits)._replace(reserved=1)
    x, weight = batch(72, dtype, where), (torch.randn(5, 272, 72) / 8).to(where, dtype).mT
    ends, cuts = ends_of(COUNTS, where), ends_of((0, 2, 129, 0, 40), where)
    whole, both, fused, apart = (x.new_full((len(x), n), 7) for n in (272, 272, 136, 136))
    module.grouped_gemm(x, weight, None, whole, None, ends, rows_each, None, limits)
    for wave in range(4):
        window, gated = cuts[wave : wave + 2], Activated(Activation(), fused)
        module.grouped_gemm(x, weight, None, both, gated, ends, rows_each, window, limits)
        module.activate(whole, apart, ends, Activation(), window, limits)
        done = int(window[1])
        assert all((part[done:] == 7).all() for part in (both, fused, apart))
    close(both[:-SPARE], whole[:-SPARE].double())
    close(fused[:-SPARE], activation(both[:-SPARE].double(), Activation()))
    close(apart[:-SPARE], activation(whole[:-SPARE].double(), Activation()))


@pytest.mark.parametrize(
    ("dtype", "height", "width", "rounds"),
    [
        (torch.float32, 72, 136, 1),
        (DTYPES[-1], 136, 264, 3),
        (DTYPES[-1], 136, 264, 1),
        (torch.float16, 72, 520, 1),
        (torch.float16, 1, 24, 2),
    ],
)
def test_weight_grad(kernels, dtype, height, width, rounds):
    """Each round has a slot more than there are experts."""
    module, where, limits = kernels
    counts = (*COUNTS, 0, 0, 0, 2, 70, 0, 0, 64, 0, 65, 0, 1, 0)[: 6 * rounds]
    left, right = (batch(size, dtype, where, counts) for size in (height, width))
    expected, ends = left.new_zeros(6, height, width, dtype=torch.float64), ends_of(counts, where)
    for group, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
        expected[group % 6] += left[start:stop].double().T @ right[start:stop].double()
    out = torch.full_like(expected := expected[:5], torch.nan, dtype=dtype)
    most, some = 32 if rounds > 1 else 1, torch.full_like(out[2:4], torch.nan)
    module.weight_grad(left, right, ends.view(rounds, 6), out, 0, 99, most, limits)
    module.weight_grad(left, right, ends.view(rounds, 6), some, 2, 99, most, limits)
    close(out, expected)
    assert torch.equal(some, out[2:4])
    assert not out[1].any()
    for side in range(2):
        sides, sources = [left, right], [None, None]
        sides[side], sources[side] = stored_elsewhere(sides[side])
        given = *sides, ends.view(rounds, 6), some.fill_(torch.nan), 2, 99, most, limits
        module.weight_grad(*given, tuple(sources))
        assert torch.equal(some, out[2:4])


@pytest.mark.parametrize(("form", "dtype"), [("swiglu", DTYPES[-1]), ("gpt-oss", torch.float32)])
def test_activate_backward(kernels, form, dtype):
    (module, where, limits), rows = kernels, sum(COUNTS)
    both, grads = batch(2 * 264, dtype, where), batch(264, dtype, where).nan_to_num(7)
    places = torch.randperm(3 * rows)[: rows + SPARE].to(where)
    weights = batch(1, torch.float32, where)
    routing = RowWeights(weights[:, 0], places, torch.zeros(rows, 3, device=where))
    more = batch(1, torch.float32, where) if form == "gpt-oss" else None
    exact = [value[:rows].double().requires_grad_() for value in (both, weights)]
    weighted = exact[1] * activation(exact[0], FORMS[form])
    expected = torch.autograd.grad(weighted, exact, grads[:rows].double())

    grad_pre_activation, ends = torch.full_like(both, 7), ends_of(COUNTS, where)
    module.activate_backward(
        both, grads, grad_pre_activation, routing, more, ends, 0.25, FORMS[form], None, limits
    )
    close(grad_pre_activation[:rows], expected[0] / 4)
    close(grads[:rows], weighted.detach() / 4)
    dots = expected[1] if more is None else expected[1] + more[:rows]
    close(routing.grads.view(-1), dots.new_zeros(3 * rows).scatter(0, places[:rows], dots[:, 0]))
    assert untouched(grad_pre_activation, grads)


@pytest.mark.parametrize("each", [1, 999])
def test_maps_that_a_lost_round_left_unwritten_lead_nowhere(kernels, each):
    module, where, limits = kernels
    x, ends = batch(136, DTYPES[-1], where).nan_to_num(1), ends_of(COUNTS, where)
    sources = torch.arange(len(x), device=where).int()
    sources[:3] = torch.tensor([len(x), -7, 2**31 - 1])  # All of the first expert's rows.
    out, grad = torch.full_like(x, 7), x.new_full((5, 136, 136), 7)
    module.grouped_gemm(x, grad, None, out, None, ends, each, None, limits, sources)
    assert not out[:3].any() and out[3:].any(1).all()
    module.weight_grad(x, x, ends[None], grad, 0, each, 1, limits, (sources, None))
    assert not grad[0].any() and grad[2].any()
    dots = x.new_zeros(len(x) + 1, 1, dtype=torch.float32)
    places = sources.long().masked_fill(sources > len(x), 2**62)
    routing, both = RowWeights(torch.ones_like(dots), places, dots[:-1]), x.repeat(1, 2)
    routing = routing._replace(weights=routing.weights[:, 0])
    given = both, x.clone(), both.clone(), routing, None, ends, 1.0, Activation(), None, limits
    module.activate_backward(*given)
    assert dots[3 : -SPARE - 1].all() and not dots[:3].any() and not dots[-1]


def test_row_weights(kernels):
    module, where, limits = kernels
    # Two rounds bring three tokens, in room for four. One entry is over capacity.
    rows, slots = [[2, 0], [-1, 9], [1, 9], [3, 3]], [[0, 1], [0, 1], [1, 0], [0, 1]]
    bounds, num_valid, rows, slots = (
        torch.tensor(values, dtype=torch.int32, device=where)
        for values in ([0, 1, 3], [2, 1, 1, 2], rows, slots)
    )
    weights = torch.arange(1.0, 9, device=where).view(4, 2)
    maps = RecvMaps(bounds, *[num_valid] * 5, rows, slots, weights)
    out = RowWeights(weights.new_zeros(10), bounds.new_zeros(10).long(), torch.ones_like(weights))
    module.row_weights(maps, out, limits, sources := bounds.new_full((10,), 7))
    assert sources.tolist() == [0, 2, 0, *[7] * 7]
    assert out.weights.tolist() == [2, 5, 1, *[0] * 7] and out.places.tolist() == [1, 5, *[0] * 8]
    assert out.grads.tolist() == [[0, 0]] * 3 + [[1, 1]]


def chosen_by(scores, form):
    """One token's experts, by the definition. Python's sort keeps the first of equals first."""
    each = len(scores) // form.groups
    best = [sum(sorted(scores[g * each : (g + 1) * each])[-2:]) for g in range(form.groups)]
    groups = sorted(range(form.groups), key=lambda g: -best[g])[: form.top_groups]
    allowed = (expert for expert in range(len(scores)) if expert // each in groups)
    return sorted(allowed, key=lambda expert: -scores[expert])[: form.top_k]


def route(kernels, logits, bias, form):
    module, _, limits = kernels
    weights = logits.new_empty(len(logits), form.top_k, dtype=torch.float32)
    outs = weights.long(), weights, torch.empty_like(logits, dtype=torch.float32)
    module.top_k(logits, bias, *outs, form, limits)
    return outs


@pytest.mark.parametrize("name", SCORINGS)
def test_top_k(kernels, name):
    (module, where, limits), (experts, form) = kernels, SCORINGS[name]
    logits = (torch.randn(9, experts) * 4).round().div(2).to(where)  # With many ties.
    bias = torch.randn(experts, device=where) / 4 - 1 if form.sigmoid else None
    ids, weights, probabilities = route(kernels, logits, bias, form)

    exact = logits.double().requires_grad_()
    scores = exact.sigmoid() if form.sigmoid else exact.softmax(1)
    choice = exact if bias is None else scores + bias
    assert ids.tolist() == [chosen_by(row, form) for row in choice.tolist()]
    picked = scores.gather(1, ids)
    picked = form.scale * (picked / picked.sum(1, keepdim=True) if form.normalize else picked)
    expected = picked, scores / scores.sum(1, keepdim=True)
    close(weights, expected[0].detach())
    close(probabilities, expected[1].detach())
    grads = torch.randn_like(weights), torch.randn_like(probabilities)
    for given in grads, (grads[0], None), (None, grads[1]):
        loss = sum((e * g).sum() for e, g in zip(expected, given, strict=True) if g is not None)
        module.top_k_backward(logits, ids, *given, out := torch.empty_like(logits), form, limits)
        close(out, torch.autograd.grad(loss, exact, retain_graph=True)[0])


@pytest.mark.parametrize("name", ["softmax", "groups"])
def test_top_k_gives_distinct_experts_whatever_the_logits(kernels, name):
    experts, form = SCORINGS[name]
    logits = torch.tensor([torch.nan, torch.inf, -torch.inf, 0], device=kernels[1])
    logits = logits[:, None].repeat(1, experts)
    logits[3, 4] = -torch.nan
    ids, weights, _ = route(kernels, logits, None, form)
    assert all(len({*row} & {*range(experts)}) == form.top_k for row in ids.tolist())
    assert weights[0].isnan().all()


def by_channel(x):
    """DeepSeek-V3's cast for a weight's gradient, to float64: a scale for a channel's 128 rows."""
    scales = [(rows.abs().amax(0) / 448).clamp(min=2.0**-100).log2().ceil().exp2() for rows in x]
    cast = ((rows / scale).to(torch.float8_e4m3fn) for rows, scale in zip(x, scales, strict=True))
    return torch.cat([rows.double() * scale for rows, scale in zip(cast, scales, strict=True)])


@pytest.mark.parametrize("transposed", [False, True])
def test_fp8_weight_grad_is_that_of_a_scale_for_each_channel(kernels, transposed):
    """The dispatched side shares its scales, though its rows and its channels have outliers."""
    module, where, limits = kernels
    rows, height, width, ends = sum(COUNTS), 136, 272, ends_of(COUNTS, where)
    own = (torch.randn(rows, height) * torch.randn(height).exp()).half()
    sent = torch.randn(rows, width) * torch.randn(rows, 1).exp() / 256
    sent[7] *= 1000
    sent[:, 5] *= 100
    code, scales = moe_comm.quantize_fp8(sent, moe_comm.FP8Options(scale="pow2"))
    batches = Rows(own.to(where)), Rows(code.view(torch.uint8).to(where), scales.to(where))
    sides = [
        Columns(
            torch.full((6, channels, 128), 0x7F, dtype=torch.uint8, device=where),
            torch.full((6, scaled), torch.nan, device=where),
            torch.empty_like(ends),
        )
        for channels, scaled in ((height, height), (width, 3))
    ]
    for rows_of_side, side in zip(batches, sides, strict=True):
        module.quantize_columns(rows_of_side, ends[None], 1, side, limits)
    out = torch.full((len(COUNTS), height, width), torch.nan, dtype=DTYPES[-1], device=where)
    out = out.mT.contiguous().mT if transposed else out
    module.fp8_weight_grad(*sides, out, 0, limits)

    sent = code.float() * scales.repeat_interleave(128, 1)[:, :width]
    for found, left, right in zip(out, own.split(COUNTS), sent.split(COUNTS), strict=True):
        if len(left):
            expected = by_channel(left.float().split(128)).T @ by_channel(right.split(128))
            assert ((found.cpu() - expected).norm(dim=0) < 0.01 * expected.norm(dim=0)).all()
        else:
            assert not found.any()
