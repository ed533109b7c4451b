"""Round trips through experts that each have two replicas, and their dense oracle."""

import torch
import torch.distributed as dist
from support.oracle import Case

CASE = Case((6, 20, 3), experts=6, top_k=2, dtype=torch.float32)
TABLE = [0, 1, 2, 3, 2, 3, 4, 5, 4, 5, 0, 1]  # Each expert is on two of the three ranks.


def inputs(ep, seed):
    generator = torch.Generator().manual_seed(seed + 10 * dist.get_rank())
    x = torch.randn(CASE.tokens[dist.get_rank()], CASE.hidden, generator=generator)
    weights, ids = torch.rand(len(x), CASE.experts, generator=generator).topk(CASE.top_k)
    return [part.to(ep.device) for part in (x, ids, weights)]


def round_trip(ep, given, layout="batched"):
    """Expert e multiplies by e + 1."""
    batch = ep.dispatch(*given, layout=layout)
    gains = gains_of(ep)[:, None]
    gains = gains[:, None] if layout == "batched" else gains.repeat_interleave(batch.counts, 0)
    return ep.combine(batch.tokens * gains, batch.plan)


def gains_of(ep, made={}):  # noqa: B006
    key = ep.device, *(ep.placement[slot] for slot in ep.local_experts)
    if key not in made:  # So that a capture copies nothing from the host.
        made[key] = torch.tensor(key[1:], device=ep.device) + 1.0
    return made[key]


def expected(x, ids, weights, lost=()):
    kept = ~torch.isin(ids, ids.new_tensor(lost))
    return x * (weights * (ids + 1) * kept).sum(1, keepdim=True)


def check(ep, seed, lost=()):
    for layout in "batched", "expert":
        given = inputs(ep, seed)
        torch.testing.assert_close(round_trip(ep, given, layout), expected(*given, lost))
