"""When a call has to go through an operator."""

import torch
from torch import Tensor


def is_traced(*values: object) -> bool:
    """Whether autograd or the compiler has to see a call on these arguments."""
    if torch.compiler.is_compiling():
        return True
    return torch.is_grad_enabled() and any(
        isinstance(v, Tensor) and v.requires_grad for v in values
    )
