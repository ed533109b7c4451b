"""The interface between the orchestrator and a transport.

One round of a dispatch or a combine is a *leg*. The transport says where its bytes are to be
written, carries them, and says where they can be read; the orchestrator's kernels do the rest.
Places are given as `Rows`, so a transport is free to answer with a peer's heap, a relay's copy or
a receive buffer. Legs of one kind are received in the order in which they were sent.
"""

import copy
from abc import ABC, abstractmethod
from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from moe_comm.context import Local
from moe_comm.plan import Hop, Outgoing, Plan
from moe_comm.routing import Block, Mail
from moe_comm.rows import LINE, RowFormat, Rows, Span, Terms
from moe_comm.shape import Shape, round_up
from moe_comm.topology import Nodes
from moe_comm.transports.meter import Meter

WINDOW = 2  # Calls of each kind that may be sent and not yet received. Each has `waves` legs.


def row_room(shape: Shape) -> int:
    """The bytes that a row may take: plain, quantised with scales, or a float32 for each slot."""
    plain, quantised = shape.hidden * shape.dtype.itemsize, 2 * round_up(shape.hidden, 16)
    return round_up(max(plain, quantised, 4 * shape.top_k), LINE)


class Message(NamedTuple):
    """What a leg carries."""

    form: RowFormat
    tag: int
    round: int
    plan: Plan | None  # None until the host has learnt a new one's sizes.
    fixed: bool  # If so, the leg must not sync with the GPU.


class DispatchLeg(ABC):
    outbox: Rows  # For this round's tokens, in order.
    block: Block  # For their routing, unless a plan is reused.
    hops: tuple[Hop, ...] = ()  # What a new plan must keep, after `receive`.

    def preview(self) -> Mail | None:
        """Waits for every rank's `block` ahead of the rows, if the transport can do so cheaply."""
        return None

    @abstractmethod
    def send(self, outgoing: Outgoing) -> None:
        """`outgoing` is filled in as far as this round."""

    @abstractmethod
    def receive(self) -> Mail | None:
        """Waits for every rank. There may be no mail when a plan is reused."""

    @abstractmethod
    def rows(self, plan: Plan) -> Rows:
        """The row of each of the plan's incoming tokens, until the next `receive`."""


class CombineLeg(ABC):
    inboxes: Rows  # For the result of each of the plan's incoming tokens; by slot, see `spread`.

    @abstractmethod
    def send(self) -> None: ...

    @abstractmethod
    def receive(self) -> Rows:
        """Waits for every rank. A token has S rows, or K by slot, to be read before any call."""


class Transport(ABC):
    name: str
    local: Local  # The dispatcher's, with the transport's choice of waves.
    heap_bytes: int
    capturable: bool  # In a CUDA graph.
    expert_rows: Tensor  # [zero_copy_rows, H]: where experts write for a zero-copy combine.
    # For owners that read `expert_rows` in place: int64 [R], the lines to each rank's copy.
    peer_lines: Tensor | None = None
    waited_ns: Tensor | None = None  # int64 [2, R], where the wait can be told apart by peer.
    meter: Meter | None = None
    nodes: Nodes | None = None  # Where the transport knows them.
    silent: Tensor  # int64 [R]: nonzero for a rank that is no longer waited for.
    by_slot = True  # Whether it carries combines whose tag says so.
    native: ModuleType | None = None  # The extension, if calls can be taped.
    # Whether legs keep nothing in a plan and need none of its sizes, and have a `preview`.
    plain_legs = False

    @abstractmethod
    def dispatch_leg(self, message: Message, tokens: int, routed: bool) -> DispatchLeg:
        """`routed` says that routing travels too, for a new plan."""

    @abstractmethod
    def combine_leg(self, message: Message) -> CombineLeg: ...

    @abstractmethod
    def holds(self, shape: Shape, by_slot: bool) -> bool:
        """Whether a round of another shape fits in this transport's memory."""

    @abstractmethod
    def take_shape(self, local: Local) -> None:
        """Sets `local`, and all that depends on its shape."""

    def reshaped(self, local: Local) -> "Transport":
        """A twin for a shape that it holds. The two share memory and one order of messages."""
        twin = copy.copy(self)
        twin.take_shape(local)
        return twin

    @abstractmethod
    def spare_memory(self) -> Tensor:
        """uint8 memory that holds nothing of value while no rank has a call in flight."""

    def leave(self) -> None:  # noqa: B027
        """Tells the other ranks, if it can, not to wait for any more messages from this one."""

    def rejoin(self) -> None:  # noqa: B027
        """Skips the messages that other ranks exchanged while they had this one masked."""

    @abstractmethod
    def move(self, src: Rows, dst: Rows, span: Span, fan: int) -> None:
        """The `permute` stage, for rows that cross between ranks."""

    def add(self, src: Rows, dst: Rows, span: Span, fan: int, terms: Terms) -> None:
        """The `reduce` stage, likewise."""
        self.local.kernels.reduce(src, dst, span, fan, terms, self.local.target)

    def push_others(self, src: Rows, dst: Rows, span: Span) -> bool:
        """Like `move`, but this rank's own rows stay in `src`, for `add` to read there.

        If it cannot do so, it does nothing and returns False.
        """
        return False

    def count(self, rows: Rows, span: Span) -> None:
        """Is told of the rows that a stage has read from or written to places that a leg gave."""
        if self.meter is not None:
            self.meter.add(rows, span)

    def flush(self) -> None:  # noqa: B027
        """Starts any send that was held back to share a launch with its receive."""

    def await_readers(self) -> None:  # noqa: B027
        """Orders the stream after every peer's reading of `expert_rows`."""

    @abstractmethod
    def close(self) -> None:
        """Gives up the memory. It involves no other rank; the caller has drained the GPU."""
