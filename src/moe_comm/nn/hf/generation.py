"""`generate` on ranks that make different numbers of forward passes.

All ranks go round the model's experts modules in one order. A rank with nothing for a module calls
it with no tokens, and so serves its experts to the others. Each dispatch tells every rank whether
any had tokens, so they stop together, after a whole round with none, and need no other exchange.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from moe_comm import stored
from moe_comm.errors import MoECommError
from moe_comm.nn.balance.load import frozen_weights
from moe_comm.nn.hf.experts import ParallelForward, forward_of
from moe_comm.nn.pool import check_layers
from moe_comm.nn.sharding import sharded_experts


class _Call(NamedTuple):
    """What a call with no tokens must share with the other ranks' calls."""

    hidden: int
    top_k: int
    dtype: torch.dtype
    device: torch.device
    autocast: bool


class _Order:
    def __init__(self, models: list[nn.Module]) -> None:
        # Each experts module, or the adapter around it if there is one.
        self.modules: list[nn.Module] = []
        self.forwards: list[ParallelForward] = []
        for model in models:
            for name in sharded_experts(model):
                if (forward := forward_of(model.get_submodule(name))) is None:
                    raise MoECommError(
                        f"generate serves only experts that parallelize has sharded, and {name} "
                        "is an MoELayer's. Call the model itself, equally often on every rank."
                    )
                self.modules.append(model.get_submodule(name.split(".base_layer")[0]))
                self.forwards.append(forward)
        self.calls: list[_Call | None] = [None] * len(self.modules)
        self.last: _Call | None = None
        self.next, self.serving = 0, False

    def take(self, position: int, x: Tensor, ids: Tensor) -> bool:
        """Serves any modules that come before this one. Returns False if there is nothing to do."""
        if self.serving:
            return True
        if not x.shape[0]:  # To the others it would look as if this rank had finished.
            return False
        sizes, autocast = (x.shape[-1], ids.shape[-1]), torch.is_autocast_enabled(x.device.type)
        self.calls[position] = self.last = _Call(*sizes, x.dtype, x.device, autocast)
        while self.next != position:
            self.serve()
        self.next = (position + 1) % len(self.modules)
        return True

    @torch.no_grad()
    def serve(self) -> bool:
        """Calls the next module with no tokens. Returns whether any rank had some."""
        module, pool = self.modules[self.next], self.forwards[self.next].slots.pool
        call = self.calls[self.next] or self.last
        assert call is not None
        empty = partial(torch.empty, 0, device=call.device)
        routing = empty(call.top_k, dtype=torch.int64), empty(call.top_k)
        autocast = torch.autocast(call.device.type, call.dtype) if call.autocast else nullcontext()
        self.serving = True
        try:
            with autocast:
                module(empty(call.hidden, dtype=call.dtype), *routing)
        finally:
            self.serving = False
        self.next = (self.next + 1) % len(self.modules)
        return not pool.last_was_empty(*call[:-1])

    def finish(self, model: Any) -> None:
        if self.last is None:  # One token through the model shows how it calls its experts.
            token = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
            options = {"attention_mask": token + 1, "max_new_tokens": 1}
            type(model).generate(model, token, **options)
        idle = 0
        while idle < len(self.modules):
            idle = 0 if self.serve() else idle + 1


def _in_turns(order: _Order, model: Any, own: Callable[[], Any]) -> Any:
    """Returns what `own` does, after which this rank serves its experts until all have ended."""
    if not order.modules or order.forwards[0].turn is not None:
        return own()  # As the assistant in another call.
    for position, forward in enumerate(order.forwards):
        forward.turn = partial(order.take, position)
    try:
        result = own()
    except MoECommError:
        raise
    except Exception:
        with suppress(MoECommError):  # The other ranks' texts need not be lost too.
            order.finish(model)
        raise
    else:
        order.finish(model)
        check_layers()
        return result
    finally:
        for forward in order.forwards:
            forward.turn = None


def _has_fsdp(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules())


@stored.private
def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """The model's own `generate`, with each rank's own prompts."""
    own = partial(type(model).generate, model, *args)
    models = [*dict.fromkeys((model, kwargs.get("assistant_model") or model))]

    def run() -> Any:
        result = _without_prompt(args, kwargs)
        return own(**kwargs) if result is None else result

    with frozen_weights(nn.ModuleList(models)):
        if not _has_fsdp(model):
            return _in_turns(_Order(models), model, run)
        result = own(**{"synced_gpus": True} | kwargs)  # Every rank must run all of each pass.
        check_layers()
        return result


@stored.private
def generate_batch(model: Any, *args: Any, **kwargs: Any) -> Any:
    """The model's own `generate_batch`, with each rank's own prompts."""
    from transformers import ContinuousBatchingConfig

    if _has_fsdp(model):
        raise ValueError(
            "generate_batch makes other passes on each rank, and FSDP2 needs the same ones. Call "
            "generate."
        )
    call = inspect.signature(own := type(model).generate_batch).bind(model, *args, **kwargs)
    config = call.arguments.get("continuous_batching_config") or ContinuousBatchingConfig()
    if config.use_cuda_graph is None:  # The experts wait on the host.
        config = copy.copy(config)
        config.use_cuda_graph = False
    call.arguments["continuous_batching_config"] = config
    with frozen_weights(model):
        return _in_turns(_Order([model]), model, partial(own, *call.args, **call.kwargs))


@stored.private
def init_continuous_batching(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Outside `generate_batch`, nothing tells a rank with no requests to serve its experts."""
    if _Order([model]).forwards[0].turn is None:
        raise MoECommError(
            "a continuous batching manager would stop serving this rank's experts whenever it had "
            "no requests. Call generate_batch on every rank."
        )
    return type(model).init_continuous_batching(model, *args, **kwargs)


def _without_prompt(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result for a batch of no sequences, which Transformers does not take. Otherwise None."""
    from transformers.generation import GenerateDecoderOnlyOutput

    given = *args[:1], *map(kwargs.get, ("inputs", "input_ids", "inputs_embeds"))
    for prompts in given:
        if isinstance(prompts, Tensor) and not prompts.shape[0]:
            ids = prompts.new_empty(prompts.shape[:2], dtype=torch.int64)
            return GenerateDecoderOnlyOutput(ids) if kwargs.get("return_dict_in_generate") else ids
    return None
