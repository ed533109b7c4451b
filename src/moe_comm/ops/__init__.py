"""Dispatch and combine as `torch.library` operators, for autograd and `torch.compile`."""

from moe_comm.ops.calls import Operators, enrol, wanted

__all__ = ["Operators", "enrol", "wanted"]
