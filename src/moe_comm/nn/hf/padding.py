"""Takes a model's attention mask to its experts, so that padding is sent nowhere."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_comm import stored
from moe_comm.utils import private_api


def _mask_of(given: dict[str, Any]) -> Tensor | None:
    """bool `[tokens, 1]`, true for padding. Any other mask than one by position says nothing."""
    mask, tokens = given.get("attention_mask"), given.get("input_ids")
    tokens = given.get("inputs_embeds") if tokens is None else tokens
    if not (isinstance(mask, Tensor) and isinstance(tokens, Tensor) and mask.dim() == 2):
        return None
    if tokens.dim() < 2 or tokens.shape[1] < 2 or mask.shape[0] != tokens.shape[0]:
        return None
    cache: Any = given.get("past_key_values", given.get("cache"))
    past = cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0
    if isinstance(past, Tensor) or mask.shape[1] != past + tokens.shape[1]:
        return None
    return mask[:, past:].reshape(-1, 1) == 0


@stored.private
class Padding:
    """The mask of the pass that a model is running, or that checkpointing may recompute now."""

    def __init__(self, model: nn.Module) -> None:
        self._mask: Tensor | None = None
        self._names = [*inspect.signature(type(model).forward).parameters][1:]
        model.register_forward_pre_hook(self._begin, with_kwargs=True)
        model.register_forward_hook(self._end, always_call=True)

    def leave_out(self, ids: Tensor) -> Tensor:
        """A model that adds or drops tokens on their way to the experts keeps them all."""
        mask = self._mask
        if mask is None or ids.dim() != 2 or ids.shape[0] != mask.shape[0]:
            return ids
        return ids.masked_fill(mask.to(ids.device), -1)

    def _begin(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # After a graph break, a compiled model's layer may be recomputed outside its graph.
        recomputes = model.training and getattr(model, "gradient_checkpointing", False)
        if not (torch.compiler.is_compiling() and recomputes):
            self._mask = _mask_of(dict(zip(self._names, args, strict=False)) | kwargs)

    def _end(self, _model: nn.Module, _args: object, output: Any) -> None:
        mask, self._mask = self._mask, None
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        # Autograd runs later steps first, so it ends one pass before it comes to an earlier one.
        parts = output.values() if isinstance(output, dict) else output
        for part in parts if isinstance(output, dict | tuple) else [output]:
            if isinstance(part, Tensor) and part.grad_fn is not None:
                part.register_hook(partial(self._resume, mask))

    def _resume(self, mask: Tensor | None, _grad: Tensor) -> None:
        self._mask = mask
        private_api.at_end_of_backward(partial(setattr, self, "_mask", None))
