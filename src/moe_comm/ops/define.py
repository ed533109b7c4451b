"""Defines operators, and says when a call has to go through one.

`torch.library.custom_op` would add tens of microseconds to each call, under the compiler too.
"""

import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.library import Library, infer_schema, register_fake

from moe_comm.errors import MoECommError
from moe_comm.utils import checks, private_api

P = ParamSpec("P")
R = TypeVar("R")

library = Library("moe_comm", "DEF")

_kernels: dict[Any, Callable[..., Any]] = {}  # By operator.


def _define(name: str, like: Callable[..., object], kernel: Callable[..., object], key: str) -> Any:
    library.define(name + infer_schema(like, mutates_args=()), tags=(torch.Tag.pt2_compliant_tag,))
    # After a graph break, Dynamo would otherwise trace into the kernel.
    defined = getattr(torch.ops.moe_comm, name).default
    _kernels[defined] = private_api.disable_dynamo(kernel)
    library.impl(name, _kernels[defined], key)
    return defined


def direct(defined: Callable[P, R]) -> Callable[P, R]:
    """An operator's kernel, which saves host time, unless a tracer or a mode must see it."""
    return (
        defined if torch.compiler.is_compiling() or private_api.in_a_mode() else _kernels[defined]
    )


def operator(name: str, function: Callable[P, R], fake: Callable[..., object]) -> Callable[P, R]:
    """Defines an operator with no backward rule. Its results must be new tensors."""
    defined = _define(name, function, function, "CompositeExplicitAutograd")
    register_fake(defined, fake, lib=library)
    return defined


def differentiable(
    name: str,
    function: Callable[P, R],
    fake: Callable[..., object],
    keep: Callable[[Any, Any, Any], None],
    grads: Callable[..., tuple[Tensor | None, ...]],
    twice: bool = False,
    shortcut: bool = False,
) -> Callable[P, R]:
    """Defines an operator with a backward rule. Compiled code calls its part `{name}_forward`.

    `twice` says that the rule can itself be differentiated. `shortcut` has an eager call skip that
    part's dispatch, as `direct` does.
    """
    inner = operator(f"{name}_forward", function, fake)

    def forward(ctx: Any, *inputs: Any) -> Any:
        run: Callable[..., R] = function if shortcut and not private_api.in_a_mode() else inner
        output = run(*inputs)
        keep(ctx, inputs, output)
        return tuple(output) if isinstance(output, list) else output

    def once(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        # `once_differentiable` would let `torch.autograd.grad` leave out this operator's terms.
        if torch.is_grad_enabled():
            raise MoECommError(
                f"a backward pass with create_graph=True has reached moe_comm's {name} operator, "
                "which has no second derivative. Leave out create_graph, or take gradients only "
                "of what comes after the last MoE layer."
            )
        if private_api.is_batched(*given):
            raise MoECommError(
                f"a batch of gradients has reached moe_comm's {name} operator, which takes one at "
                "a time. Leave out vectorize=True or is_grads_batched=True."
            )
        for grad in given if private_api.in_a_transform() else ():
            checks.untransformed(grad_output=grad)
        return grads(ctx, *given)

    def apply(*inputs: Any) -> Any:
        if private_api.in_a_transform():
            checks.untransformed(**dict(zip(names, inputs, strict=False)))
        return rule.apply(*inputs)

    names = [*inspect.signature(function).parameters]
    rules = {"forward": staticmethod(forward), "backward": staticmethod(grads if twice else once)}
    rule: Any = type(name, (torch.autograd.Function,), rules)
    return _define(name, function, apply, "CompositeImplicitAutograd")


def needs_grad(*values: object) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


def is_traced(*values: object) -> bool:
    """Whether a call on these has to go through its operator, which refuses a transform."""
    if torch.compiler.is_compiling() or private_api.in_a_transform():
        return True
    return torch.is_grad_enabled() and needs_grad(*values)


def is_seen(*values: object) -> bool:
    """The same for a call with matrix products, which a dispatch mode may be counting."""
    return is_traced(*values) or bool(private_api.in_a_mode())
