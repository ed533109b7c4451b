"""A stand-in for the extension, on memory that CPU processes share.

It lets the nvshmem transport's Python side (heap layout, banks, tables, gates, zero-copy) run
between real processes with no GPU. It says nothing about the CUDA code.
"""

import ctypes
import sys
import tempfile
import time
from types import SimpleNamespace

import torch

from moe_comm.rows import LINE
from moe_comm.transports.heap import HeapLayout
from moe_comm.transports.nvshmem import NvshmemTransport
from moe_comm.transports.signals import BANK_FREE, COMBINE, DISPATCH, NO_CHANNEL, ROUTED
from moe_comm.transports.world import Heap


def word(address, index=0, kind=ctypes.c_int64):
    return kind.from_address(address + index * ctypes.sizeof(kind))


class Signals:
    def __init__(self, common, *channels):
        self.s = SimpleNamespace(**common)
        self.channels = [SimpleNamespace(**channel) for channel in channels]
        self.lines = [word(self.s.peer_lines, peer).value for peer in range(self.s.ranks)]

    def tell(self, flags, value):
        for lines in self.lines:
            word(flags + lines * LINE, self.s.rank).value = value

    def bank(self, channel, peer, message):
        return self.lines[peer] + channel.first_line + message % channel.banks * channel.bank_lines

    def await_(self, flags, peer, epoch, waited, start):
        s = self.s
        if word(flags, peer).value < epoch and not word(s.silent, peer).value:
            while word(flags, peer).value < epoch:
                if time.monotonic_ns() - start > s.timeout_ns:
                    word(s.silent, peer).value = word(s.report_silent, peer).value = 1
                    word(s.report_timeout).value = 1
                    break
                time.sleep(0.0005)
            word(waited, peer).value += time.monotonic_ns() - start
        return word(flags, peer).value >= epoch

    def step(self, signal, gate, wait, stream):
        s, combine, start = self.s, self.channels[COMBINE], time.monotonic_ns()
        self.tell(s.released, word(combine.received).value)
        if signal != NO_CHANNEL:
            out = self.channels[signal]
            sent = word(out.sent).value = word(out.sent).value + 1
            self.tell(out.arrived, sent)
            for peer in range(s.ranks):
                word(out.write_table, peer).value = self.bank(out, peer, sent)
        if gate == ROUTED:
            out = self.channels[DISPATCH]
            self.tell(s.routed, word(out.sent).value + 1)
            for peer in range(s.ranks):
                self.await_(s.routed, peer, word(out.sent).value + 1, out.waited, start)
        elif gate:
            read = word(combine.received).value
            if gate == BANK_FREE:
                read = word(combine.sent).value + 1 - combine.banks
            for peer in range(s.ranks):
                self.await_(s.released, peer, read, combine.waited, start)
        if wait != NO_CHANNEL:
            channel = self.channels[wait]
            number = word(channel.received).value
            for peer in range(s.ranks):
                arrived = self.await_(channel.arrived, peer, number + 1, channel.waited, start)
                line = self.bank(channel, peer, number) if arrived else s.zeros_line
                word(channel.read_table, peer).value = line
            word(channel.received).value = number + 1


def locate(side, plane, position):
    base, row_stride, _, group_stride, group_rows = side[5 * plane : 5 * plane + 5]
    row_map, table, peers = side[10:]
    row = word(row_map, position, ctypes.c_int32).value if row_map else position
    peer = word(peers, position, ctypes.c_int32).value if peers else 0
    if row < 0 or peer < 0:
        return None
    group, row = divmod(row, group_rows) if group_rows else (0, row)
    shift = word(table, peer).value * LINE if table else 0
    return base + shift + group * group_stride + row * row_stride


class Mover:
    def __init__(self, sms, chained, bulk):
        pass

    def move(self, src, dst, row_bytes, scales, scale_bytes, fan, most, bounds, zeros, stream):
        for item in range(*(word(bounds, i, ctypes.c_int32).value for i in (0, 1))):
            for position in range(item * fan, (item + 1) * fan):
                if place := locate(dst, 0, position):
                    ctypes.memmove(place, locate(src, 0, item) or zeros, row_bytes)
                    to, from_ = locate(dst, 1, position), locate(src, 1, item)
                    for col in range(scales):
                        ctypes.memmove(to + col * dst[7], from_ + col * src[7], scale_bytes)


def open_transport(name, group, local, ranks_per_node):
    layout = HeapLayout.of(local.shape, local.zero_copy_rows)
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(layout.size * group.size)
        path = group.gather(file.name)[0]
        heaps = torch.from_file(path, True, layout.size * group.size, dtype=torch.uint8)
        memory = heaps.view(group.size, -1)[group.rank]
        memory[layout.zeros.end :] = 0xFF  # Reading what nothing wrote gives NaN or -1.
        group.gather(None)
    lines = [(peer - group.rank) * layout.size // LINE for peer in range(group.size)]
    return NvshmemTransport(sys.modules[__name__], Heap(memory, lines), layout, local)
