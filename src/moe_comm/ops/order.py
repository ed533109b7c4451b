"""Keeps the compiler from dropping or reordering communication.

Inductor cannot lower an effectful operator whose sizes depend on data. So an operator that
communicates has no effect of its own. It takes the result of one ordered effect, `begin`, and hands
a result to another, `end`. A rank that is `alone` in its group needs neither.

An effect cannot be recomputed, so a call under activation checkpointing has only its data to hold
it in place. There `begin` gives it a number instead, its place in the traced program, which joins
its messages' tags. Ranks whose compilers order such calls differently then raise.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from moe_comm.formats import tags
from moe_comm.ops.define import library, operator
from moe_comm.runtime.engine import Engine
from moe_comm.utils import private_api

R = TypeVar("R", bound=Tensor | Sequence[Tensor])


def _empty(device: torch.device) -> Tensor:
    return torch.empty(0, device=device)


def _nothing(result: Tensor) -> None:
    pass


_begin, _end = operator("order_begin", _empty, _empty), operator("order_end", _nothing, _nothing)


@private_api.assume_constant_result
def _number(in_dynamo: bool) -> int:
    """Runs while the compiler traces. Numbers the calls in checkpoints, and gives others 0."""
    private_api.order_operators(library, "moe_comm::order_begin", "moe_comm::order_end")
    return private_api.count_in_graph() if in_dynamo and private_api.tracing_checkpoint() else 0


def _is_tracing(tensor: Tensor) -> bool:
    """Dynamo traces a forward pass. A backward rule is traced outside it, on tensor subclasses."""
    return torch.compiler.is_dynamo_compiling() or type(tensor) not in (Tensor, torch.nn.Parameter)


def begin(like: Tensor, alone: bool) -> Tensor | None:
    """Returns an operator's `after`, an empty tensor whose length is the call's number."""
    if alone or not _is_tracing(like):
        return None
    number = _number(torch.compiler.is_dynamo_compiling())
    return torch.empty(number, 0, device=like.device) if number else _begin(like.device)


def numbered(engine: Engine, after: Tensor | None) -> AbstractContextManager[None]:
    """The scope of a forward operator's calls."""
    if after is None or not after.shape[0]:
        return nullcontext()
    return engine.labelled(tags.label(after.shape[0], False))


def end(result: Tensor, alone: bool) -> None:
    if not alone and _is_tracing(result):
        _end(result.detach())


def in_backward(ctx: Any, call: Callable[..., R], grad: Tensor, *args: object) -> R:
    """Calls an operator from a backward rule, in order. `ctx` has its `engine` and `scale`."""
    alone = ctx.engine.config.ranks == 1
    results = call(grad, *args, ctx.engine.name, ctx.scale, begin(grad, alone))
    end(results if isinstance(results, Tensor) else results[-1], alone)
    return results
