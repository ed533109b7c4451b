"""A router's scores, choice of experts and weights in one launch, and their gradient in another.

All tensors are contiguous. Of experts with equal scores the first wins, and NaN beats all.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import ceil_div, power_of_two
from moe_comm.formats.experts import Scoring
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits

_TAKEN, _HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


@triton.jit
def _scores(logits: tl.tensor, inside: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    values = tl.where(inside, logits.to(tl.float32), -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(values)
    else:
        scores = tl.exp(values - tl.max(values, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    return scores


@triton.jit
def _keys(values: tl.tensor, known: tl.tensor) -> tl.tensor:
    """Integers in the order of the values, and all above `_TAKEN`."""
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.where(values != values, _HIGHEST, bits ^ (bits >> 31 & _HIGHEST))
    return tl.where(known, keys, _TAKEN)


@triton.jit
def _best(keys: tl.tensor, numbers: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The least number that has the highest key."""
    highest = keys == tl.max(keys, AXIS, keep_dims=True)
    return tl.min(tl.where(highest, numbers, _HIGHEST), AXIS, keep_dims=True)


@triton.jit
def _within_groups(
    choice: tl.tensor,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    EACH: tl.constexpr,
    EACH_POW2: tl.constexpr,
) -> tl.tensor:
    """Sets to minus infinity all but the groups whose two best scores have the highest sums."""
    GROUPS_POW2: tl.constexpr = choice.shape[1] // EACH_POW2
    grouped = tl.reshape(choice, (choice.shape[0], GROUPS_POW2, EACH_POW2))
    members, groups = tl.arange(0, EACH_POW2)[None, None, :], tl.arange(0, GROUPS_POW2)[None, :]
    sums = tl.max(grouped, 2)
    if EACH > 1:
        first = members == _best(_keys(grouped, members < EACH), members, 2)
        sums += tl.max(tl.where(first, -float("inf"), grouped), 2)
    keys = _keys(sums, groups < GROUPS)
    for _ in range(TOP_GROUPS):
        keys = tl.where(groups == _best(keys, groups, 1), _TAKEN, keys)
    kept = tl.where((keys == _TAKEN)[:, :, None], grouped, -float("inf"))
    return tl.reshape(kept, choice.shape)


@triton.jit(do_not_specialize=["tokens"])
def _top_k(
    logits: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    probabilities: tl.tensor,
    tokens: tl.tensor,
    SIGMOID: tl.constexpr,
    K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    EACH: tl.constexpr,
    EACH_POW2: tl.constexpr,
    K_POW2: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    lanes, slots = tl.arange(0, COLS)[None, :], tl.arange(0, K_POW2)[None, :]
    experts = lanes // EACH_POW2 * EACH + lanes % EACH_POW2
    known = (lanes // EACH_POW2 < GROUPS) & (lanes % EACH_POW2 < EACH)
    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        cells, inside = rows * (GROUPS * EACH) + experts, (rows < tokens) & known
        if parts is None:
            values = tl.load(logits + cells, inside)
        else:
            own = parts + rows * (PARTS * GROUPS * EACH) + experts
            total = tl.load(own, inside)
            for part in tl.static_range(1, PARTS):
                total += tl.load(own + part * GROUPS * EACH, inside)
            values = total.to(logits.dtype.element_ty)
            tl.store(logits + cells, values, inside)
        scores = _scores(values, inside, SIGMOID)
        choice, shares = scores, scores
        if SIGMOID:
            shares /= tl.sum(scores, 1, keep_dims=True) + 1e-20
        tl.store(probabilities + cells, shares, inside)
        if bias is not None:
            choice += tl.load(bias + experts, known, other=0).to(tl.float32)
        if TOP_GROUPS < GROUPS:
            choice = tl.where(known, choice, -float("inf"))
            choice = _within_groups(choice, GROUPS, TOP_GROUPS, EACH, EACH_POW2)
        keys = _keys(choice, known)
        chosen, picked = tl.zeros((ROWS, K_POW2), tl.int32), tl.zeros((ROWS, K_POW2), tl.float32)
        for slot in range(K):
            lane = _best(keys, lanes, 1)
            # A warp adds up integers in one instruction.
            bits = tl.where(lanes == lane, scores.to(tl.int32, bitcast=True), 0)
            score = tl.sum(bits, 1, keep_dims=True).to(tl.float32, bitcast=True)
            chosen = tl.where(slots == slot, lane // EACH_POW2 * EACH + lane % EACH_POW2, chosen)
            picked = tl.where(slots == slot, score, picked)
            keys = tl.where(lanes == lane, _TAKEN, keys)
        if NORMALIZE:
            picked /= tl.sum(picked, 1, keep_dims=True) + 1e-20
        tl.store(ids + rows * K + slots, chosen, (rows < tokens) & (slots < K))
        tl.store(weights + rows * K + slots, SCALE * picked, (rows < tokens) & (slots < K))


def _tile(cols: int) -> tuple[int, int]:
    """Rows and warps. Up to 512 experts, a token's reductions stay within a warp."""
    return max(512 // cols, 1), max(min(cols // 512, 8), 1 if cols > 128 else 4)


@checked
def top_k(
    logits: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    probabilities: Tensor,
    form: Scoring,
    limits: DeviceLimits,
    parts: Tensor | None = None,
) -> None:
    """Given the `parts` that `project` has left, it first writes their sums to `logits`."""
    (tokens, experts), groups = logits.shape, form.groups
    cols = power_of_two(groups) * power_of_two(each := experts // groups)
    rows, warps = _tile(cols)
    sizes = each, power_of_two(each), power_of_two(form.top_k)
    constants = *form, *sizes, 1 if parts is None else parts.shape[1], rows, cols
    operands = logits, parts, bias, ids, weights, probabilities
    launch(_top_k, limits, ceil_div(tokens, rows), warps, operands, (tokens,), constants)


@triton.jit(do_not_specialize=["tokens"])
def _top_k_backward(
    logits: tl.tensor,
    ids: tl.tensor,
    grad_weights: tl.tensor,
    grad_probabilities: tl.tensor,
    grad_logits: tl.tensor,
    tokens: tl.tensor,
    SIGMOID: tl.constexpr,
    K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    experts = tl.arange(0, COLS)[None, :]
    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        cells, inside = rows * EXPERTS + experts, (rows < tokens) & (experts < EXPERTS)
        scores = _scores(tl.load(logits + cells, inside), inside, SIGMOID)
        grad, chosen = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.int1)
        if grad_weights is not None:
            for slot in range(K):
                hit = experts == tl.load(ids + rows * K + slot, rows < tokens, other=-1)
                given = tl.load(grad_weights + rows * K + slot, rows < tokens, other=0)
                grad, chosen = tl.where(hit, SCALE * given, grad), chosen | hit
            if NORMALIZE:
                total = tl.sum(tl.where(chosen, scores, 0.0), 1, keep_dims=True) + 1e-20
                mean = tl.sum(grad * scores, 1, keep_dims=True) / total
                grad = tl.where(chosen, (grad - mean) / total, 0.0)
        if grad_probabilities is not None:
            more = tl.load(grad_probabilities + cells, inside, other=0)
            if SIGMOID:
                total = tl.sum(scores, 1, keep_dims=True) + 1e-20
                more = (more - tl.sum(more * scores, 1, keep_dims=True) / total) / total
            grad += more
        if SIGMOID:
            grad *= scores * (1 - scores)
        else:
            grad = scores * (grad - tl.sum(grad * scores, 1, keep_dims=True))
        tl.store(grad_logits + cells, grad, inside)


@checked
def top_k_backward(
    logits: Tensor,
    ids: Tensor,
    grad_weights: Tensor | None,
    grad_probabilities: Tensor | None,
    grad_logits: Tensor,
    form: Scoring,
    limits: DeviceLimits,
) -> None:
    tokens, experts = logits.shape
    rows, warps = _tile(cols := power_of_two(experts))
    operands, constants = (
        (logits, ids, grad_weights, grad_probabilities, grad_logits),
        (*form[:4], experts, rows, cols),
    )
    launch(_top_k_backward, limits, ceil_div(tokens, rows), warps, operands, (tokens,), constants)
