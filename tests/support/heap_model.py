"""A stand-in for the extension, on memory that CPU processes share.

It lets the nvshmem transport's Python side (heap layout, banks, tables, barriers, zero-copy,
relays) run between real processes with no GPU. It says nothing about the CUDA code.
"""

import ctypes
import itertools
import random
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
from support.decode_model import Collect, LLCombine, LLDispatch, Push, Receive, Unpack  # noqa: F401

from moe_comm.cluster.topology import nodes_of
from moe_comm.formats import tags
from moe_comm.formats.rows import LINE
from moe_comm.formats.status import DIFFERS, MASKED, mismatch_word
from moe_comm.transports.nvshmem.bootstrap import Heap
from moe_comm.transports.nvshmem.heap import FLAG_BANKS
from moe_comm.transports.nvshmem.signals import (
    COMBINE,
    DISPATCH,
    LEFT,
    NO_CHANNEL,
    Barrier,
)
from moe_comm.transports.select import over_nodes


def pause(start, least=0.0005):
    """Between two polls. A long wait polls less often, and leaves the cores to others."""
    time.sleep(min(max((time.monotonic_ns() - start) / 8e9, least), 0.01))


def word(address, index=0, kind=ctypes.c_int64):
    return kind.from_address(address + index * ctypes.sizeof(kind))


def stamp(count):
    return count << tags.COUNT_SHIFT


def differs(reports, flag, count, tag, rank):
    if flag >> tags.COUNT_SHIFT != count or flag % tags.OVERFLOWED == tag:
        return False
    word(reports.report_mismatch).value = mismatch_word(rank, flag % tags.OVERFLOWED, tag)
    return True


def overflowed(reports, flag, own):
    backward = bool(flag & tags.BACKWARD)
    if flag & tags.OVERFLOWED and (backward or not own):
        word(reports.report_overflowed, backward).value = 1
    return flag & tags.OVERFLOWED


def marked(tag, serial, scale, count):
    """The tag of a message, and what its flags have beside it."""
    number, mark = (word(serial, i, ctypes.c_uint32).value if serial else 0 for i in (0, 1))
    bits = word(scale, 0, ctypes.c_uint32).value - 0x3F800000 if scale else 0
    hashed = bits * (2 * count + 1) * 0x9E3779B1 % 2**32 >> 19
    return tags.along_plan(tag, number + hashed), tags.OVERFLOWED * bool(mark)


def capture_id(stream):
    return 0


def deadline_passed(reports, timeout_ns, start):
    now, failed_at = time.monotonic_ns(), word(reports.failed_at).value
    drained = failed_at and now - failed_at > 2e9
    return now - start > timeout_ns or drained or word(reports.report_abandon).value


def fail(reports):
    word(reports.failed_at).value = word(reports.failed_at).value or time.monotonic_ns()
    word(reports.report_timeout).value = 1


class Signals:
    def __init__(self, common, *channels):
        self.s = SimpleNamespace(**common)
        self.channels = [SimpleNamespace(**channel) for channel in channels]
        self.lines = [word(self.s.peer_lines, peer).value for peer in range(self.s.ranks)]

    def tell(self, flags, value, peers=None):
        for peer in range(self.s.ranks) if peers is None else peers:
            word(flags + self.lines[peer] * LINE, self.s.rank).value = value

    def bank(self, channel, peer, message):
        return self.lines[peer] + channel.first_line + message % channel.banks * channel.bank_lines

    def arrivals(self, channel, count):
        return channel.arrived + count % FLAG_BANKS * self.s.ranks * 8

    def await_(self, channel, flags, count, peer, tag, start, message=True):
        s = self.s
        if word(s.silent, peer).value:
            return False
        for turn in itertools.count():
            left = word(channel.dropped, peer).value == LEFT
            dropped = message and count <= word(channel.dropped, peer).value < LEFT
            flag = max(word(address, peer).value for address in flags)
            if flag >= stamp(count) or dropped or left or deadline_passed(s, s.timeout_ns, start):
                word(channel.waited, peer).value += (time.monotonic_ns() - start) * bool(turn)
                break
            pause(start)
        if message and differs(s, flag, count, tag, peer):
            word(s.silent, peer).value = DIFFERS
            self.failed = True
            return False
        if flag >= stamp(count) and not dropped:
            overflowed(s, flag * message, peer == s.rank)
            return True
        word(s.silent, peer).value = MASKED
        if not word(s.failed_at).value:
            word(
                s.report_silent, s.rank if dropped and tag & tags.FATAL_ON_TIMEOUT else peer
            ).value = MASKED
        self.failed |= bool(tag & tags.FATAL_ON_TIMEOUT)
        for each in self.channels:
            self.tell(each.dropped, word(each.sent).value, [peer])
        return False

    def find_routing(self, message, lines):
        s, bank = self.s, self.bank(self.channels[DISPATCH], self.s.rank, message)
        silent = [word(s.silent, peer).value for peer in range(s.ranks)]
        for peer in range(s.ranks):
            lost = silent[peer] or DIFFERS in silent
            word(s.routing_table, peer).value = s.zeros_line if lost else bank + peer * lines

    def launch(self, values, stream):
        signal, barrier, wait, tag, routing_lines, serial, new_serial, scale = values
        done = self.channels[max(signal, 0)].sent if wait < 0 else self.channels[wait].received
        tag, mark = marked(tag, serial, scale, word(done).value + 1)
        s, combine, start = self.s, self.channels[COMBINE], time.monotonic_ns()
        if barrier == Barrier.LEAVE:
            for channel in self.channels:
                self.tell(channel.dropped, LEFT)
            return
        self.failed = False
        self.tell(s.released, stamp(word(combine.received).value))
        if signal != NO_CHANNEL:
            out = self.channels[signal]
            sent = word(out.sent).value = word(out.sent).value + 1
            for peer in range(s.ranks):
                if word(s.silent, peer).value == MASKED:
                    self.tell(out.dropped, sent, [peer])
                else:
                    self.tell(self.arrivals(out, sent), stamp(sent) | tag | mark, [peer])
                word(out.write_table, peer).value = self.bank(out, peer, sent)
        if barrier == Barrier.WAIT_COUNTS:
            out = self.channels[DISPATCH]
            count = word(out.sent).value + 1
            self.tell(s.routed, stamp(count) | tag)
            for peer in range(s.ranks):
                self.await_(out, (s.routed, self.arrivals(out, count)), count, peer, tag, start)
            self.find_routing(count - 1, routing_lines)
        elif barrier:
            read = word(combine.received).value
            if barrier == Barrier.WAIT_BANK_FREE:
                read = word(combine.sent).value + 1 - combine.banks
            for peer in range(s.ranks):
                self.await_(combine, (s.released,), read, peer, tag, start, message=False)
        if wait != NO_CHANNEL:
            channel = self.channels[wait]
            number = word(channel.received).value
            flags = (self.arrivals(channel, number + 1),)
            for peer in range(s.ranks):
                arrived = self.await_(channel, flags, number + 1, peer, tag, start)
                line = self.bank(channel, peer, number) if arrived else s.zeros_line
                word(channel.read_table, peer).value = line
            word(channel.read_table, s.ranks).value = self.bank(channel, s.rank, number)
            word(channel.received).value = number + 1
            if new_serial:
                word(new_serial, 0, ctypes.c_uint32).value = number + 1
            if wait == DISPATCH:
                self.find_routing(number, routing_lines)
        if self.failed:
            fail(s)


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


class RowCopy:
    def __init__(self, sms, use_pdl, tma):
        pass

    def launch(self, values, stream):
        src, dst, (row_bytes, scales, scale_bytes, fan, most, bounds, zeros) = (
            values[:13],
            values[13:26],
            values[26:33],
        )
        for item in range(
            *(word(bounds, i, ctypes.c_int32).value for i in (0, 1)) if bounds else [most]
        ):
            for position in range(item * fan, (item + 1) * fan):
                if place := locate(dst, 0, position):
                    ctypes.memmove(place, locate(src, 0, item) or zeros, row_bytes)
                    to, from_ = locate(dst, 1, position), locate(src, 1, item)
                    for col in range(scales):
                        ctypes.memmove(to + col * dst[7], from_ + col * src[7], scale_bytes)


class Network:
    """rdma.cu on the network of `worst_network/network.cuh`."""

    ALARM = 2**23

    def __init__(self, heap_bytes, common, *channels):
        self.n, self.channels = (
            SimpleNamespace(**common),
            [SimpleNamespace(**channel) for channel in channels],
        )
        n, self.heap_bytes = self.n, heap_bytes
        self.ranks = [word(n.ranks, p, ctypes.c_int32).value for p in range(n.nodes * n.node_size)]
        self.pes = [word(n.pes, distance, ctypes.c_int32).value for distance in range(n.nodes)]
        self.chance = random.Random(self.ranks[n.local_rank])
        self.heap = self.channels[0].passed  # The first region.

    def on(self, pe, address):
        return address + (pe - self.pes[0]) * self.heap_bytes

    def put(self, to, source, size, flag, value, pe):
        if not self.heap <= source <= source + size <= self.heap + self.heap_bytes:
            return
        if self.chance.random() < 0.25:
            ctypes.memmove(self.on(pe, to), source, size)
            word(self.on(pe, flag)).value = value
            return
        ctypes.memset(self.on(pe, to), 0xFF, size)
        for index, field in (
            (2, to - flag),
            (3, source - flag),
            (4, size),
            (5, self.pes[0]),
            (1, value),
        ):
            word(self.on(pe, flag), index).value = field

    def reached(self, flag, value):
        now, posted, to, source, size, sender = (word(flag, index).value for index in range(6))
        if now < value <= posted and self.chance.random() < 0.5:
            ctypes.memmove(flag + to, self.on(sender, flag + source), size)
            word(flag).value = posted
        return word(flag).value >= value

    def flag(self, channel, message, distance):
        return channel.arrived + (message % channel.banks * self.n.nodes + distance) * LINE

    def point(self, channel, first, table, message):
        for i in range(len(self.ranks) + 1):
            shift = message % channel.banks * channel.bank_lines
            word(table, i).value = word(first, i).value + shift

    def flag_value(self, message, tag):
        return stamp(message + 1) | (word(self.n.failed_rank).value or tag)

    def launch(self, values, stream):
        put, wait, which, tag, serial, new_serial, scale, *sizes, head_words, record_words = values
        channel = self.channels[which]
        if put:
            self.put_signal(
                which, sum(marked(tag, serial, scale, word(channel.sent).value)), *sizes
            )
        if not wait:
            return
        self.wait_signal(which, *marked(tag, serial, scale, word(channel.received).value), serial)
        if head_words:
            self.count_rewritten(channel, sizes[0], sizes[2], head_words, record_words)
        if new_serial:
            word(new_serial, 0, ctypes.c_uint32).value = word(channel.received).value

    def count_rewritten(self, channel, counts, row_bytes, head_words, record_words):
        """rewrite.cuh changes no byte, so this only adds up how many it takes."""
        n, bank = self.n, (word(channel.received).value - 1) % channel.banks
        first = word(channel.first_written, len(self.ranks)).value + bank * channel.bank_lines
        for distance in range(1, n.nodes):
            if word(n.skipped, self.ranks[distance * n.node_size + n.local_rank]).value:
                continue
            origin = n.heap + (first + (n.nodes - 1 + distance) * channel.slot_lines) * LINE
            rows, records = (word(origin, i - head_words, ctypes.c_int32).value for i in (0, 1))
            front = 0 if counts else 4 * (head_words + rows + records * record_words)
            rows = word(counts, distance, ctypes.c_int32).value if counts else rows
            word(n.rewritten).value += front + -front % LINE + rows * row_bytes

    def put_signal(self, which, tag, counts, header_bytes, row_bytes):
        n, channel = self.n, self.channels[which]
        message = word(channel.sent).value
        value = self.flag_value(message, tag)
        origin = n.heap + word(channel.write_table, len(self.ranks)).value * LINE
        for distance in range(1, n.nodes):
            pe, back = self.pes[distance], n.nodes - distance
            if word(n.skipped, self.ranks[distance * n.node_size + n.local_rank]).value:
                continue
            header = header_bytes and word(header_bytes, distance, ctypes.c_int32).value
            rows = word(counts, distance, ctypes.c_int32).value * row_bytes
            slots = n.nodes - 1 + back, distance
            to, source = (origin + slot * channel.slot_lines * LINE - header for slot in slots)
            self.put(to, source, header + rows, self.flag(channel, message, back), value, pe)
            for kind, amount in enumerate((1, rows, header)):
                word(n.puts, kind * n.nodes + distance).value += amount
        self.point(channel, channel.first_written, channel.write_table, message + 1)
        word(channel.sent).value = message + 1

    def poll(self, channel, message, position, value):
        n = self.n
        distance, local_rank = divmod(position, n.node_size)
        if local_rank != n.local_rank:
            return word(channel.passed, position).value
        if distance:
            if not self.reached(self.flag(channel, message, distance), stamp(message + 1)):
                return 0
            value = word(self.flag(channel, message, distance)).value
        for peer in range(n.node_size if channel.passed else 0):
            word(channel.passed + word(n.peer_lines, peer).value * LINE, position).value = value
        return value

    def blame(self, rank, cause, fatal):
        n = self.n
        word(n.skipped, rank).value = cause
        if not word(n.failed_at).value:
            word(n.report_silent, rank).value = cause
            if fatal:
                word(n.failed_rank).value = self.ALARM | cause << 16 | rank

    def wait_signal(self, which, tag, mark, serial):
        n, channel = self.n, self.channels[which]
        message = word(channel.received).value
        due, own = stamp(message + 1), self.flag_value(message, tag | mark)
        self.point(channel, channel.first_read, channel.read_table, message)
        if not channel.arrived:
            self.point(channel, channel.first_written, channel.write_table, message + 1)
        pending = {
            position
            for position in range(len(self.ranks))
            if (position < n.node_size or channel.arrived)
            and (position % n.node_size == n.local_rank or channel.passed)
        }
        start = before = now = time.monotonic_ns()
        while pending:
            for position in sorted(pending):
                rank, local_rank = self.ranks[position], position % n.node_size
                beyond = position >= n.node_size and local_rank != n.local_rank
                hidden = beyond and word(channel.passed, local_rank).value < due
                skipped = word(n.skipped, self.ranks[local_rank] if hidden else rank).value
                value, usable = self.poll(channel, message, position, own), not skipped
                if value >= due and value & self.ALARM:
                    usable = self.blame(value % 2**16, value % self.ALARM >> 16, True)
                elif value >= due:
                    if usable and differs(n, value, message + 1, tag, rank):
                        usable = self.blame(rank, DIFFERS, True)
                    if usable and overflowed(n, value, position == n.local_rank) and serial:
                        word(serial, 1, ctypes.c_uint32).value = 1
                elif not skipped:
                    word(channel.waited, rank).value += 0 if hidden else now - before
                    if not deadline_passed(n, channel.timeout_ns, start):
                        continue
                    usable = not hidden and self.blame(rank, MASKED, tag & tags.FATAL_ON_TIMEOUT)
                pending.remove(position)
                if not usable:
                    word(channel.read_table, rank).value = n.zeros_line
            if pending:
                pause(start, 0.002)
            before, now = now, time.monotonic_ns()
        word(channel.received).value = message + 1
        if word(n.failed_rank).value:
            fail(n)


def open_transport(name, group, context, ranks_per_node, domains=None):
    network, pes = SimpleNamespace(), range(group.size)[::-1]  # A rank need not be its PE.

    def open_heap(size, node_peers):
        with tempfile.NamedTemporaryFile() as file:
            file.truncate(size * group.size)
            path = group.gather(file.name)[0]
            heaps = torch.from_file(path, True, size * group.size, dtype=torch.uint8)
            memory = heaps.view(group.size, -1)[pes[group.rank]]
            memory[:] = 0xFF  # Reading what nothing wrote gives NaN or -1.
            group.gather(None)
        network.Network = partial(Network, size)
        lines = [(pes[peer] - pes[group.rank]) * size // LINE for peer in node_peers]
        return Heap(memory, lines, pes)

    nodes = nodes_of(domains or (tuple(range(group.size)),), ranks_per_node)
    context = replace(context, peers_see_puts=False)
    transport, _ = over_nodes(sys.modules[__name__], lambda: network, open_heap, nodes, context)
    group.gather(None)
    return transport
