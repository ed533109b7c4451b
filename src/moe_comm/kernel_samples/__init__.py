"""Small inputs on which a Triton kernel's variant can be compared with its reference.

Each kernel has a function of its name here. That takes a `Draw` and the arguments of a real call,
whose tensors may be symbolic and are never read. It yields samples that the same variant serves.
"""

from collections.abc import Iterator
from typing import Any

from moe_comm import reference_kernels
from moe_comm.kernel_samples import casts, experts, quantised, received, routing, rows
from moe_comm.kernel_samples.draw import Draw
from moe_comm.kernel_samples.sample import Sample

_MAKERS = {
    name: getattr(module, name)
    for module in (casts, experts, quantised, received, routing, rows)
    for name in module.__all__
}


def for_call(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], seed: int
) -> Iterator[Sample]:
    for sample in _MAKERS[name](Draw(seed), *args, **kwargs):
        yield sample._replace(reference=getattr(reference_kernels, name))
