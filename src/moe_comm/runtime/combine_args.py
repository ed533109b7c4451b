"""The checked arguments of a combine."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from moe_comm.formats.maps import RecvMaps
from moe_comm.plan import Plan
from moe_comm.runtime.args import ABSENT, CallArgs, Shapes, autocast
from moe_comm.runtime.zero_copy import results_row
from moe_comm.transports.context import RankContext
from moe_comm.utils import checks, private_api
from moe_comm.utils.symbolic import describe


class Follows(NamedTuple):
    """How to read the counters of a GEMM that is still writing `y`. See `GemmSignals`."""

    block_rows: int
    threshold: int
    sms: int  # That it leaves free.


class CombineMode(NamedTuple):
    """How the adapter and the backward passes depart from the plan's weighted sum."""

    weighted: bool = True  # False leaves the plan's weights out.
    # Each row travels as it is, and its owner adds in slot order and rounds once. Not for the
    # rank layout, and only where the transport has `by_slot`.
    by_slot: bool = False
    scale: float = 1.0  # The weight of every row that has no other.
    any_width: bool = False  # `y` may have any width and dtype that fit the heap's rows.
    per_token: bool = False  # `y` has a row for each received token, which is sent as it is.
    follows: Follows | None = None  # With `signals`.


_PLAIN = CombineMode()


class CombineArgs(CallArgs):
    """`Dispatcher.combine` describes the parameters up to `out`. The rest are checked already.

    Args:
        biases: Up to two of `[T, H]`, with which a sum begins.
        slots: Ids and weights `[T, K]` for `match_slots`, by slot or with zero-copy.
        entries: In place of `RecvMaps.rows` and `RecvMaps.weights`.
        signals: Those counters, `[L, blocks]`. The rows go by slot, and are aligned to 16 bytes.
    """

    INPUTS: ClassVar = {
        **dict.fromkeys(("out", "bias", "second_bias", "slot_ids", "slot_weights"), "num_tokens"),
        **{"y": "y_rows", "row_map": "room", "row_weights": "room", "signals": "experts"},
    }
    bias: Tensor | None = None
    second_bias: Tensor | None = None
    out = slot_ids = slot_weights = row_map = row_weights = ABSENT
    signals = unsent = ABSENT  # The second is int32 memory for `unsent_maps`.
    matched = ABSENT  # int32 [2 T, K], for `matched_slots`.
    first_row = 0  # Where `y` begins in the zero-copy region.

    def __init__(
        self,
        context: RankContext,
        region: Tensor,
        y: Tensor,
        plan: Plan,
        fp8: bool = False,
        zero_copy: bool = False,
        out: Tensor | None = None,
        mode: CombineMode = _PLAIN,
        biases: tuple[Tensor, ...] = (),
        slots: tuple[Tensor, Tensor] | None = None,
        entries: tuple[Tensor, Tensor] | None = None,
        signals: Tensor | None = None,
    ) -> None:
        CallArgs.__init__(self, context, plan)
        config, device = context.config, context.device
        if private_api.in_a_transform():
            checks.untransformed(y=y)
        if plan.weights is not None:
            checks.tensor("plan's topk_weights", plan.weights)
        rows: tuple[int, ...] = (self.room if mode.per_token else self.rows,)
        if plan.spec.layout == "batched" and not mode.per_token:
            rows = config.local_experts, self.rows
        width, dtype = (y.shape[-1], y.dtype) if mode.any_width else (config.hidden, config.dtype)
        self.y = checks.tensor("y", autocast(dtype, y), (*rows, width), (dtype,), device)
        if fp8 is not False or zero_copy is not False:
            checks.choice("fp8", fp8, (False, True))
            checks.choice("zero_copy", zero_copy, (False, True))
            if fp8 and zero_copy:
                raise ValueError(
                    "fp8=True casts a copy, and zero_copy=True makes none. Choose one."
                )
        self.fp8, self.zero_copy, self.mode = fp8, zero_copy, mode
        if out is not None:
            self.out = out = checks.output("out", out, (self.num_tokens, width), dtype, device)
        if zero_copy and self.y.numel():
            self.first_row = results_row(self.y, plan, region)
        self.bias, self.second_bias = (*biases, None, None)[:2]
        if slots is not None:
            self.slot_ids, self.slot_weights = slots
        if signals is not None:
            self.signals, self.experts = signals, config.local_experts
        if entries is not None:
            self.row_map, self.row_weights = entries
        if out is not None:
            if zero_copy and checks.overlap(self.y, out):
                raise ValueError(
                    "out overlaps y, which other ranks read in place with zero_copy=True. Pass "
                    "another out, or none."
                )
            self.write_into(out)
        plain = out is None and not biases and slots is None and entries is None
        tensors = describe(self.y) if plain else (*self.describe_inputs(),)  # Saves decode 1 µs.
        self.small = self.fixed and self.num_tokens <= config.most_direct_tokens
        if self.fixed and self.num_tokens <= context.ll_tokens and signals is None:
            if zero_copy:  # It would push a row for each slot, and a warp takes those in turn.
                few = plan.spec.layout == "rank" or config.ranks >= config.top_k
                self.tiny = few and context.ll_saves_trips
            else:  # One launch reads `y` and writes `out`.
                self.tiny = out is None or not checks.overlap(self.y, out)
        size = self.small + self.tiny
        self.key = mode, self.plan_layout, self.fixed, size, fp8, zero_copy, width, tensors
        self.new = self.shapes()

    def can_chain(self) -> bool:
        return not self.small and self.signals is None

    def result(self) -> Tensor:
        self.finish()
        return self.out

    def shapes(self) -> Shapes:
        width, dtype = self.y.shape[-1], self.y.dtype
        new: Shapes = {} if self.written else {"out": ((self.num_tokens, width), (width, 1), dtype)}
        if self.slot_ids is not None:
            top_k = self.plan_layout.config.top_k
            new["matched"] = (2 * self.num_tokens, top_k), (top_k, 1), torch.int32
        if self.signals is not None:
            new["unsent"] = (self.plan_layout.map_words(self.room, 1),), (1,), torch.int32
        return new

    def unsent_maps(self) -> RecvMaps:
        """The plan's, with only the rows that were not pushed while the GEMM ran."""
        left = self.plan_layout.recv_maps(self.unsent, 0, self.room, 1)
        return self.recv_maps()._replace(num_valid=left.num_valid, rows=left.rows, slots=left.slots)

    def matched_slots(self) -> tuple[Tensor, Tensor]:
        """The ranks and the weights that `match_slots` writes."""
        tokens = self.num_tokens
        return self.matched[0:tokens], self.matched[tokens : 2 * tokens].view(torch.float32)

    @property
    def y_rows(self) -> int:
        return self.room if self.mode.per_token else self.rows
