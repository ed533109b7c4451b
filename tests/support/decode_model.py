"""The stand-ins of `heap_model` for the kernels of csrc/decode.h, made of the reference kernels."""

import ctypes
import struct
from types import SimpleNamespace
from typing import get_args

import torch

from moe_comm import reference_kernels
from moe_comm.formats.config import DTYPES, round_up
from moe_comm.formats.maps import BatchLayout, KeptMeta, RecvMaps
from moe_comm.formats.routing import RECORDS, SLOTS, RecvRouting
from moe_comm.formats.rows import LINE, Span
from moe_comm.formats.status import OVERFLOW
from moe_comm.plan import BatchMeta, Layout
from moe_comm.transports.nvshmem import decode, ll
from moe_comm.transports.nvshmem.signals import COMBINE, DISPATCH, NO_CHANNEL
from moe_comm.utils.launch import leaves


def unflatten(kind, values):
    """Fills a named tuple as the extension fills its struct, which must take every value."""
    values = iter(values)

    def fill(of):
        nested = hasattr(of, "_fields")
        return of._make(map(fill, of.__annotations__.values())) if nested else next(values)

    job = fill(kind)
    assert next(values, None) is None
    return job


def at(address, *size, dtype=torch.int32):
    """The memory at an address, or None for no address."""
    if not (address and (count := torch.Size(size).numel())):
        return torch.empty(size, dtype=dtype) if 0 in size else None
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(size)


def row_in(plane, row):
    group, row = divmod(row, plane.group_rows) if plane.group_rows else (0, row)
    return plane.base + group * plane.group_stride + row * plane.row_stride


def recv_maps(maps, room, fan):
    per_token = (at(address, room) for address in maps[1:6])
    weights = at(maps.weights, room, fan, dtype=torch.float32) if maps.weights else None
    entries = at(maps.rows, room, fan), at(maps.slots, room, fan), weights
    return RecvMaps(at(maps.bounds, 2), *per_token, *entries)


def add(job, destination, terms):
    """`terms` are addresses and positions."""
    dtype, (scale,) = DTYPES[job.type], struct.unpack("f", struct.pack("i", job.scale))
    width = job.row_bytes // dtype.itemsize
    total = torch.zeros(width, dtype=torch.float32)
    for address, position in terms:
        weight = at(job.weights + 4 * position, 1, dtype=torch.float32) if job.weights else scale
        total += weight * at(address, width, dtype=dtype).float()
    at(destination, width, dtype=dtype).copy_(total)


class Kernel:
    def __init__(self, signals, use_pdl):
        self.signals, self.ranks = signals, signals.s.ranks

    def table(self, address, first=0):
        return at(address + 8 * first, self.ranks, dtype=torch.int64).tolist()


def place(job, lines, header_at, banks):
    """Each owner's routing is `lines` away, and its rows `banks`. Returns each owner's tokens."""
    ranks, words = len(lines), at(job.routing, 2**32)
    counts = [int(words[line * LINE // 4 + header_at + RECORDS]) for line in lines.tolist()]
    layout, room = get_args(Layout)[job.layout], sum(counts)
    maps = recv_maps(job.maps, room, 1 if layout == "rank" else job.top_k)
    slots = job.capacity, job.top_k
    ids = torch.int32 if job.id_bytes == 4 else torch.int64

    def meta_at(where, id_dtype):
        return (
            at(where.counts, job.experts),
            None
            if layout == "batched"
            else at(where.offsets, ranks if job.layout else job.experts),
            at(where.topk_idx, *slots, dtype=id_dtype) if layout == "rank" else None,
            at(where.topk_weights, *slots, dtype=torch.float32) if where.topk_weights else None,
        )

    reference_kernels.build_recv_maps(
        RecvRouting(words, lines, header_at, job.records_at, job.fanout),
        maps,
        BatchMeta(*meta_at(job.meta, ids)),
        KeptMeta(*meta_at(job.kept, torch.int32), at(job.kept.overflowed, 1)),
        BatchLayout(layout, job.align, job.capacity, job.pitch),
        Span(room),
        at(job.seen, job.experts, dtype=torch.int64),
        at(job.overflow - 8 * OVERFLOW, OVERFLOW + 1, dtype=torch.int64),
        SimpleNamespace(ranks=ranks, local_experts=job.experts, top_k=job.top_k),
        None,
    )

    for owner, token, rows in zip(
        *(part.tolist() for part in (*maps[1:3], maps.rows)), strict=True
    ):
        for row in (row for row in rows if row >= 0 and job.row_bytes):
            copy_row(job, token, banks[owner], row, 0)
    return counts


def copy_row(job, token, from_lines, row, to_lines):
    batched = {"group_rows": job.capacity} if get_args(Layout)[job.layout] == "batched" else {}
    data, scales = (
        row_in(p._replace(**batched), row) + to_lines * LINE for p in (job.dst, job.dst_scales)
    )
    given, cells = (row_in(p, token) + from_lines * LINE for p in (job.src, job.src_scales))
    ctypes.memmove(data, given, job.row_bytes)
    for col in range(job.scale_count):
        ctypes.memmove(scales + col * job.dst_scales.col_stride, cells + 4 * col, 4)


class Receive(Kernel):
    def launch(self, values, stream):
        step, _, job = unflatten(decode.Receive, values)
        self.signals.launch(step, stream)
        if step.wait == NO_CHANNEL:
            return
        lines = at(self.signals.s.routing_table, self.ranks, dtype=torch.int64)
        place(job, lines, 0, self.table(self.signals.channels[DISPATCH].read_table))


class Unpack:
    def __init__(self, ranks, use_pdl):
        self.ranks = ranks

    def launch(self, values, stream):
        job = unflatten(decode.Unpack, values)
        lines = at(job.origins, self.ranks, dtype=torch.int64)
        counts = place(job.place, lines, job.header_at, lines.tolist())
        at(job.counts + 8, self.ranks)[at(job.distances, self.ranks)] = torch.tensor(counts).int()


class Push(Kernel):
    def launch(self, values, stream):
        job, slots, *_ = unflatten(decode.Push, values)
        items, banks = int(at(job.bounds, 2)[1]), self.table(job.dst.table)
        maps = job.num_valid, job.dst.row_map, job.dst.peers
        for item, (depth, row, owner) in enumerate(
            zip(*(at(m, items).tolist() for m in maps), strict=True)
        ):
            shift, first = banks[owner] * LINE, item * job.fan
            rows = enumerate(at(job.src.row_map + 4 * first, depth).tolist(), first)
            terms = {position: row >= 0 and row_in(job.src.data, row) for position, row in rows}
            if not slots:
                present = [(address, position) for position, address in terms.items() if address]
                add(job, row_in(job.dst.data, row) + shift, present)
            for position, address in terms.items() if slots else ():
                cell = row_in(job.dst.data, row * job.fan + int(at(slots + 4 * position, 1)))
                ctypes.memmove(cell + shift, address or bytes(job.row_bytes), job.row_bytes)


class Collect(Kernel):
    def send_row_indices(self, job):
        maps = recv_maps(job.maps, job.room, job.fan)
        banks = self.table(self.signals.channels[COMBINE].write_table)
        for item in range(maps.bounds[1]):
            inbox = job.sum.src.row_map + banks[maps.owners[item]] * LINE
            cells = at(inbox + 4 * job.sum.fan * int(maps.tokens[item]), job.sum.fan)
            rows, slots = (part[item, : maps.num_valid[item]] for part in (maps.rows, maps.slots))
            cells[slots] = rows.where(rows < 0, rows + job.first_row)

    def launch(self, values, stream):
        job = unflatten(decode.Collect, values)
        if job.in_place and job.step.signal != NO_CHANNEL:
            self.send_row_indices(job)
        self.signals.launch(job.step, stream)
        total, silent = job.sum, at(self.signals.s.silent, self.ranks, dtype=torch.int64)
        bank = self.table(self.signals.channels[COMBINE].read_table, 1)[-1] * LINE
        for token in range(total.most * (job.step.wait != NO_CHANNEL)):
            first, terms = token * total.fan, []
            depth = int(at(total.num_valid + 4 * token, 1)) if total.num_valid else total.fan
            for position, rank in enumerate(at(total.ranks + 4 * first, depth).tolist(), first):
                if rank < 0 or silent[rank]:
                    continue
                if not job.in_place:
                    terms.append((row_in(total.src.data, position) + bank, position))
                elif (
                    0 <= (row := int(at(total.src.row_map + bank + 4 * position, 1))) < total.limit
                ):
                    terms.append(
                        (row_in(total.src.data, row) + self.signals.lines[rank] * LINE, position)
                    )
            add(total, row_in(total.dst.data, token), terms)


def require_room(signals, buffer, channel, rows_at, rows, row_bytes, scales=0):
    """The cells that the LL kernels would write must lie in their own region."""
    assert 2 * round_up(row_bytes, 512) + 8 * scales <= buffer.row_stride
    assert rows_at + rows * buffer.row_stride <= buffer.bank_bytes
    flags = signals.channels[DISPATCH].arrived
    assert buffer.base + 2 * buffer.bank_bytes <= flags + signals.s.zeros_line * LINE
    assert buffer.base > signals.channels[channel].dropped and not buffer.base % 16


class LLDispatch(Receive):
    """It takes the way of an offer that is declined. `protocol_model` has the other."""

    def launch(self, values, stream):
        receive, buffer, routing, stride, tokens, zero_copy = unflatten(ll.LLDispatch, values)
        job, me, last = receive.place, self.signals.s.rank, self.ranks - 1
        words = job.records_at + tokens * (record := SLOTS + 3 * job.top_k)
        assert tokens <= buffer.tokens and words <= stride and 8 * words <= buffer.rows_at
        assert buffer.rows_at + tokens * buffer.row_stride <= buffer.owner_stride
        rows = last * buffer.owner_stride + buffer.rows_at, tokens, job.row_bytes, job.scale_count
        require_room(self.signals, buffer, DISPATCH, *rows)
        banks = self.table(self.signals.channels[DISPATCH].write_table)
        for peer in range(self.ranks):
            staged = at(routing + 4 * peer * stride, words)
            lines = banks[peer] + me * receive.step.routing_lines
            at(job.routing + lines * LINE, words).copy_(staged)
            for number in range(int(staged[RECORDS]) * zero_copy):
                source = int(staged[job.records_at + number * record]), banks[me]
                copy_row(job, *source, me * job.pitch + number, self.signals.lines[peer])
        receive = receive._replace(place=job._replace(row_bytes=0)) if zero_copy else receive
        super().launch([*leaves(receive)], stream)


class LLCombine(Collect):
    """As `LLDispatch`. In place, it checks that the push would send what the owners read."""

    def launch(self, values, stream):
        push, collect, buffer = unflatten(ll.LLCombine, values)
        total = collect.sum
        assert total.most <= buffer.tokens and push.grid == collect.grid
        require_room(self.signals, buffer, COMBINE, 0, buffer.tokens * total.fan, total.row_bytes)
        if not collect.in_place:
            Push(self.signals, False).launch([*leaves(push)], stream)
        elif items := int(at(push.sum.bounds, 2)[1]):
            maps, rows = (
                recv_maps(collect.maps, items, collect.fan),
                at(push.sum.dst.row_map, items),
            )
            cells = rows[:, None] * push.sum.fan + (maps.slots if push.slots else 0)
            assert torch.equal(cells, maps.tokens[:, None] * total.fan + maps.slots)
            assert push.sum.src.row_map == collect.maps.rows and not push.sum.weights
        super().launch([*leaves(collect)], stream)
