"""The adapter's results, in the terms of the oracle."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from support.oracle import Case, assert_same, gain

CASE = Case((6, 20, 3), experts=12, hidden=256, routing="distinct")
MESSY = Case((9, 0, 31), experts=14, hidden=72, top_k=3)
MIB = 2**20


def routed(buffer, ids, experts, **events):
    """The keywords of a dispatch, from its layout."""
    *counts, event = buffer.get_dispatch_layout(topk_idx=ids, num_experts=experts, **events)
    names = "num_tokens_per_rank num_tokens_per_rdma_rank num_tokens_per_expert is_token_in_rank"
    keywords = dict(zip(names.split(), counts, strict=True))
    return keywords | ({**events, "previous_event": event} if events else {})


def aligned(oracle, alignment):
    return (-(-oracle.counts // alignment) * alignment).tolist()


def check_compact(oracle, rows, ids, weights, capacity=None):
    ends = torch.tensor([(oracle.tokens_here < end).sum() for end in oracle.ends])
    batch = SimpleNamespace(
        tokens=rows, counts=oracle.counts.int(), offsets=ends, topk_idx=ids, topk_weights=weights
    )
    oracle.check_batch(batch, "rank", capacity=capacity)


def experts(oracle, rows, layout, alignment=1):
    return oracle.experts(SimpleNamespace(tokens=rows), layout, alignment)


def row_weights(oracle):
    """The weight of each (token, expert) row, in the promised order."""
    _, token, slot = (oracle.ids[None] == oracle.local[:, None, None]).nonzero(as_tuple=True)
    return oracle.weights[token, slot]


def weighted_experts(oracle, rows, weights, alignment=1):
    """Experts that apply the weights themselves, for an unweighted combine."""
    (index,), _ = oracle.positions("expert", alignment)
    assert_same(weights[index], row_weights(oracle))
    return (experts(oracle, rows, "expert", alignment) * weights[:, None]).to(rows.dtype)


def check_close(actual, expected, tolerance=0.02):
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= tolerance * expected.double().norm()


def check_in_slot_order(oracle, out, without=None):
    """One float32 sum, rounded once. `without` is a rank whose experts drop out."""
    terms = oracle.terms("expert")
    if without is not None:
        terms = terms * ~torch.isin(oracle.ids[oracle.mine], oracle.held[without])[:, :, None]
    total = torch.zeros_like(out, dtype=torch.float32)
    for term in terms.unbind(1):
        total = (total + term).float()
    if oracle.case.roundings == 2 and dist.get_world_size() != 6:
        assert_same(out, total.to(out.dtype))
    else:  # Between nodes, each node sends one sum.
        check_close(out, total)


def check_gradients(oracle, layer):
    """`layer(x, ids, weights)` must be the weighted sum of gain * sin(row), with its gradients."""
    x, ids, weights = oracle.inputs()
    out, direction = layer(x.requires_grad_(), ids, weights.requires_grad_()), x.detach().flip(1)
    dense_x, dense_weights = (part.detach().double().requires_grad_() for part in (x, weights))
    dense = (dense_weights * (ids >= 0) * gain(ids)).sum(1, keepdim=True) * dense_x.sin()
    actual = out, *torch.autograd.grad(out, (x, weights), direction)
    expected = dense, *torch.autograd.grad(dense, (dense_x, dense_weights), direction.double())
    for ours, theirs in zip(actual, expected, strict=True):
        check_close(ours, theirs)
