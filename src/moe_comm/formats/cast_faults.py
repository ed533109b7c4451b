"""The record of faults for casts that belong to no dispatcher: `quantize` and `dequantize`."""

import ctypes
from functools import partial

import torch
from torch import Tensor

from moe_comm.formats.status import BAD_SCALE, bad_scale_error, host_words
from moe_comm.utils.aside import make_lasting

_records: dict[torch.device, tuple[Tensor, ctypes.c_int64]] = {}


def words(device: torch.device) -> Tensor:
    """Status words for a device's kernels to write."""
    if device not in _records:
        made = make_lasting(device, partial(host_words, BAD_SCALE + 1, device))
        _records[device] = made, ctypes.c_int64.from_address(made.data_ptr() + 8 * BAD_SCALE)
    return _records[device][0]


def devices() -> list[torch.device]:
    return [*_records]


def raise_any() -> None:
    """Raises a fault of the casts that have run so far, and forgets it."""
    for _, word in _records.values():
        if fault := word.value:
            word.value = 0
            raise bad_scale_error(fault)
