"""A barrier between the ranks' hosts, over TCP connections of their own.

It is a dissemination barrier: in round k a rank writes to the rank 2^k above it, and reads from the
one 2^k below. A collective would leave the caller's group broken when a rank is silent, and the
store would have to serve every rank for every message.
"""

import math
import secrets
import select
import socket
import struct
import time
import weakref
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import torch.distributed as dist

from moe_comm.cluster import host
from moe_comm.cluster.group import Group
from moe_comm.errors import MoECommError

Entry = tuple[int, int]  # A value, and a rank that has it.

_MESSAGE = struct.Struct("<4q")  # The least and the greatest entry that its sender has seen.
_ALARM = -1  # In place of the first value. The number of the barrier that fails comes next.
_CONNECT_SECONDS = 20.0
_LONGEST_POLL = 3600.0  # Seconds. `poll` takes 31 bits of milliseconds.
_TOKEN_BYTES = 16


def _store_host(group: Group) -> str | None:
    store = group.inner.get_group_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _own_address(store_host: str | None) -> str | None:
    """The one from which this host reaches the store. None if the store is on this host."""
    if store_host is None:
        return socket.gethostname()
    family, *_, target = socket.getaddrinfo(store_host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # It only picks a route.
        address: str = probe.getsockname()[0]
    return None if ip_address(address).is_loopback else address


def _read(link: socket.socket) -> Any:
    if len(message := link.recv(_MESSAGE.size, socket.MSG_WAITALL)) < _MESSAGE.size:
        raise ConnectionResetError
    return _MESSAGE.unpack(message)


class HostBarrier:
    """The constructor is collective. If any rank cannot connect, all raise `MoECommError`."""

    def __init__(self, group: Group) -> None:
        self._rank, self._poll, sockets = group.rank, select.poll(), ExitStack()
        self.close = weakref.finalize(self, sockets.close)
        strides = [2**k for k in range((group.size - 1).bit_length())]
        self._passed, self._fails_at = 0, math.inf
        self._above: list[socket.socket] = []
        self._below: dict[int, socket.socket] = {}  # By round.
        networks = group.gather((host.identity(), Path("/proc/self/ns/net").resolve().name))
        local, token = len({*networks}) == 1, secrets.token_bytes(_TOKEN_BYTES)
        listeners: list[socket.socket] = []
        seconds = min(_CONNECT_SECONDS, group.timeout / 2)

        def listen() -> tuple[str | None, int, bytes]:
            both = not local and socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            at = "127.0.0.1" if local else "", 0
            server = socket.create_server(at, family=family, dualstack_ipv6=both)
            listeners.append(sockets.enter_context(server))
            return at[0] or _own_address(_store_host(group)), server.getsockname()[1], token

        def connect() -> None:
            for number, stride in enumerate(strides):
                address, port, theirs = places[(group.rank + stride) % group.size]
                at = address or _store_host(group), port
                link = sockets.enter_context(socket.create_connection(at, seconds))
                link.sendall(theirs + bytes([number]))
                self._above.append(link)
            listeners[0].settimeout(seconds)
            while len(self._below) < len(strides):
                link = sockets.enter_context(listeners[0].accept()[0])
                link.settimeout(seconds)
                greeting = link.recv(_TOKEN_BYTES + 1)
                if greeting[:-1] == token:
                    self._below[greeting[-1]] = link

        try:
            places = group.run_on_all(listen)
            group.run_on_all(connect)
        except MoECommError:
            self.close()
            raise
        listeners[0].close()
        for link in *self._above, *self._below.values():
            link.settimeout(None)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for link in self._above:  # Only an alarm comes back that way.
            self._poll.register(link, select.POLLIN)

    def wait(self, value: int, timeout: float) -> tuple[Entry, Entry] | None:
        """Returns the least and the greatest of all ranks' values, which are not negative.

        Returns None, and raises the alarm, if it times out, a connection breaks, or another rank
        has raised the alarm. It cannot be used after that.
        """
        least = greatest = value, self._rank
        deadline = time.monotonic() + timeout
        try:
            for number, link in enumerate(self._above):
                link.sendall(_MESSAGE.pack(*least, *greatest))
                theirs = self._receive(self._below[number], deadline)
                least, greatest = min(least, theirs[:2]), max(greatest, theirs[2:])
        except OSError:
            self.raise_alarm()
            return None
        self._passed += 1
        return least, greatest

    def _receive(self, link: socket.socket, deadline: float) -> Any:
        self._poll.register(link, select.POLLIN)
        while self._passed < self._fails_at:
            left = max(deadline - time.monotonic(), 0)
            if not (ready := dict(self._poll.poll(min(left, _LONGEST_POLL) * 1e3))):
                if left > _LONGEST_POLL:
                    continue
                raise TimeoutError
            if alarms := [other for other in self._above if other.fileno() in ready]:
                for other in alarms:
                    self._poll.unregister(other)
                    with suppress(OSError):  # It may have passed this barrier, and closed.
                        self._fails_at = min(self._fails_at, _read(other)[1])
                continue
            self._poll.unregister(link)
            if (message := _read(link))[0] != _ALARM:
                return message
            break
        raise ConnectionAbortedError

    def raise_alarm(self) -> None:
        """Makes the first barrier that this rank has not passed fail, on every rank."""
        for link in *self._above, *self._below.values():
            with suppress(OSError):
                link.sendall(_MESSAGE.pack(_ALARM, self._passed, 0, 0))
