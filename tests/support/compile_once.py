"""Has one rank compile each Triton kernel while the others sleep, since they share the cores."""

import fcntl

from triton.runtime.cache import FileCacheManager


class Cache(FileCacheManager):
    def get_group(self, filename):
        """Triton makes a manager for one compile, so the lock ends with that compile."""
        self._lock = open(self.lock_path, "w")  # noqa: SIM115
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        return super().get_group(filename)
