"""The process group, for what ranks tell each other while a dispatcher is being made."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from moe_comm.errors import MoECommError

T = TypeVar("T")


class Group:
    """`handle` is None for a lone process outside `torch.distributed`."""

    def __init__(self, handle: "dist.ProcessGroup | None") -> None:
        if handle is None and dist.is_available() and dist.is_initialized():
            handle = dist.group.WORLD
        if handle is not None and not isinstance(handle, dist.ProcessGroup):
            raise TypeError(
                f"group={handle!r} is not a process group. Pass one that this rank belongs to, "
                "or None for the default group."
            )
        self.handle = handle
        self.rank = 0 if handle is None else handle.rank()
        self.size = 1 if handle is None else handle.size()

    def backend(self, device_type: str) -> str | None:
        """The name of the backend that serves tensors of a device type."""
        pairs = (pair.split(":") for pair in dist.get_backend_config(self.handle).split(","))
        return next((name for kind, name in pairs if kind == device_type), None)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values

    def attempt(self, action: Callable[[], T]) -> list[T]:
        """Gathers what `action` returns. If it fails on any rank, every rank raises."""
        result: Any = None
        failure = None
        try:
            result = action()
        except (RuntimeError, OSError, ImportError) as error:
            failure = str(error)
        outcomes = self.gather((result, failure))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise MoECommError(f"on rank {rank}, {failure}")
        return [result for result, _ in outcomes]
