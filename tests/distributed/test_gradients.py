"""Dispatch, combine and the cast as operators: their gradients, and opcheck."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.gradients import compare, through
from support.harness import LAYOUTS, dispatcher, marked, oracle_for, poisoned
from support.oracle import Case
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from moe_comm import FP8Options, dequantize_fp8, quantize_fp8
from moe_comm.formats.plan_buffer import PlanView
from moe_comm.formats.recv_counts import HostCounts

CASE = Case((6, 0, 19), dtype=torch.float32)
ROUNDS = replace(CASE, tokens=(70, 0, 9))
BACKENDS = marked("gloo", "model-3x2", "nvshmem", "worst-3x2")


def gradients(backend):
    with dispatcher(backend, CASE) as ep:
        forms = [(CASE, layout, {}) for layout in LAYOUTS] + [
            (ROUNDS, "expert", {"align": 4}),
            (ROUNDS, "rank", {}),
            (CASE, "expert", {"capacity": 99}),
            (CASE, "rank", {"capacity": 99}),
            (replace(CASE, routing="one"), "expert", {}),
            (CASE, "expert", {"fp8": True}),
            (CASE, "batched", {"fp8": FP8Options(scale="ue8m0", column_major=True)}),
        ]
        for case, layout, options in forms:
            oracle = oracle_for(ep, case)
            tolerance = 0.08 if "fp8" in options else 1e-5
            compare(oracle, lambda *a: through(ep, oracle, layout, *a, **options), tolerance)  # noqa: B023


@pytest.mark.parametrize("backend", [*BACKENDS, *marked("nvshmem-8x1", "nccl")])
def test_gradients_of_tokens_and_weights(backend, on_ranks):
    on_ranks(3, gradients, backend)


def other_forms(backend):
    with dispatcher(backend, CASE) as ep:
        oracle = oracle_for(ep, CASE)

        def plain(*args):
            return through(ep, oracle, "expert", *args)

        def reused(x, ids, weights):
            plan = ep.dispatch(x.detach(), ids, weights).plan
            batch = ep.dispatch(x, plan=plan)
            return ep.combine(
                oracle.gained(replace(batch, tokens=batch.tokens.sin()), "expert"), batch.plan
            )

        compare(oracle, reused)
        compare(oracle, lambda *args: checkpoint(plain, *args, use_reentrant=False))

        # A plan from the direct path serves too, and autocast converts the rows.
        x, ids, _ = oracle.inputs()
        half = x.half().requires_grad_()
        with torch.autocast(ep.device.type):
            batch = ep.dispatch(half, plan=ep.dispatch(x, ids).plan)
            ep.combine(batch.tokens.half(), batch.plan).sum().backward()
        assert torch.equal(half.grad, (ids >= 0).sum(1, keepdim=True).half().expand_as(x))

        # Ranks with no rows return a tensor that has nothing to do with their input.
        x, ids = x.requires_grad_(), torch.zeros_like(ids)
        batch = ep.dispatch(x, ids)
        y = batch.tokens * 2 if len(batch.tokens) else torch.empty_like(batch.tokens)
        ep.combine(y, batch.plan).sum().backward()
        assert torch.equal(x.grad, torch.full_like(x, 2 * CASE.top_k))


@pytest.mark.parametrize("backend", BACKENDS)
def test_plans_checkpoints_autocast_and_idle_ranks(backend, on_ranks):
    on_ranks(3, other_forms, backend)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        if operator.namespace == "moe_comm":
            name = operator.name().removeprefix("moe_comm::").removesuffix("_forward")
            self.calls.append((getattr(torch.ops.moe_comm, name).default, args))
        return operator(*args, **kwargs or {})


def test_inference_takes_the_direct_path(device):
    case = Case((9,), dtype=torch.float32)
    with dispatcher("nvshmem" if device.type == "cuda" else "gloo", case) as ep, Recorder() as seen:
        oracle = oracle_for(ep, case)
        x, ids, weights = oracle.inputs()
        through(ep, oracle, "expert", x, ids, weights, fp8=True)
        with torch.no_grad():
            through(ep, oracle, "expert", x.requires_grad_(), ids, weights)
        assert not seen.calls
        through(ep, oracle, "expert", x, ids, weights)
        assert len(seen.calls) == 2


def test_the_cast_passes_small_gradients_straight_through(device):
    x = torch.randn(3, 200, device=device, requires_grad=True)
    direction = torch.randn_like(x) * 1e-9
    dequantize_fp8(*quantize_fp8(x), torch.float32, source=x).backward(direction)
    assert torch.equal(x.grad, direction)


def leaf(tensor, differentiable):
    return tensor.detach().requires_grad_(differentiable and tensor.requires_grad)


def opcheck(backend):
    case = replace(CASE, tokens=(6, 9))
    with dispatcher(backend, case) as ep:
        oracle = oracle_for(ep, case)
        with Recorder() as seen:
            compare(oracle, lambda *args: through(ep, oracle, "expert", *args))
            compare(oracle, lambda *args: through(ep, oracle, "rank", *args, capacity=40))
            x, ids, _ = oracle.inputs()
            plan = ep.dispatch(x, ids, layout="batched").plan
            batch = ep.dispatch(x.requires_grad_(), plan=plan, fp8=True)
            dequantize_fp8(batch.tokens, batch.scales, source=batch.source)
            quantize_fp8(x)
        # opcheck wants the same plan from each run. But its unused entries are not written, and
        # its serial number counts the dispatches.
        unchanging = property(lambda _: 0, lambda *_: None)
        elsewhere = torch.zeros(2, dtype=torch.int32) if backend == "gloo" else None
        with (
            poisoned(),
            mock.patch.object(HostCounts, "taken", unchanging, create=True),
            mock.patch.object(PlanView, "serial_words", lambda _: elsewhere),
        ):
            ep._engine._launch_plans.clear()
            for operator, args in seen.calls:
                tests = ["test_schema", "test_faketensor", "test_aot_dispatch_dynamic"]
                forward = "backward" not in operator.name()
                args = [leaf(a, forward) if isinstance(a, torch.Tensor) else a for a in args]
                if forward:
                    tests.append("test_autograd_registration")
                torch.library.opcheck(operator, args, test_utils=tests)
    dist.barrier()
    return {operator.name().removeprefix("moe_comm::") for operator, _ in seen.calls}


@pytest.mark.parametrize("backend", marked("gloo", "nvshmem"))
def test_opcheck(backend, on_ranks):
    names = "dispatch dispatch_along_plan dispatch_backward combine combine_backward"
    names += " quantize dequantize"
    assert on_ranks(2, opcheck, backend)[0] == {*names.split(), "batch_meta"}
