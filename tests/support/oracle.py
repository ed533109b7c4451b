"""What dispatch and combine must return, computed densely from every rank's inputs.

It shares no code with the package. Every rank makes all ranks' inputs from one seed.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch


@dataclass(frozen=True)
class Case:
    tokens: tuple  # For each rank.
    experts: int = 16
    hidden: int = 64
    top_k: int = 4
    max_tokens: int = 32
    dtype: torch.dtype = torch.bfloat16
    id_dtype: torch.dtype = torch.int64
    routing: str = "messy"  # With -1 and repeats; or "distinct", "one" expert, or "none".
    strided: bool = False
    weighted: bool = True
    num_sms: int | None = None
    seed: int = 0
    roundings: int = 2  # Of a rank's sum, of a node's if there are relays, and of the whole.


def make_ids(case, count, generator):
    size = count, case.top_k
    if case.routing == "distinct":
        return torch.rand(count, case.experts, generator=generator).topk(case.top_k).indices
    if case.routing != "messy":
        return torch.full(size, case.experts - 1 if case.routing == "one" else -1)
    ids = torch.randint(case.experts, size, generator=generator)
    ids[::3, -1] = ids[::3, 0]
    ids[torch.rand(size, generator=generator) < 0.2] = -1
    ids[4::7] = -1
    return ids


def gain(expert):
    """An expert multiplies its rows by this, so a row that reaches the wrong one shows."""
    return 0.5 + (expert * 37 % 101) / 64


def spread(tensor):
    """The same values at an odd offset, with no unit stride."""
    wide = tensor.new_zeros(*(2 * n + 1 for n in reversed(tensor.shape)))
    view = wide.permute(*reversed(range(tensor.dim())))[(slice(1, None, 2),) * tensor.dim()]
    return view.copy_(tensor)


def bits(tensor):
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    return tensor.view(integer)


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype, (actual.dtype, expected.dtype)
    torch.testing.assert_close(bits(actual), bits(expected).to(actual.device), rtol=0, atol=0)


class Oracle:
    def __init__(self, case, rank, device):
        generator, total = torch.Generator().manual_seed(case.seed), sum(case.tokens)
        self.case, self.rank = case, rank
        self.x = torch.randn(total, case.hidden, generator=generator).to(device, case.dtype)
        self.ids = make_ids(case, total, generator).to(device, case.id_dtype)
        self.weights = torch.rand(total, case.top_k, generator=generator).to(device) + 0.1
        self.ends = list(accumulate(case.tokens))
        self.mine = slice(self.ends[rank] - case.tokens[rank], self.ends[rank])
        self.held = torch.arange(case.experts, device=device).tensor_split(len(case.tokens))
        self.local = self.held[rank]
        self._find_rows()

    def without(self, rank):
        """As if a rank sent nothing, and nothing were sent to it. Take the inputs first."""
        self.ids[self.ends[rank] - self.case.tokens[rank] : self.ends[rank]] = -1
        self.ids[torch.isin(self.ids, self.held[rank])] = -1
        self._find_rows()

    def sharing_rows(self):
        """As if a token had one row for each of its experts, however many slots name it."""
        self._find_rows(shared=True)
        return self

    def _find_rows(self, shared=False):
        # Row-major order is the promised one: expert, then source rank and token, then slot.
        chosen = self.ids[None] == self.local[:, None, None]
        if shared:
            chosen &= chosen.cumsum(2) == 1
        self.expert_of_row, self.token_of_row, _ = chosen.nonzero(as_tuple=True)
        self.counts, self.here = chosen.sum((1, 2)), chosen.any(0)
        self.tokens_here = self.here.any(1).nonzero().flatten()

    def inputs(self):
        parts = [part[self.mine].clone() for part in (self.x, self.ids, self.weights)]
        x, ids, weights = map(spread, parts) if self.case.strided else parts
        return x, ids, weights if self.case.weighted else None

    def rows_needed(self, layout, align=1):
        if layout == "rank":
            return len(self.tokens_here)
        if layout == "batched":
            return max(self.counts.tolist(), default=0)
        return int((-(-self.counts // align) * align).sum())

    def positions(self, layout, align=1):
        """An index into the batch, and the token that belongs at each of its places."""
        if layout == "rank":
            return (torch.arange(len(self.tokens_here), device=self.x.device),), self.tokens_here
        place = torch.arange(len(self.token_of_row), device=self.x.device)
        place -= (self.counts.cumsum(0) - self.counts)[self.expert_of_row]
        if layout == "batched":
            return (self.expert_of_row, place), self.token_of_row
        padded = -(-self.counts // align) * align
        return ((padded.cumsum(0) - padded)[self.expert_of_row] + place,), self.token_of_row

    def check_rows(self, actual, source, layout, align=1):
        """`actual` holds the rows of `source`, which has one for each token of every rank."""
        assert actual.dtype == source.dtype, (actual.dtype, source.dtype)
        index, tokens = self.positions(layout, align)
        assert_same(bits(actual)[index], bits(source)[tokens])
        if align > 1:
            gaps = bits(actual)[: self.rows_needed(layout, align)].clone()
            gaps[index] = 0
            assert not gaps.any(), "a gap is not zero"

    def check_summary(self, batch, layout, align=1, capacity=None):
        rows = self.rows_needed(layout, align) if capacity is None else capacity
        if layout == "batched" and capacity is None:
            rows = len(self.case.tokens) * self.case.max_tokens
        size = (len(self.local), rows) if layout == "batched" else (rows,)
        assert batch.tokens.shape[:-1] == size, (batch.tokens.shape, size)
        assert_same(batch.counts, self.counts.int())
        if layout == "expert":
            assert_same(batch.offsets, (-(-self.counts // align) * align).cumsum(0).int())
        if layout != "rank":
            assert batch.topk_idx is None and batch.topk_weights is None
            return
        ends = [int((self.tokens_here < end).sum()) for end in self.ends]
        assert batch.offsets.tolist() == ends
        first = sum(map(len, self.held[: self.rank]))
        spare = 0, 0, 0, rows - len(self.tokens_here)
        ids = torch.where(self.here, self.ids - first, -1)[self.tokens_here]
        assert_same(batch.topk_idx, torch.nn.functional.pad(ids, spare, value=-1))
        if self.case.weighted:
            weights = torch.where(self.here, self.weights, 0)[self.tokens_here]
            assert_same(batch.topk_weights, torch.nn.functional.pad(weights, spare))
        else:
            assert batch.topk_weights is None

    def check_batch(self, batch, layout, align=1, capacity=None):
        self.check_summary(batch, layout, align, capacity)
        self.check_rows(batch.tokens, self.x, layout, align)

    def experts(self, batch, layout, align=1):
        """The experts' output, with NaN in every row that combine must not read."""
        size = *batch.tokens.shape[:-1], self.case.hidden
        y = torch.full(size, torch.nan, dtype=self.case.dtype, device=self.x.device)
        index, tokens = self.positions(layout, align)
        factor = gain(self.rank) if layout == "rank" else gain(self.local[self.expert_of_row, None])
        y[index] = (self.x[tokens].float() * factor).to(y.dtype)
        return spread(y) if self.case.strided else y

    def gained(self, batch, layout):
        """The same experts run on the batch itself, with no host sync. Rows are not aligned."""
        tokens = batch.tokens
        if layout == "rank" or not len(self.local):
            factor = gain(self.rank)
        elif layout == "batched":
            factor = gain(self.local[:, None, None])
        else:
            rows = torch.arange(len(tokens), device=tokens.device)
            factor = gain(self.local[0] + torch.bucketize(rows, batch.offsets, right=True)[:, None])
        return (tokens.float() * factor).to(tokens.dtype)

    def terms(self, layout):
        """float64 `[T, terms, H]`: what is summed for each of this rank's tokens."""
        x, ids = self.x[self.mine, None].float(), self.ids[self.mine]
        if layout == "rank":
            weights = torch.stack([torch.isin(ids, held).any(1) for held in self.held], dim=1)
            factor = x.new_tensor([gain(rank) for rank in range(len(self.held))])[None]
        else:
            weights = (ids >= 0) * (self.weights[self.mine] if self.case.weighted else 1)
            factor = gain(ids)
        return (x * factor[:, :, None]).to(self.case.dtype).double() * weights[:, :, None]

    def check_sum(self, out, layout):
        terms, info = self.terms(layout), torch.finfo(self.case.dtype)
        assert out.shape == (len(terms), self.case.hidden) and out.dtype == self.case.dtype
        # Half a step for each rounding, and float32's error at each addition.
        slack = info.eps * self.case.roundings / 2 + 2**-23 * terms.shape[1]
        limit = terms.abs().sum(1) * slack + terms.any(1) * info.tiny
        wrong = ~((out - terms.sum(1)).abs() <= limit)
        assert not wrong.any(), f"{int(wrong.sum())} wrong, first at {wrong.nonzero()[0].tolist()}"
