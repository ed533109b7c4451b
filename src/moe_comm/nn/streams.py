"""Side streams. Autograd runs a backward step on its forward's stream, so both passes overlap."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor
from torch.cuda import Stream


@cache
def _stream(device: torch.device, number: int) -> Stream:
    return Stream(device)


class Branch:
    """Work that starts after what the current stream holds now, and runs beside what follows.

    Branch 0 is the current stream itself. So is any branch on a CPU or under the compiler.
    """

    def __init__(self, number: int, *inputs: Tensor) -> None:
        self._stream, device = None, inputs[0].device
        if number and device.type == "cuda" and not torch.compiler.is_compiling():
            self._stream = _stream(device, number)
            self._stream.wait_stream(torch.cuda.current_stream(device))
            for tensor in inputs:
                tensor.record_stream(self._stream)

    def scope(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def join(self, result: Tensor) -> Tensor:
        if self._stream is not None:
            current = torch.cuda.current_stream(result.device)
            current.wait_stream(self._stream)
            result.record_stream(current)
        return result
