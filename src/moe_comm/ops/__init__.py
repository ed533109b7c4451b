"""Dispatch and combine as `torch.library` operators, for autograd and `torch.compile`.

An operator cannot return None, so a result that a layout does not have is an empty tensor. One-byte
types travel as uint8. Every operator ends with the same three arguments: `name`, the engine's;
`scale`, which multiplies the gradients between a combine and its dispatch, and no others; and
`after`, which comes from `order.begin`. A rank with no gradient for a call still takes part in its
backward pass.
"""

from moe_comm.ops.calls import Operators, needs_op, register

__all__ = ["Operators", "needs_op", "register"]
