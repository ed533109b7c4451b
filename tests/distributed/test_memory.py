"""Running out of memory leaves a dispatcher usable, and closing one gives its memory back."""

import gc
import mmap
import os
import time
import weakref
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import check, inputs, make_layer
from support.harness import arranged, dispatcher, marked, oracle_for, round_trip
from support.oracle import Case

import moe_comm
from moe_comm import MoECommError
from moe_comm.cluster.group import Group
from moe_comm.transports.nvshmem import ipc
from moe_comm.transports.nvshmem.memory import NoRoomError
from moe_comm.utils import private_api

CASE, MIB = Case((6, 20, 3)), 2**20


@contextmanager
def failing_allocation(number):
    """Has that allocation of a call's tensors or buffers fail. Yields a list of those that did."""
    made, failed = count(), []

    def failing(allocate):
        def call(*args, **kwargs):
            if next(made) == number:
                failed.append(number)
                raise torch.OutOfMemoryError("out of memory")
            return allocate(*args, **kwargs)

        return call

    with (
        mock.patch.object(private_api, "empty_cuda", failing(private_api.empty_cuda)),
        mock.patch.object(private_api, "public_empty", failing(private_api.public_empty)),
        mock.patch.object(torch, "empty", failing(torch.empty)),
    ):
        yield failed


def each_allocation_of_a_step(backend, tokens):
    with (
        arranged(backend) as settings,
        mock.patch("support.dense_layer.device", lambda: settings["device"]),
    ):
        layer, xs = make_layer(**settings), inputs((tokens,))
        check(layer, layer, xs)
    for number in count():
        try:
            with failing_allocation(number) as failed:
                layer(xs[0].clone().requires_grad_()).sum().backward()
        except torch.OutOfMemoryError:
            check(layer, layer, xs)
        if not failed:
            return number


@pytest.mark.parametrize("backend", marked("gloo", "model", "nvshmem"))
@pytest.mark.parametrize("tokens", [9, 40], ids=["fixed", "in-rounds"])
def test_a_lone_layer_survives_each_allocation_of_a_step_failing(backend, tokens, on_ranks):
    assert on_ranks(1, each_allocation_of_a_step, backend, tokens)[0] > 10


def batch_size_finder():
    layer = moe_comm.MoELayer(1024, 512, 16, 4, dtype=torch.bfloat16, max_tokens=8192)
    small = torch.randn(64, 1024, dtype=torch.bfloat16, device="cuda")
    expected, failures = layer(small), 0
    for tokens in 8000, 20000:
        x = small.repeat(tokens // 64, 1).requires_grad_()
        layer(x).sum().backward()
        for spare in range(2, 500, 25):
            layer.zero_grad()
            torch.cuda.empty_cache()
            limit = torch.cuda.memory_reserved() + spare * MIB
            torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
            try:
                layer(x).sum().backward()
            except torch.OutOfMemoryError:
                failures += 1
            finally:
                torch.cuda.set_per_process_memory_fraction(1.0)
            assert torch.equal(layer(small), expected)
    return failures


@pytest.mark.gpu
def test_a_batch_size_finder_can_retry(on_ranks):
    assert on_ranks(1, batch_size_finder)[0] > 10


@torch.no_grad()
def before_sending(backend):
    with dispatcher(backend, CASE) as ep:
        oracle = oracle_for(ep, CASE)

        def repeated(call, *args, **options):
            if dist.get_rank() == 1:
                with failing_allocation(0), pytest.raises(torch.OutOfMemoryError):
                    call(*args, **options)
            return call(*args, **options)

        for capacity in None, 199, 199:
            round_trip(ep, CASE, "expert", capacity=capacity)
            batch = repeated(ep.dispatch, *oracle.inputs(), capacity=capacity)
            y = oracle.experts(batch, "expert")
            oracle.check_sum(repeated(ep.combine, y, batch.plan), "expert")
            oracle.check_sum(repeated(ep.combine_send, y, batch.plan).wait(), "expert")


def test_a_call_that_has_sent_nothing_can_be_repeated(small_backend, on_ranks):
    on_ranks(3, before_sending, small_backend)


@torch.no_grad()
def while_receiving(backend):
    with dispatcher(backend, case := Case((9,))) as ep:
        call = ep.dispatch_send(*oracle_for(ep, case).inputs())
        with failing_allocation(0), pytest.raises(torch.OutOfMemoryError):
            call.wait()
        with pytest.raises(MoECommError, match="this dispatch ran out of memory"):
            call.wait()
        round_trip(ep, case, "expert")


@pytest.mark.parametrize("backend", marked("gloo", "model", "nvshmem"))
def test_a_lone_rank_survives_a_wait_that_runs_out_of_memory(backend, on_ranks):
    on_ranks(1, while_receiving, backend)


@torch.no_grad()
def lets_go_of_its_heap(backend, how):
    """Without the cycle collector, which a program cannot count on."""
    gc.collect()
    gc.disable()
    try:
        ep = dispatcher(backend, CASE, zero_copy_rows=400)
        heap = weakref.ref(ep._engine.transport._heap.memory.untyped_storage())
        small = ep.with_max_tokens(20)
        kept = [round_trip(each, CASE, "expert", capacity=199) for each in (ep, small)]
        small.dispatch(*oracle_for(ep, CASE).inputs(), layout="rank", zero_copy=True)
        ep.check()
        assert heap() is not None and kept
        if how == "closed":
            ep.close()
        else:
            del ep, small
        return heap() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("backend", marked("model", "model-3x2", "nvshmem"))
@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_nothing_keeps_a_heap(backend, how, on_ranks):
    assert all(on_ranks(3, lets_go_of_its_heap, backend, how))


def through_descriptors():
    """The stand-in for CUDA has files in memory, and on rank 2 no room for large ones."""
    rank, mapped, open_files = dist.get_rank(), {}, len(os.listdir("/proc/self/fd"))

    def create(gpu, size):
        if size > 4096 and rank == 2:
            return -1
        os.truncate(descriptor := os.memfd_create("heap"), size)
        return descriptor

    def map_file(gpu, descriptor, size):
        memory = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
        mapped[memory.data_ptr()] = memory
        return memory.data_ptr()

    def as_tensor(memory, device):
        tensor = mapped[memory.__cuda_array_interface__["data"][0]][:]
        tensor.owner = memory
        return tensor

    native = SimpleNamespace(
        ipc_page_size=lambda gpu: 4096,
        ipc_create=create,
        ipc_map=map_file,
        ipc_unmap=lambda address, size: mapped.pop(address),
    )
    given = native, Group(None, 60), torch.device("cpu")
    with mock.patch.object(ipc.DeviceMemory, "as_tensor", as_tensor):
        heap = ipc.open_heap(*given, 9, (0, 1, 2))
    for lines in heap.peer_lines:
        mapped[heap.memory.data_ptr() + 128 * lines][rank] = rank + 1
    dist.barrier()
    view = heap.memory
    heap.give_up()
    del heap
    assert view[:4].tolist() == [1, 2, 3, 0] and len(mapped) == 1
    del view
    with pytest.raises(NoRoomError, match=r"ranks \[2\] have no room"):
        ipc.open_heap(*given, 9000, (0, 1, 2))
    native.ipc_page_size = lambda gpu: 4096 * (rank != 1)
    with pytest.raises(ipc.NoSharingError, match="rank 1's GPU cannot export"):
        ipc.open_heap(*given, 9, (0, 1, 2))
    return len(mapped), len(os.listdir("/proc/self/fd")) - open_files


def test_ranks_of_a_host_share_heaps_and_leave_nothing_open(on_ranks):
    assert all(mapped == 0 and files <= 0 for mapped, files in on_ranks(3, through_descriptors))


def free_mib():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    dist.barrier()
    time.sleep(0.2)
    free = torch.cuda.mem_get_info()[0] // MIB
    dist.barrier()
    return free


def returned_to_cuda():
    """Each heap has over 1 GiB."""
    rank, pair, rows = dist.get_rank(), dist.new_group([0, 1]), 2**30 // (2 * CASE.hidden)
    xs, options = inputs((9, 20, 3)), {"max_tokens": 2**19}
    check(warm := make_layer(), warm, xs)
    round_trip(dispatcher("nvshmem", CASE), CASE, "expert")
    before, used = free_mib(), {}

    ep = dispatcher("nvshmem", CASE, zero_copy_rows=rows)
    round_trip(ep, CASE, "expert")
    used["open"] = before - free_mib()
    ep.close()
    used["closed"] = before - free_mib()
    if rank < 2:
        dispatcher(
            "nvshmem", replace(CASE, tokens=(6, 20)), group=pair, zero_copy_rows=rows
        ).close()
    used["closed on a pair"] = before - free_mib()

    layer = make_layer(**options)
    layer(xs[rank]).sum().backward()
    used["layer"] = before - free_mib()
    moe_comm.close_layers()
    used["close_layers"] = before - free_mib()
    layer(xs[rank]).sum().backward()
    del layer
    gc.collect()
    used["deleted layer"] = before - free_mib()
    return used


@pytest.mark.gpu
@pytest.mark.alone
def test_closed_and_deleted_heaps_return_to_cuda(on_ranks):
    used = on_ranks(3, returned_to_cuda)[0]
    assert min(used.pop("open"), used.pop("layer")) > 3000 and max(used.values()) < 500, used


def collected_at_different_times():
    rank, xs = dist.get_rank(), inputs((9, 20))

    def used_layer():
        check(layer := make_layer(max_tokens=33), layer, xs)
        return layer, weakref.ref(*layer._pool.dispatchers.values())

    first, dispatcher_of_first = used_layer()
    second, dispatcher_of_second = used_layer()
    assert dispatcher_of_first() is dispatcher_of_second()
    del first
    second = second if rank else None
    gc.collect()
    assert (dispatcher_of_first() is None) == (rank == 0)
    third, dispatcher_of_third = used_layer()
    assert third and dispatcher_of_third() not in (None, dispatcher_of_first())


def test_layers_share_a_dispatcher_only_while_every_rank_has_it(on_ranks):
    on_ranks(2, collected_at_different_times)
