"""Room for replicas right after a parameter's own rows, so that one GEMM reads both in place."""

import math
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor

from moe_comm.utils.device import capturing


@dataclass
class Room:
    """What is known of a parameter's memory. Layers with tied weights share it.

    Attributes:
        rows: That fit in it, or 0 if it has not been enlarged.
        captured: Whether a graph reads it, so that it may never move.
        keepers: Those that may keep replicas in it between calls.
        written: The view of its spare slots that a forward pass filled last, if any.
    """

    rows: int = 0
    captured: bool = False
    keepers: WeakSet[Any] = field(default_factory=WeakSet)
    written: "ref[Tensor] | None" = None


_rooms: "WeakKeyDictionary[torch.UntypedStorage, Room]" = WeakKeyDictionary()


def _room(own: Tensor) -> Room:
    storage = own.untyped_storage()
    return _rooms.get(storage) or _rooms.setdefault(storage, Room())


def forget_written(own: Tensor) -> None:
    _room(own).written = None


def notice_capture(own: Tensor) -> None:
    if capturing(own.device):
        _room(own).captured = True


def make(own: Tensor, rows: int) -> Room | None:
    """Enlarges a tensor's memory, once, so that `rows` rows fit. Returns None if it cannot."""
    notice_capture(own)
    room, storage, size = _room(own), own.untyped_storage(), (rows, *own.shape[1:])
    starts = own.is_contiguous() and not own.storage_offset()
    if room.rows == rows and starts and storage.nbytes() == math.prod(size) * own.itemsize:
        return room
    if room.captured or room.rows:
        return None
    with torch.inference_mode(own.is_inference()), torch.no_grad():
        if starts and storage.resizable() and storage.nbytes() == own.nbytes:
            storage.resize_(math.prod(size) * own.itemsize)  # Views, as in a state dict, follow.
            view(own, rows)[len(own) :].zero_()
        else:
            own.data = own.new_zeros(size)[: len(own)].copy_(own.detach())
    room = _room(own)
    room.rows = rows
    return room


def write(slots: Tensor, held: int, arrived: Tensor) -> None:
    """Puts replicas after a tensor's first `held` rows, unseen by autograd."""
    if (room := _rooms.get(slots.untyped_storage())) is not None:
        room.written = None
        for kept in room.keepers:
            kept.release()
    slots.data[held : held + len(arrived)] = arrived


def view(own: Tensor, rows: int) -> Tensor:
    """Its first `rows` rows. To autograd, a write to them is no write to `own`."""
    size = rows, *own.shape[1:]
    strides = [math.prod(size[axis + 1 :]) for axis in range(len(size))]
    return own.new_empty(0).set_(own.untyped_storage(), 0, size, strides)
