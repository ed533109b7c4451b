"""The cost model that cuts a pass into waves, and chooses the SMs for its transfers.

The first waves run beside the rest of the dispatch, and the last beside the start of the combine.
Those in between have the whole GPU. Times are in microseconds.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from moe_comm.formats.config import ceil_div
from moe_comm.formats.link import Link
from moe_comm.formats.waves import MOST_CUTS, TILE_COLUMNS, TILE_ROWS

# Measured on an H200. Rates are bytes a microsecond.
_MEMORY_RATE = 4e6
_COPY_RATE = 31e3  # Of a batch's rows, for one SM beside GEMMs that are at the power limit.
_SUM_RATE = 50e3  # The same for the rows that an owner adds up.
_MAP_TIME = 0.06  # For one SM to route, place and sort a row.
_ROUND_TIME = 25.0  # The small kernels of a round.
_WAVE_TIME = 12.0  # The launches of a wave, and the start and end of its GEMMs.
_HOST_TIME = 50.0  # To launch a wave and its pull.
# Waves that the GPU waits for cost more than they hide. So a pass that is short enough for a slow
# host to hold it up is planned for one.
_SHORT_PASS, _SLOW_HOST_TIME = 5000.0, 100.0

_SMS: tuple[int, ...] = 2, 3, 4, 6, 8, 12, 14, 16, 18, 24
_FOR_RELAYS = 2, 4, 8, 16, 24
_FOR_ROUNDS = 8  # SMs that are worth trying on any link, if packs and owners' sums run on them too.
_WORTHWHILE = 0.98  # Of the time that the pass takes in turn.


class Machine(NamedTuple):
    """
    Attributes:
        flops: A microsecond, for one SM in moe_comm's GEMMs.
        handicap: Their time over that of the GEMMs which a pass without waves has.
        transfer_sms: The caller's limit, if there is one.
    """

    sms: int
    flops: float
    handicap: float
    transfer_sms: int | None
    link: Link


class Work(NamedTuple):
    """One pass on one rank.

    Attributes:
        received, sent: Tokens.
        filled: How many of the rounds those fill.
        pulled_bytes, pushed_bytes: Of a row. Zero if there is no such call.
        again_bytes: Of a row of a second dispatch, which follows the first.
        fetched_bytes: Of the replicas, which arrive after the batch.
        returned_bytes: Of their gradients, which leave after the combine.
        in_waves: The `(in, out)` of an expert's matrix, for each GEMM of a wave.
        afterwards: The same for the GEMMs that follow the last wave.
        activation_bytes: Read and written for a row, by a kernel between a wave's GEMMs.
        once: Whether a pull writes each token once, and not once for each row.
        routes: Whether its dispatch makes a plan.
        eager: Whether it has no fixed size, and so cannot be replayed from a graph.
    """

    experts: int
    rows: int
    received: int
    sent: int
    rounds: int
    filled: float
    itemsize: int
    pulled_bytes: int
    pushed_bytes: int
    again_bytes: int
    fetched_bytes: int
    returned_bytes: int
    in_waves: tuple[tuple[int, int], ...]
    afterwards: tuple[tuple[int, int], ...]
    activation_bytes: int = 0
    once: bool = True
    routes: bool = True
    eager: bool = True


class Part(NamedTuple):
    """The cuts of a round, or of a batch that is not ordered by round. See `Cuts`."""

    pulled: tuple[int, ...] = ()
    pushed: tuple[int, ...] = ()

    @property
    def waves(self) -> int:
        return len(self.pulled) + len(self.pushed) + 1


class Schedule(NamedTuple):
    """
    Attributes:
        sms: For the transfers that run beside GEMMs.
        alone: The waves, numbered through all parts, that have the whole GPU.
        beside: How many of the GEMMs `afterwards` leave those SMs free.
    """

    sms: int
    parts: tuple[Part, ...]
    alone: range
    beside: int

    @property
    def by_round(self) -> bool:
        return len(self.parts) > 1

    @property
    def shares(self) -> tuple[int, ...]:
        return tuple(share for part in self.parts for cuts in part for share in cuts)


def _across(matrix: tuple[int, int]) -> int:
    return ceil_div(matrix[1], TILE_COLUMNS)


class _Transfers:
    """The times of a dispatch or a combine. A `share` is a part of the batch."""

    def __init__(self, machine: Machine, work: Work, row_bytes: int, combines: bool) -> None:
        self._machine, self._work, self._row_bytes = machine, work, row_bytes
        self._copied = work.received if work.once and not combines else work.rows
        self._own, self._own_rate = (
            (work.received, _SUM_RATE) if combines else (work.sent, _COPY_RATE)
        )
        self._maps = work.rows * _MAP_TIME * (work.routes and not combines)

    def rows(self, share: float, experts: int, sms: int) -> float:
        """To pull or push the tokens of a part's outermost experts, with all of their rows."""
        work, link = self._work, self._machine.link
        tokens = 1 - (1 - experts / work.experts) ** max(work.rows / work.received, 1)
        each = max(
            work.received / link.rate,
            self._copied / (sms * _COPY_RATE),
            (work.received + self._copied) / _MEMORY_RATE,
        )
        return share * tokens * each * self._row_bytes

    def rest(self, share: float, rounds: int, sms: int) -> float:
        """The owner's pack or sum, the network, the maps and the flags."""
        link, size = self._machine.link, share * self._row_bytes
        own = (self._own + link.relayed * self._work.sent) * size
        own /= min(link.heap_rate, sms * self._own_rate, _MEMORY_RATE)
        small = share * self._maps / sms + rounds * _ROUND_TIME
        return own + self._work.sent * size / link.network_rate + small * bool(self._row_bytes)


class Model:
    """The time of a pass. With `by_round` each round is a part, and otherwise the whole batch."""

    def __init__(self, machine: Machine, work: Work, by_round: bool) -> None:
        self.machine, self.work = machine, work
        filled = [min(max(work.filled - n, 0), 1) / work.filled for n in range(work.rounds)]
        self._shares, self._rounds = (filled, 1) if by_round else ([1.0], work.rounds)
        self._dispatch = _Transfers(machine, work, work.pulled_bytes, False)
        self._again = _Transfers(machine, work, work.again_bytes, False)
        self._combine = _Transfers(machine, work, work.pushed_bytes, True)
        # A backward pass ends with a small combine, of the router's weights' gradients.
        self._of_weights = 1.5 * _ROUND_TIME * work.rounds * (not work.routes)
        self._all_sms = machine.transfer_sms or machine.sms
        tiles = [2 * TILE_ROWS * TILE_COLUMNS * depth / machine.flops for depth, _ in work.in_waves]
        # A wave is cut to suit the longest tiles. The other GEMM ends half a tile late.
        self._tiles, self._wave = sum(tiles), _WAVE_TIME + (sum(tiles) - max(tiles)) / 2
        short = work.eager and self.in_turn() < _SHORT_PASS
        self._host_time = _SLOW_HOST_TIME if short else _HOST_TIME

    def _gemms(self, matrices: tuple[tuple[int, int], ...], share: float, reserved: int) -> float:
        """For one expert."""
        work, size = self.work, sum(map(math.prod, matrices)) * (share > 0)
        rows = share * work.rows / work.experts + TILE_ROWS / 2
        products = 2 * rows * size / (self.machine.flops * (self.machine.sms - reserved))
        return max(products, size * work.itemsize / _MEMORY_RATE)

    def _expert(self, share: float, reserved: int) -> float:
        """Its time within a wave."""
        work = self.work
        between = share * work.rows / work.experts * work.activation_bytes / _MEMORY_RATE
        return self._gemms(work.in_waves, share, reserved) + between

    def _afterwards(self, reserved: int) -> list[float]:
        work = self.work
        blocks, times = self.machine.sms - reserved, list[float]()
        for sizes in work.afterwards:
            # These tiles are few and long, so blocks idle through much of the last turn.
            turns = work.experts * ceil_div(sizes[0], TILE_ROWS) * _across(sizes) / blocks
            times.append(
                work.experts * self._gemms((sizes,), 1, reserved) * math.ceil(turns) / turns
            )
        return times

    def _whole_turns(self, experts: float, share: float, reserved: int) -> float:
        """How much of so many experts a wave takes, once `cut_waves` has rounded it down."""
        height = share * self.work.rows / self.work.experts / TILE_ROWS + 0.5
        turn = (self.machine.sms - reserved) / min(map(_across, self.work.in_waves)) / height
        return experts // turn * turn or experts

    def _sizes(self, share: float, part: Part, sms: int) -> list[float]:
        """The experts in each of a part's waves."""
        experts = self.work.experts

        def outermost(cuts: Iterable[int]) -> list[float]:
            sizes = list[float]()
            for cut in cuts:
                sizes.append(self._whole_turns(cut - sum(sizes), share, sms))
            return sizes

        front, back = outermost(part.pulled), outermost(experts - c for c in part.pushed[::-1])
        return [*front, experts - sum(front) - sum(back), *back[::-1]]

    def _whole(self, call: _Transfers, sms: int) -> float:
        return call.rows(1, self.work.experts, sms) + call.rest(1, self.work.rounds, sms)

    def _replicas(self, size: int, sms: int) -> float:
        """To pack and pull so many bytes of weights."""
        link, rate = self.machine.link, min(sms * _COPY_RATE, _MEMORY_RATE / 2)
        return size / rate + size / min(rate, link.rate) + 2 * _ROUND_TIME * (size > 0)

    def transfers(self) -> float:
        """All of them, with nothing beside them."""
        calls = self._dispatch, self._again, self._combine
        replicas = self._replicas(self.work.fetched_bytes + self.work.returned_bytes, self._all_sms)
        return sum(self._whole(call, self._all_sms) for call in calls) + replicas + self._of_weights

    def in_turn(self) -> float:
        """Without waves."""
        gemms = self.work.experts * self._expert(1, 0) + sum(self._afterwards(0))
        return self.transfers() + gemms / self.machine.handicap + self._tiles / 2 + _WAVE_TIME

    def _cut(
        self,
        call: _Transfers,
        shares: list[float],
        sms: int,
        sizes: range,
        clock: float,
        more: float,
    ) -> tuple[list[int], int]:
        """Makes each wave as large as has arrived when the one before ends, until all has.

        Returns the cuts, and the end of the last such wave, in experts through all parts. A wave
        has at least `sizes.start`, and no cut lies beyond `sizes.stop`. The transfers go on for
        `more` after the batch. A combine is the same backwards in time, in which the GEMMs that
        follow it take until `clock`.
        """
        experts, total = self.work.experts, len(shares) * self.work.experts
        rests = [call.rest(share, self._rounds, sms) for share in shares]
        wholes = (rest + call.rows(s, experts, sms) for rest, s in zip(rests, shares, strict=True))
        starts = [0.0, *accumulate(wholes)]

        def arrival(end: int) -> float:
            part, last = divmod(end - 1, experts)
            return starts[part] + rests[part] + call.rows(shares[part], last + 1, sms)

        cuts, done, computed = list[int](), 0, 0.0
        while clock < starts[-1] + more:
            part_end = done - done % experts + experts
            each = self._expert(share := shares[done // experts], sms)
            arrived = bisect_right(range(1, total + 1), clock, key=arrival)
            enough = done + math.ceil((starts[-1] + more - clock) / each) if each else total
            end = max(min(arrived, enough), done + sizes.start if each else total)
            may_cut = end < part_end and done < sizes.stop and len(cuts) < MOST_CUTS
            end = min(end, sizes.stop) if may_cut else part_end
            if end == total:
                break
            cuts += [end] * (end < part_end)
            size = (
                self._whole_turns(end - computed, share, sms) if end < part_end else end - computed
            )
            clock = max(clock, arrival(end)) + each * size + self._wave
            done, computed = end, computed + size
        return cuts, done

    def schedule(self, sms: int, first: int, beside: int) -> Schedule:
        """The outermost waves have at least `first` experts."""
        work, shares = self.work, self._shares
        experts, total = work.experts, len(shares) * work.experts
        later = sum(self._afterwards(sms)[:beside]) - self._whole(self._again, sms)
        later = max(later - self._of_weights - self._replicas(work.returned_bytes, sms), 0)
        back, reach = self._cut(
            self._combine, shares[::-1], sms, range(first, total // 2), later, 0
        )
        pushed, fetch = [total - cut for cut in back[::-1]], self._replicas(work.fetched_bytes, sms)
        sizes = range(first, min(pushed, default=total))
        pulled, begin = self._cut(self._dispatch, shares, sms, sizes, 0, fetch)

        def within(part: int, cuts: list[int]) -> tuple[int, ...]:
            return tuple(cut % experts for cut in cuts if cut // experts == part)

        parts = tuple(Part(within(n, pulled), within(n, pushed)) for n in range(len(shares)))
        before, after = len(pulled) + begin // experts, len(back) + reach // experts
        waves = sum(part.waves for part in parts)
        return Schedule(sms, parts, range(before, max(waves - after, before)), beside)

    def _steps(
        self, call: _Transfers, share: float, cuts: list[int], sms: int, exposed: bool
    ) -> list[float]:
        """A part's pulls, or backwards its pushes. An `exposed` first one has the whole GPU."""
        ends = [0, *cuts, self.work.experts]
        times = [call.rows(share, b, sms) - call.rows(share, a, sms) for a, b in pairwise(ends)]
        if exposed:
            sms = self._all_sms
        times[0] = call.rows(share, ends[1], sms) + call.rest(share, self._rounds, sms)
        return times

    def time(self, schedule: Schedule) -> float:
        (sms, parts, alone, beside), experts = schedule, self.work.experts
        host_time = self._host_time
        link, arrivals, sizes = 0.0, list[float](), list[tuple[float, float]]()
        for number, (share, part) in enumerate(zip(self._shares, parts, strict=True)):
            for step in self._steps(self._dispatch, share, [*part.pulled], sms, not number):
                arrivals.append(link := max(link, (len(arrivals) - 1) * host_time) + step)
            arrivals += [link] * len(part.pushed)
            sizes += [(share, size) for size in self._sizes(share, part, sms)]
        link += self._replicas(self.work.fetched_bytes, sms)
        if self.work.fetched_bytes:
            arrivals[len(parts[0].pulled) :] = [link] * (len(arrivals) - len(parts[0].pulled))
        gpu, ends = len(parts) * self._tiles / 2, list[float]()
        for wave, (share, size) in enumerate(sizes):
            gemms = size * self._expert(share, sms * (wave not in alone))
            start = max(gpu, link if wave in alone else arrivals[wave], (wave + 2) * host_time)
            ends.append(gpu := start + max(gemms, self._tiles * (share > 0)) + self._wave)
        link = max(link, ends[alone[-1]] if alone else 0) + self._whole(self._again, sms)
        wave = 0
        for number, (share, part) in enumerate(zip(self._shares, parts, strict=True)):
            exposed, wave = number == len(parts) - 1 and not beside, wave + len(part.pulled)
            cuts = [experts - cut for cut in reversed(part.pushed)]
            for step in reversed(self._steps(self._combine, share, cuts, sms, exposed)):
                link, wave = max(link, ends[wave]) + step, wave + 1
        link += self._replicas(self.work.returned_bytes, sms) + self._of_weights
        gpu = max(gpu + sum(self._afterwards(sms)[:beside]), link)
        return gpu + sum(self._afterwards(0)[beside:])

    def _sms(self) -> list[int]:
        """The numbers of SMs to try. More than fill the link would hold up the GEMMs' loads."""
        machine, link, work = self.machine, self.machine.link, self.work
        if machine.transfer_sms:
            return [machine.transfer_sms]
        filling = link.rate * work.rows / work.received / _COPY_RATE
        most, sizes = max(filling, _FOR_ROUNDS * (work.rounds > 1)), _SMS
        if link.relayed:  # Those copies are bound by their SMs, whatever the link.
            most, sizes = math.inf, _FOR_RELAYS
        fitting = [n for n in sizes if n <= max(min(most, machine.sms / 4), _SMS[0])]
        return sorted({max(n, link.least_sms) for n in fitting[-6:]})

    def fastest(self) -> Schedule:
        experts = self.work.experts
        # The rounds of a batch that is one part are pulled before any of its rows can be used.
        firsts = {max(experts >> n, 1) for n in range(5)} if self._rounds == 1 else {experts}
        choices = product(self._sms(), sorted(firsts), range(len(self.work.afterwards) + 1))
        schedules = (self.schedule(*choice) for choice in choices)
        uncut = (s for s in schedules if self._rounds == 1 or s.parts == (Part(),))
        return min(uncut, key=self.time)


@lru_cache(1024)
def choose_schedule(machine: Machine, work: Work, by_round: bool, forced: bool) -> Schedule | None:
    """The fastest one, if it is `forced` or beats a pass without waves."""
    model = Model(machine, work, by_round)
    schedule = model.fastest()
    return schedule if forced or model.time(schedule) < _WORTHWHILE * model.in_turn() else None
