"""When a call has to go through an operator."""

import torch
from torch import Tensor


def is_traced(*values: object) -> bool:
    """Whether autograd or the compiler has to see a call on these arguments."""
    if torch.compiler.is_compiling():
        return True
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False
