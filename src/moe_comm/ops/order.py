"""Keeps the compiler from dropping or reordering communication.

Inductor cannot lower an effectful operator whose sizes depend on data. So the operators that
communicate have no effect of their own. Each takes a ticket from one ordered effect, and hands a
result to another. A rank that is `alone` has nobody to keep in step with, and needs neither.
"""

from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from moe_comm.registry import library, operator


def _new_ticket(device: torch.device) -> Tensor:
    return torch.empty(0, device=device)


def _nothing(result: Tensor) -> None:
    pass


_ticket, _done = operator("ticket", _new_ticket, _new_ticket), operator("done", _nothing, _nothing)
library._register_effectful_op("moe_comm::ticket", EffectType.ORDERED)
library._register_effectful_op("moe_comm::done", EffectType.ORDERED)


def _in_checkpoint() -> bool:
    """Whether Dynamo is tracing a function that is under activation checkpointing."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer: Any = InstructionTranslator.current_tx().output.current_tracer
    while tracer is not None and "checkpoint" not in str(tracer.source_target):
        tracer = tracer.parent
    return tracer is not None


# What `torch.compiler.assume_constant_result` does, without its seconds of imports.
_in_checkpoint._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is_tracing(tensor: Tensor) -> bool:
    """A backward rule is traced on tensor subclasses, outside Dynamo."""
    return torch.compiler.is_dynamo_compiling() or type(tensor) not in (Tensor, torch.nn.Parameter)


def ticket(like: Tensor, alone: bool) -> Tensor | None:
    """A checkpointed call gets none, since an effect cannot be recomputed."""
    if (
        alone
        or not _is_tracing(like)
        or (torch.compiler.is_dynamo_compiling() and _in_checkpoint())
    ):
        return None
    return _ticket(like.device)


def done(result: Tensor, alone: bool) -> None:
    if not alone and _is_tracing(result):
        _done(result.detach())
