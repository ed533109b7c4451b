"""Round trips whose every value is checked on the GPU, so that the host can run ahead.

A row that is read before it has arrived holds an older step's values, and so does one that is
overwritten too soon. Random delays, and two calls in flight, give each of those its chance.
"""

import random
import time
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_comm import Batch, Dispatcher
from moe_comm.cluster.group import Group
from moe_comm.utils import private_api

LEAST_HIDDEN = 3  # Two seeds, and what follows from them.
_EXACT = 256  # Up to here, bfloat16 has every integer.
_METHODS = {"split": "_send", "async": "_async"}  # The endings of those that need a `wait`.
_BURST = 8  # Steps between two looks at the clock.
_MOST_DELAY = 5e-4  # Seconds.


class _Case(NamedTuple):
    form: str  # "whole", "split" with two calls in flight, "async" or "graph".
    layout: str  # Or "zero-copy", for both calls in the rank layout.


def zero_copy_rows(ranks: int, max_tokens: int) -> int:
    """For the batches and the results of two calls."""
    return 4 * ranks * max_tokens


def _pause(device: torch.device, seconds: float) -> None:
    if device.type == "cuda":
        private_api.spin(int(seconds * 1.5e9))
    else:
        time.sleep(seconds)


class _Traffic:
    def __init__(
        self,
        ep: Dispatcher,
        shape: dict[str, Any],
        id_dtype: torch.dtype,
        group: Group,
        decodes: bool,
    ) -> None:
        self._decodes = decodes
        self._ep, self._shape, self._id_dtype, self._ranks = ep, shape, id_dtype, group.size
        # Rows hold integers below it, so that their sums are exact.
        self._modulus = min(_EXACT // (2 * shape["top_k"]) + 1, 13)
        self._chance, self._shared_chance = random.Random(group.rank), random.Random(0)
        self._columns = torch.arange(shape["hidden"], dtype=torch.int32, device=ep.device)
        self._step = self._columns.new_zeros(())
        # Experts multiply by 1 on even ranks, and by 2 on odd ones.
        held = torch.tensor(group.gather(len(ep.local_experts)))
        self._gains = (1 + torch.repeat_interleave(held) % 2).to(ep.device)
        self._gain = 1 + group.rank % 2

    def _rows(self, seeds: Tensor, step: Tensor) -> Tensor:
        """Each begins with two seeds, from which and the step the rest follows."""
        rest = (seeds[..., :1] * self._columns + seeds[..., 1:] + step) % self._modulus
        return torch.cat([seeds, rest[..., 2:]], -1).to(self._shape["dtype"])

    def _delay(self) -> None:
        if self._chance.random() < 0.3:
            _pause(self._ep.device, self._chance.random() * _MOST_DELAY)

    def _options(self, case: _Case, number: int) -> dict[str, Any]:
        most, top_k = self._shape["max_tokens"], self._shape["top_k"]
        if case.layout == "zero-copy":
            first = number * zero_copy_rows(self._ranks, most) // 2
            return {"layout": "rank", "zero_copy": True, "first_row": first}
        mean = self._ranks * most * top_k / len(self._gains)  # For each expert.
        mean *= 1 if case.layout == "batched" else len(self._ep.local_experts)
        waits = case.form in ("whole", "async") and case.layout != "batched"
        return {"layout": case.layout, "capacity": None if waits else int(1.5 * mean) + 64}

    def _experts(self, batch: Batch, step: Tensor, wrong: Tensor) -> Tensor:
        rows, times = batch.tokens, torch.ones_like(self._step)
        numbers = torch.arange(rows.shape[-2], device=rows.device)
        if batch.topk_idx is not None:
            times = (batch.topk_idx >= 0).sum(1, keepdim=True)
            used = times[:, 0] > 0
            if batch.topk_weights is not None:
                times = batch.topk_weights.sum(1, keepdim=True).int()
        else:
            used = numbers < (batch.counts[:, None] if rows.dim() == 3 else batch.counts.sum())
        wrong += (used & (rows != self._rows(rows[..., :2].int(), step)).any(-1)).sum()
        return rows * (times * self._gain)

    def _tokens(self, case: _Case, number: int) -> int:
        """Sometimes every rank has one at most, since only then does the LL protocol run."""
        most = self._shape["max_tokens"]
        if case.form == "graph":
            return 1 if self._decodes and not number else most
        if self._decodes and self._shared_chance.random() < 0.3:
            return self._chance.choice((0, 1, 1))
        return self._chance.choice((0, 1, most // 3, most, most))

    def _round_trip(self, case: _Case, number: int, wrong: Tensor) -> Iterator[None]:
        """Pauses where another may take a turn. `wrong` counts rows, and sums."""
        ep, tokens, ending = self._ep, self._tokens(case, number), _METHODS.get(case.form, "")
        seeds = torch.randint(self._modulus, (tokens, 2), dtype=torch.int32, device=ep.device)
        x = self._rows(seeds, step := self._step.add_(1).clone())
        scores = torch.rand(tokens, len(self._gains), device=ep.device)
        ids, options = scores.topk(self._shape["top_k"]).indices, self._options(case, number)
        # The second trip has weights of 0 or 1.
        counted = scores[:, : ids.shape[1]] >= 0.25 * number
        routing = ids.to(self._id_dtype), counted.float() if number else None

        self._delay()
        call = getattr(ep, f"dispatch{ending}")(x, *routing, **options)
        yield
        self._delay()
        batch = call.wait() if ending else call
        y, zero_copy = self._experts(batch, step, wrong[0]), case.layout == "zero-copy"
        y = ep.combine_buffer(batch.plan).copy_(y) if zero_copy else y
        self._delay()
        call = getattr(ep, f"combine{ending}")(y, batch.plan, zero_copy=zero_copy)
        yield
        self._delay()
        out = call.wait() if ending else call
        wrong[1] += (out != x * (self._gains[ids] * counted).sum(1, keepdim=True)).any(1).sum()

    def stepper(self, case: _Case, wrong: Tensor) -> Callable[[], None]:
        """A function that makes two round trips."""

        def step() -> None:
            trips = [self._round_trip(case, number, wrong) for number in range(2)]
            turns = (
                trips * 3 if case.form == "split" else [trip for trip in trips for _ in range(3)]
            )
            for trip in turns:
                next(trip, None)

        def replay() -> None:
            self._delay()
            graph.replay()

        step()  # It compiles the kernels.
        if case.form != "graph":
            return step
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        return replay


@torch.no_grad()
def run(
    ep: Dispatcher,
    shape: dict[str, Any],
    id_dtype: torch.dtype,
    decodes: bool,
    limits_sms: bool,
    seconds: float,
) -> list[Any]:
    """Collective. For each case, returns the ranks that saw wrong rows or sums, with counts."""
    group = Group(None)
    forms = ["whole", "split", *["async"] * limits_sms]  # Those are chained under `num_sms`.
    forms += ["graph"] * (ep.transport == "nvshmem" and ep.device.type == "cuda")
    layouts = "expert", "rank", "batched", *["zero-copy"] * decodes
    traffic, results = _Traffic(ep, shape, id_dtype, group, decodes), []
    cases = [*product(forms, layouts)]
    for case in map(_Case._make, cases):
        wrong, trips = torch.zeros(2, dtype=torch.int64, device=ep.device), 2
        step, end = traffic.stepper(case, wrong), time.monotonic() + seconds / len(cases)
        while trips == 2 or not any(group.gather(time.monotonic() > end)):
            for _ in range(_BURST):
                step()
            ep.check()
            trips += 2 * _BURST
        found: dict[str, Any] = {
            "max_tokens": shape["max_tokens"],
            **case._asdict(),
            "round_trips": trips,
        }
        by_rank = zip(*group.gather(wrong.tolist()), strict=True)
        for name, counts in zip(("wrong_rows", "wrong_sums"), by_rank, strict=True):
            found[name] = {rank: count for rank, count in enumerate(counts) if count}
        results.append(found)
    return results
