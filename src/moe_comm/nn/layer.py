"""A mixture-of-experts layer whose experts are spread over ranks."""

import logging
from functools import cache
from typing import Any, Unpack
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from moe_comm import stored
from moe_comm.cluster.group import Group
from moe_comm.formats.config import DTYPES, MAX_EXPERTS, MAX_TOP_K
from moe_comm.fp8_format import FP8Options
from moe_comm.nn import pickling
from moe_comm.nn.balance.losses import GlobalBatch, balance_loss, z_loss
from moe_comm.nn.balance.replicas import SlotWeights
from moe_comm.nn.balance.slots import (
    BalanceOptions,
    Slots,
    has_slots,
    require_saving_hook,
    shows_slots,
)
from moe_comm.nn.data_parallel import watch_copies
from moe_comm.nn.experts import OwnExperts, SharedExperts, SwiGLUExperts
from moe_comm.nn.pool import DispatcherOptions, Pool, compute_dtype
from moe_comm.nn.routed import RoutedCall, RoutedOptions
from moe_comm.nn.routers import SoftmaxRouter
from moe_comm.nn.sharding import Sharding, moved, sharding_of
from moe_comm.nn.streams import Branch
from moe_comm.ops.grouped_mm import require_aligned
from moe_comm.plan import Batch
from moe_comm.runtime import validate
from moe_comm.runtime.dispatch_spec import cast_options
from moe_comm.utils import checks, private_api

_SHARED_BRANCH = 2
_fsdp_dtypes: "WeakKeyDictionary[nn.Module, torch.dtype | None]" = WeakKeyDictionary()


@stored.public
class MoELayer(nn.Module):
    """Routes `[..., hidden]` tokens, runs each on its experts' ranks, and sums the results.

    Every rank of the group calls it, and its backward pass, in the same order, even with no tokens.
    The experts' gradients are those of the mean of the ranks' losses.

    Args:
        hidden: Channels in a token.
        intermediate: The width of a SwiGLU expert. None if `experts` is given.
        num_experts: Experts in all.
        top_k: Experts for each token.
        group: A process group, or one dimension of a device mesh. None is the default group.
        router: Maps `[T, hidden]` to `(topk_idx, topk_weights)`, and for a balance loss also to
            `[T, num_experts]` probabilities. By default a `SoftmaxRouter`.
        experts: Maps a batch's `(tokens, counts)` to its results. Each parameter has all experts on
            its first axis. They are sharded here, and `forward` sees this rank's part of them, and
            of each buffer whose first axis has `num_experts` entries.
        shared_experts: The width of a SwiGLU that every token passes too, or a module for that.
        fp8: Whether, and how, tokens are dispatched as e4m3. Gradients pass straight through.
        fp8_gemms: Whether SwiGLU experts run the GEMMs of both passes in FP8, on casts of their
            weights. Tokens and the output's gradient are then dispatched as e4m3.
        dequantize: If false, `experts` get e4m3 tokens as they arrive, and the batch's `scales`
            and `source` as keywords.
        redispatch: Whether the backward pass dispatches the tokens again, so that SwiGLU experts
            need not keep their input.
        capacity: The rows that this rank's experts take in a micro-batch. With it the layer never
            waits on the host, and so can be captured in a CUDA graph.
        micro_batches: With 2, one half of the tokens travels while your own experts run on the
            other. SwiGLU experts hide their communication without it, and take the whole batch.
        redundant_experts: Spare slots over all ranks, for replicas of a batch's busy experts.
        capacity_factor: In training, an expert takes at most this times an even share of a rank's
            tokens. Those of least weight are dropped, and counted in `expert_load`.
        global_balance: Whether the balance loss takes the experts' shares from all ranks, and all
            micro-batches since the last optimizer step. A process group stands for its ranks.
        average_gradients: If false, the experts' gradients are those of the sum of the losses.
        dtype: Of the parameters. PyTorch's default otherwise.
        device: PyTorch's default, but the current GPU in place of the CPU.
        options: For the `Dispatcher`. `max_tokens` is 4,096 by default.

    Attributes:
        local_experts: The range of expert ids that this rank holds.
    """

    # For pickles that have none of these.
    _global_batch: GlobalBatch | None = None
    dequantize, redispatch, fp8_gemms = True, False, False

    def __init__(
        self,
        hidden: int,
        intermediate: int | None,
        num_experts: int,
        top_k: int,
        group: "dist.ProcessGroup | DeviceMesh | None" = None,
        *,
        router: nn.Module | None = None,
        experts: nn.Module | None = None,
        shared_experts: int | nn.Module | None = None,
        fp8: bool | FP8Options = False,
        fp8_gemms: bool = False,
        dequantize: bool = True,
        redispatch: bool = False,
        capacity: int | None = None,
        micro_batches: int = 1,
        redundant_experts: int = 0,
        capacity_factor: float | None = None,
        global_balance: "bool | dist.ProcessGroup" = False,
        average_gradients: bool = True,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        **options: Unpack[DispatcherOptions],
    ) -> None:
        super().__init__()
        self.hidden = checks.integer("hidden", hidden, 1)
        self.num_experts = checks.integer("num_experts", num_experts, 1, MAX_EXPERTS)
        self.top_k = checks.integer("top_k", top_k, 1, MAX_TOP_K)
        self.capacity = None if capacity is None else checks.integer("capacity", capacity, 0)
        self.fp8, self.micro_batches = fp8, checks.integer("micro_batches", micro_batches, 1, 2)
        self.dequantize, self.redispatch, self.fp8_gemms = dequantize, redispatch, fp8_gemms
        if not isinstance(fp8, FP8Options):
            checks.choice("fp8", fp8, (False, True))
        checks.choice("dequantize", dequantize, (False, True))
        checks.choice("redispatch", redispatch, (False, True))
        checks.choice("fp8_gemms", fp8_gemms, (False, True))
        if fp8_gemms and experts is not None:
            raise ValueError(
                "fp8_gemms=True serves only SwiGLU experts, since yours have their own GEMMs. "
                "Leave it out, and give them e4m3 tokens with fp8=True and dequantize=False."
            )
        if not (dequantize or (fp8 and experts is not None)):
            raise ValueError(
                "dequantize=False hands e4m3 tokens to experts of your own. Pass fp8=True and "
                "experts too, or leave it out."
            )
        if redispatch and experts is not None:
            raise ValueError(
                "redispatch=True serves only SwiGLU experts, since yours decide what they keep. "
                "Leave it out, and use activation checkpointing."
            )
        checks.choice("dtype", dtype := dtype or torch.get_default_dtype(), DTYPES)
        for name, module in ("router", router), ("experts", experts):
            if module is not None and not isinstance(module, nn.Module):
                raise TypeError(f"{name}={module!r} is not a module. Pass an nn.Module.")
        if (intermediate is None) == (experts is None):
            raise ValueError(
                f"intermediate={intermediate} and experts are both given or both missing. Pass a "
                "width for SwiGLU experts, or None and your own experts."
            )
        place = _device(device)
        sharding = Sharding.of(group, self.num_experts, place)
        balance = BalanceOptions(redundant_experts, capacity_factor, average_gradients)
        self.local_experts = sharding.held
        self._pool = Pool.of(sharding, balance.table(sharding).width, options)
        if not isinstance(global_balance, dist.ProcessGroup):
            checks.choice("global_balance", global_balance, (False, True))
        if global_balance is not False:
            ranks = Group(None if global_balance is True else global_balance)
            self._global_batch = GlobalBatch(ranks.handle, self.num_experts)

        if router is None:
            router = SoftmaxRouter(hidden, num_experts, top_k).to(dtype)
        self.router = moved(router, place)
        self.experts: nn.Module
        if experts is None:
            width = checks.integer("intermediate", intermediate, 1)
            require_aligned("hidden", self.hidden)
            require_aligned("intermediate", width)
            self.experts = SwiGLUExperts(self.hidden, width, sharding, dtype, place)
        else:
            self.experts = OwnExperts(experts, sharding, place)
        Slots(sharding, self._pool, balance, place, True).attach(self.experts)
        if shared_experts is not None and not isinstance(shared_experts, nn.Module):
            width = checks.integer("shared_experts", shared_experts, 1)
            shared_experts = SharedExperts(self.hidden, width, dtype, place)
        self.shared_experts = None if shared_experts is None else moved(shared_experts, place)
        watch_copies(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not any(map(has_slots, self.experts.modules())):  # A pickle of the first release.
            sharding, device = sharding_of(self.experts), validate.device(None)
            assert sharding is not None
            Slots(sharding, self._pool, BalanceOptions(), device, True).attach(self.experts)
        for module in filter(has_slots, self.experts.modules()):
            require_saving_hook(module)
            pickling.allow(module)
        watch_copies(self)

    def check(self) -> None:
        """Waits for the GPU, and raises any fault that no call has raised yet.

        Layers that share a dispatcher share their faults.
        """
        self._pool.check()

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, num_experts={self.num_experts}, local={self.local_experts}"

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        return_balance_loss: bool = False,
        return_z_loss: bool = False,
    ) -> Tensor | tuple[Tensor, ...]:
        """Returns the output, followed by the losses that are asked for.

        `mask` has `x`'s shape without the last axis, and is zero for padding. That is taken as
        zeros, goes to no routed expert, and counts in no loss. For the z-loss, the router is called
        with `return_logits=True`, and returns those fourth.
        """
        checks.tokens("x", x, self.hidden)
        tokens = x.reshape(-1, self.hidden)
        if mask is not None:
            tokens = tokens.masked_fill(padding := _padding(mask, x), 0)
        ids, weights, *more = self.router(
            tokens, **{"return_logits": True} if return_z_loss else {}
        )
        if mask is not None:
            ids = ids.masked_fill(padding, -1)
        if return_balance_loss and not more:
            raise ValueError(
                "return_balance_loss=True needs probabilities. Have the router return them third."
            )
        if return_z_loss and len(more) < 2:
            raise ValueError("return_z_loss=True needs logits. Have the router return them fourth.")
        if self.shared_experts is not None:  # Launched first: a dispatch may wait on the host.
            branch = Branch(_SHARED_BRANCH, tokens)
            with branch.scope():
                shared = self.shared_experts(tokens)
        rows = tokens.to(compute_dtype(tokens))
        call, fused = self._begin(rows, ids, weights)
        out = self.experts(rows, call=call) if fused else self._call_on_batches(rows, call)
        if self.shared_experts is not None:
            out = out + branch.join(shared)
        # A change in place to a view would drop the hooks that FSDP2 puts on a module's output.
        results = [private_api.reshape_result(out, x.shape)]
        if return_balance_loss and self._global_batch is not None:
            results.append(self._global_batch.balance_loss(ids, more[0], self.training))
        elif return_balance_loss:
            results.append(balance_loss(ids, more[0]))
        if return_z_loss:
            results.append(z_loss(ids, more[1]))
        return tuple(results) if len(results) > 1 else results[0]

    def _begin(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[RoutedCall, bool]:
        """Also returns whether the call can take its fused route."""
        built_in = isinstance(self.experts, SwiGLUExperts)
        options = RoutedOptions(
            *cast_options(self.fp8),
            self.capacity,
            self.micro_batches,
            self.redispatch,
            self.fp8_gemms,
        )
        fused = built_in and not private_api.has_hooks(self.experts)
        if not (fused or shows_slots(self.experts)):
            raise ValueError(
                f"layer.experts is a {type(self.experts).__name__}, which hides the attributes of "
                "the experts that the layer made. Wrap the whole layer, or pass the layer your own "
                "experts. PEFT's LoRA reaches experts only in a model given to parallelize."
            )
        if (self.redispatch or self.fp8_gemms) and not fused:
            name = "redispatch" if self.redispatch else "fp8_gemms"
            raise ValueError(
                f"{name}=True cannot serve experts that have hooks or a wrapper. Remove those, "
                f"or set layer.{name} = False."
            )
        given = self._pool, x, ids, weights, self.top_k, options
        return RoutedCall(self.experts, *given, our_gemms=built_in, fused=fused), fused

    def _call_on_batches(self, x: Tensor, call: RoutedCall) -> Tensor:
        if not (torch.compiler.is_compiling() or isinstance(self.experts, OwnExperts)):
            _report_callback()
        held = call.slot_weights

        def compute(rows: Tensor, batch: Batch) -> Tensor:
            more: dict[str, object] = {} if type(held) is SlotWeights else {"replicas": held}
            if isinstance(self.experts, OwnExperts) and private_api.is_fully_sharded(self):
                more["dtype"] = self._fsdp_dtype()
            if not self.dequantize:
                more |= {"scales": batch.scales, "source": batch.source}
            return self.experts(rows, batch.counts[: held.size], **more)

        built_in = isinstance(self.experts, SwiGLUExperts)
        return call.with_callback(x, compute, dequantize=self.dequantize, pad=built_in)

    @torch.compiler.assume_constant_result
    def _fsdp_dtype(self) -> torch.dtype | None:
        """FSDP2 leaves out experts that no other rank holds, so the layer applies its policy."""
        if self not in _fsdp_dtypes:
            _fsdp_dtypes[self] = private_api.fsdp_dtype(self)
        return _fsdp_dtypes[self]


def _padding(mask: object, x: Tensor) -> Tensor:
    """bool `[T, 1]`."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask is a {type(mask).__name__}. Pass a tensor that is 0 for padding.")
    if mask.shape != x.shape[:-1] or mask.device != x.device or mask.is_floating_point():
        raise ValueError(
            f"mask is {mask.dtype} {list(mask.shape)} on {mask.device}. Pass bools or integers of "
            f"shape {list(x.shape[:-1])} on {x.device}, with 0 for padding."
        )
    return mask.reshape(-1, 1) == 0


@cache
def _report_callback() -> None:
    logging.getLogger("moe_comm").warning(
        "a layer's experts have hooks or a wrapper, so they are called on each batch. For SwiGLU "
        "experts that is slower, and keeps more memory."
    )


def _device(value: torch.device | str | int | None) -> torch.device:
    if value is None and torch.get_default_device().type != "cpu":
        value = torch.get_default_device()
    return torch.device("meta") if str(value) == "meta" else validate.device(value)
