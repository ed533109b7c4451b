"""Answers the callers that probe DeepEP's native module for what `HybridEPBuffer` can do."""

from moe_comm.compat.hybrid import HybridEpConfigInstance

__all__ = ["HybridEpConfigInstance"]
