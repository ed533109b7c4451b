"""A dispatcher whose experts sit in any slots, and in several."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from support.harness import LAYOUTS, dispatcher, oracle_for
from support.oracle import Case, assert_same, gain

from moe_comm import MoECommError

CASE = Case((20, 0, 31, 7), experts=7)


def table_for(seed):
    """Three slots a rank: every expert, replicas, and an empty one."""
    generator, slots = torch.Generator().manual_seed(seed), 3 * dist.get_world_size()
    table = torch.cat([torch.arange(-1, 7), torch.randint(7, (slots - 8,), generator=generator)])
    return table[torch.randperm(slots, generator=generator)]


def trip(ep, held, x, ids, weights, layout, **options):
    """Each slot multiplies by the gain of the expert that `held` says it has."""
    batch, gains = ep.dispatch(x, ids, weights, layout=layout, **options), gain(held)
    if layout == "rank":
        factor = (batch.topk_weights * gains[batch.topk_idx]).sum(1, keepdim=True)
    elif layout == "batched":
        factor = gains[:, None, None]
    else:
        rows = torch.arange(batch.tokens.shape[0], device=x.device)
        factor = gains[torch.bucketize(rows, batch.offsets, right=True).clamp(max=2), None]
    return ep.combine((batch.tokens * factor).to(x.dtype), batch.plan), batch.counts


def expected(x, ids, weights):
    return x.double() * (weights * gain(ids) * (ids >= 0)).sum(1, keepdim=True)


def check(out, inputs):
    torch.testing.assert_close(out.double(), expected(*inputs), rtol=0.02, atol=1e-6)


def held_by(ep):
    return torch.tensor(ep.placement, device=ep.device)[ep.local_experts]


def any_table(backend, max_tokens):
    case = replace(CASE, max_tokens=max_tokens)
    with dispatcher(backend, case, placement=table_for(0)) as first:
        oracle, second = oracle_for(first, case), first.with_placement(table_for(1).tolist())
        inputs, asked = oracle.inputs(), oracle.ids[oracle.ids >= 0].bincount(minlength=7)
        for ep, layout in zip((first, second, first), LAYOUTS, strict=True):
            for options in {}, {"capacity": 600}:
                out, counts = trip(ep, held_by(ep), *inputs, layout, **options)
                check(out, inputs)
                assert_same(trip(ep, held_by(ep), *inputs, layout, **options)[0], out)
                arrived = (held_by(ep) + 1).cpu().bincount(counts.cpu().double(), 8)
                dist.all_reduce(arrived)
                assert arrived.tolist() == [0, *asked.tolist()]
            first.set_placement(table_for(2 + len(layout)))
        for pending in first.dispatch_send(*inputs), first.dispatch_async(*inputs):
            assert_same(pending.wait().tokens, first.dispatch(*inputs).tokens)
        first.check()


def test_any_table_gives_the_experts_sums(small_backend, on_ranks):
    on_ranks(4, any_table, small_backend, 32)


def test_a_dispatcher_for_large_batches(one_node_backend, on_ranks):
    on_ranks(4, any_table, one_node_backend, 1024)


def skewed(backend):
    """Expert 0 takes half of the tokens, and is on every rank. Rank 0's other one is busy too."""
    case, table = Case((640,) * 4, 5, 8, 1, 640), [0, 1, 0, 2, 0, 3, 0, 4]
    with dispatcher(backend, case, placement=table) as ep:
        ids = torch.tensor([0, 0, 0, 0, 1, 1, 2, 3]).repeat_interleave(80)[:, None].to(ep.device)
        return int(ep.dispatch(oracle_for(ep, case).inputs()[0], ids).counts.sum())


def test_a_large_batch_is_split_by_its_own_counts(one_node_backend, on_ranks):
    rows = on_ranks(4, skewed, one_node_backend)  # An even split would give rank 0 960.
    assert sum(rows) == 2560 and max(rows) <= 1.05 * 640


def trained(backend):
    case = replace(CASE, tokens=(20, 2, 31, 7), dtype=torch.float32)
    with dispatcher(backend, case, placement=table_for(0)) as ep:
        x, ids, weights = oracle_for(ep, case).inputs()
        leaves = x.requires_grad_(), weights.requires_grad_()
        wanted = torch.autograd.grad(expected(x, ids, weights).sin().sum(), leaves)
        for seed, run in enumerate([trip, *[torch.compile(trip, backend="aot_eager")] * 2]):
            ep.set_placement(table_for(seed))
            out, _ = run(ep, held_by(ep), x, ids, weights, "expert")
            grads = torch.autograd.grad(out.sin().sum(), leaves)
            torch.testing.assert_close(grads, wanted, rtol=1e-3, atol=1e-3)


def test_gradients_eager_and_compiled(one_node_backend, on_ranks):
    on_ranks(4, trained, one_node_backend)


def replayed(max_tokens):
    case = replace(CASE, max_tokens=max_tokens)
    with dispatcher("nvshmem", case, placement=table_for(0)) as ep:
        inputs, held = oracle_for(ep, case).inputs(), held_by(ep)
        trip(ep, held, *inputs, "expert", capacity=300)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out, _ = trip(ep, held, *inputs, "expert", capacity=300)
        for seed in range(3):
            ep.set_placement(table_for(seed))
            held.copy_(held_by(ep))
            graph.replay()
            check(out, inputs)
        ep.check()


@pytest.mark.gpu
@pytest.mark.parametrize("max_tokens", [32, 1024])
def test_a_graph_follows_a_new_table(max_tokens, on_ranks):
    on_ranks(4, replayed, max_tokens)


def refusals(backend):
    for table, error, words in (
        ([0, 1, 2, 3, 4, 5, 5, -1], ValueError, r"no slot for the experts \[6\]"),
        ([*range(8)], ValueError, r"placement\[7\]=7 is out of range"),
        (torch.arange(7.0), TypeError, r"placement\[0\]=0.0 is a float"),
        ("0123456", TypeError, "is not a table"),
        (torch.arange(7).roll(dist.get_rank()), ValueError, "placement"),
    ):
        with pytest.raises(error, match=words):
            dispatcher(backend, CASE, placement=table)
    with dispatcher(backend, CASE) as ep, pytest.raises(MoECommError, match="has no slots"):
        ep.set_placement(range(7))
    with dispatcher(backend, CASE, placement=table_for(0)) as ep:
        with pytest.raises(ValueError, match=r"has 7 slots\. Pass the dispatcher's 12"):
            ep.set_placement(range(7))
        with pytest.raises(ValueError, match="placement"):
            ep.set_placement(table_for(dist.get_rank()))
        inputs = x, ids, weights = oracle_for(ep, CASE).inputs()
        check(trip(ep, held_by(ep), *inputs, "expert")[0], inputs)
        x, ids, weights = x.new_ones(1, 64), ids.new_full((1, 4), 7), weights.new_ones(1, 4)
        with pytest.raises(ValueError, match=r"\b7\b.* 0 to 6"):  # There is a slot 7.
            ep.dispatch(x, ids, weights)
            ep.check()


def test_bad_tables_and_ids(one_node_backend, on_ranks):
    on_ranks(4, refusals, one_node_backend)
