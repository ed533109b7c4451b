"""Dispatch, gated experts and combine as one call, with its backward pass."""
