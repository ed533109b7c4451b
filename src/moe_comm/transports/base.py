"""The interface between the orchestrator and a transport.

A *transfer* is one round of a dispatch or a combine. It says where its bytes are to be written,
carries them, and says where they can be read; the orchestrator's kernels do the rest. Places are
given as `Rows`, so a transport may answer with a peer's heap, a relay's copy or a receive buffer.
Transfers of one kind are received in the order in which they were sent.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from moe_comm.cluster.topology import Nodes
from moe_comm.formats.config import EPConfig
from moe_comm.formats.link import Link
from moe_comm.formats.plan_buffer import PlanView
from moe_comm.formats.routing import RecvRouting, SendRouting
from moe_comm.formats.rows import RowFormat, Rows, Span, Terms
from moe_comm.transports.context import RankContext
from moe_comm.transports.meter import Meter

WINDOW = 2  # Calls of each kind that may be sent and not yet received.


class Stamp(NamedTuple):
    """What a kernel needs to tell calls apart, with one of the two places of a serial number."""

    tag: int
    serial: Tensor | None = None  # The `serial_words` of the plan which the call follows.
    new_serial: Tensor | None = None  # Those of a new plan, whose number the wait writes.
    global_scale: Tensor | None = None  # Like that number, it joins the tag.


class Message(NamedTuple):
    """What a transfer carries."""

    form: RowFormat
    tag: int
    view: PlanView  # Whenever the transfer is used, `view.round` is its round.
    by_slot: bool = False  # Whether a combine sends a row for each slot.
    nvfp4: bool = False  # Whether a dispatch casts to it, and so has a global scale, if only of 1.

    def stamp(self, routed: bool) -> Stamp:
        words, scale = self.view.serial_words(), self.view.global_scale
        return (
            Stamp(self.tag, None, words, scale) if routed else Stamp(self.tag, words, None, scale)
        )


class Transfer(ABC):
    def barrier(self) -> None:  # noqa: B027
        """Orders the stream after the peers' last use of the memory that this transfer writes."""

    @abstractmethod
    def send(self) -> None: ...

    @abstractmethod
    def wait(self) -> None:
        """Orders the stream after every rank's message."""

    def send_and_wait(self) -> None:
        self.send()
        self.wait()

    @abstractmethod
    def rows(self) -> Rows:
        """Where the received rows are, until the next `wait`.

        A dispatch has one for each received token. A combine has S for each of this rank's
        tokens, or K if it is by slot.
        """


class DispatchTransfer(Transfer):
    outbox: Rows  # Takes this round's tokens, in order,
    block: SendRouting  # and this their routing, unless a plan is reused.
    received: RecvRouting  # The other ranks' routing, after `wait`.

    def keep_routing(self) -> None:
        """Writes what the transport keeps in a new plan. It follows `wait`."""

    def notify(self) -> RecvRouting:
        """Exchanges the routing ahead of the rows. Only for a transport that `notifies`."""
        raise NotImplementedError


class CombineTransfer(Transfer):
    inboxes: Rows  # Takes the result for each received token; by slot, see `scatter_by_topk`.


class Transport(ABC):
    name: str
    context: RankContext  # The dispatcher's, with the transport's choice of pipeline depth.
    heap_bytes: int
    capturable: bool  # In a CUDA graph.
    expert_rows: Tensor  # [zero_copy_rows, H]: for zero-copy batches and their results.
    # For owners that read and write `expert_rows` in place: int64 [R], the lines to each rank's.
    peer_lines: Tensor | None = None
    waited_ns: Tensor | None = None  # int64 [2, R], where the wait can be told apart by peer.
    meter: Meter | None = None
    link: Link | None = None  # None if its rows never leave the GPU's memory, or that is not known.
    least_sms = 1  # That its kernels need at one time.
    nodes: Nodes | None = None  # Where the transport knows them.
    silent: Tensor  # int64 [R]: nonzero for a rank that is no longer waited for.
    by_slot = True  # Whether a combine can send a row for each slot.
    notifies = False  # Whether its dispatches have `notify`.
    has_barriers = False  # Whether its transfers have `barrier`.
    chains = False  # Whether `chained` merges launches.
    keeps_splits = False  # Whether it needs `PlanView.splits`.
    has_launch_plans = False  # Whether its transfers only launch kernels.
    extension: Any = None  # The module that plays launch plans.

    @abstractmethod
    def dispatch(self, message: Message, routed: bool) -> DispatchTransfer:
        """`routed` says that routing travels too, for a new plan."""

    @abstractmethod
    def combine(self, message: Message) -> CombineTransfer: ...

    @abstractmethod
    def holds(self, config: EPConfig, by_slot: bool) -> bool:
        """Whether a round of another config fits in this transport's memory."""

    @abstractmethod
    def set_config(self, context: RankContext) -> None:
        """Sets `context`, and all that depends on its config."""

    def with_config(self, context: RankContext) -> "Transport":
        """A copy for a config that it `holds`. The two share memory and one order of messages."""
        other = copy.copy(self)
        other.set_config(context)
        return other

    def tensors(self) -> Iterable[Tensor]:
        """Those of its own tensors that a launch plan may point into."""
        return ()

    @abstractmethod
    def spare_memory(self) -> Tensor:
        """uint8 memory that holds nothing of value while no rank has a call in flight."""

    def messages_begun(self) -> int | None:
        """A count that rises before a peer sees anything of a message. None if it keeps none."""
        return None

    def capture_id(self) -> int:
        """Names the graph capture that the current stream is in, if it `has_barriers`; else 0."""
        return 0

    def leave(self) -> None:  # noqa: B027
        """Tells the other ranks, if it can, not to wait for any more messages from this one."""

    def rejoin(self) -> None:  # noqa: B027
        """Skips the messages that other ranks exchanged while they had this one masked."""

    def copy(self, src: Rows, dst: Rows, span: Span, fan: int) -> None:
        """The `permute` kernel, or a quicker one for rows that cross between ranks."""
        self.context.kernels.permute(src, dst, span, fan, self.context.limits)

    def reduce(self, src: Rows, dst: Rows, span: Span, fan: int, terms: Terms) -> None:
        """The `reduce` kernel, likewise."""
        self.context.kernels.reduce(src, dst, span, fan, terms, self.context.limits)

    def push_others(self, src: Rows, dst: Rows, span: Span) -> bool:
        """Like `copy`, but leaves this rank's own rows in `src`, for `reduce` to read there.

        If it cannot do so, it does nothing and returns False.
        """
        return False

    def chained(self) -> AbstractContextManager[None]:
        """A scope whose launches keep their SMs from one to the next, as far as they can."""
        return nullcontext()

    def count(self, rows: Rows, span: Span) -> None:
        """Adds the rows that a stage has read from or written to other ranks to the traffic."""
        if self.meter is not None:
            self.meter.add(rows, span)

    def wait_for_readers(self) -> None:  # noqa: B027
        """Orders the stream after every peer's reading of `expert_rows`."""

    @abstractmethod
    def close(self) -> None:
        """Gives up the memory. It involves no other rank; the caller has drained the GPU."""
