"""The interface between the orchestrator and a transport.

One round of a dispatch or a combine is a *leg*. The transport says where its bytes are to be
written, carries them, and says where they can be read; the orchestrator's kernels do the rest.
Places are given as `Rows`, so a transport is free to answer with a peer's heap, a relay's copy or
a receive buffer. Legs of one kind are received in the order in which they were sent.
"""

from abc import ABC, abstractmethod

from torch import Tensor

from moe_comm.context import Local
from moe_comm.plan import Outgoing, Plan, Unwrapped, Wrapped
from moe_comm.routing import Block, Mail
from moe_comm.rows import LINE, RowFormat, Rows, Span
from moe_comm.shape import Shape, round_up
from moe_comm.topology import Nodes
from moe_comm.transports.meter import Meter

WINDOW = 2  # Calls of each kind that may be sent and not yet received. Each has `waves` legs.


def row_room(shape: Shape) -> int:
    """The bytes that a row may take: plain, quantised with scales, or a float32 for each slot."""
    plain, quantised = shape.hidden * shape.dtype.itemsize, 2 * round_up(shape.hidden, 16)
    return round_up(max(plain, quantised, 4 * shape.top_k), LINE)


class DispatchLeg(ABC):
    outbox: Rows  # For this round's tokens, in order.
    block: Block  # For their routing, unless a plan is reused.
    hops: tuple[tuple[Wrapped, Unwrapped], ...] = ()  # What a new plan must keep, after `receive`.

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
    inboxes: Rows  # For the result of each of the plan's incoming tokens.

    @abstractmethod
    def send(self) -> None: ...

    @abstractmethod
    def receive(self) -> Rows:
        """Waits for every rank. Each token has S rows, to be read before any other call."""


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

    @abstractmethod
    def dispatch_leg(
        self, form: RowFormat, tokens: int, round_: int, fixed: bool, plan: Plan | None
    ) -> DispatchLeg:
        """With `fixed` the leg must not sync with the host. `plan` is the one reused, if any."""

    @abstractmethod
    def combine_leg(self, form: RowFormat, plan: Plan, round_: int) -> CombineLeg: ...

    @abstractmethod
    def move(self, src: Rows, dst: Rows, span: Span, fan: int) -> None:
        """The `permute` stage, for rows that cross between ranks."""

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
