"""Folds the slots of a token that name one expert into the first of them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Repeats(NamedTuple):
    first_slots: Tensor  # int64 [T, K]: the first of the token's slots with the same id

    @staticmethod
    def of(ids: Tensor) -> "Repeats":
        return Repeats((ids[:, :, None] == ids[:, None, :]).view(torch.uint8).argmax(2))

    def _slots(self) -> Tensor:
        return torch.arange(self.first_slots.shape[1], device=self.first_slots.device)

    def fold_ids(self, ids: Tensor) -> Tensor:
        """A repeat becomes -1."""
        return ids.where(self.first_slots == self._slots(), -1)

    def fold_weights(self, weights: Tensor) -> Tensor:
        """A first slot gets the sum of its own weight and those of its repeats."""
        belongs = self.first_slots[:, None, :] == self._slots()[:, None]
        return weights.float()[:, None, :].where(belongs, 0).sum(2)

    def unfold(self, values: Tensor) -> Tensor:
        """A repeat gets its first slot's value. That is the gradient of `fold_weights`."""
        return values.gather(1, self.first_slots)
