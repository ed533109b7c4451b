"""The built-in routers' kernels, as the stages of launch plans. They need no dispatcher."""

from typing import ClassVar

import torch
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.experts import Scoring, router_part
from moe_comm.runtime.args import ABSENT, CallArgs, Shapes
from moe_comm.runtime.launch_plan import LaunchPlan, Player, Stages
from moe_comm.transports.kernels import kernels_for
from moe_comm.transports.nvshmem import build
from moe_comm.utils.device import DeviceLimits, aligned, allocator, on_device

_FEW_TOKENS = 32
_FEW_LOGITS, _MANY_LOGITS = 2**17, 2**20  # A few would leave most SMs without a tile.

_players: dict[tuple[object, ...], Player] = {}


class _RouterStages(Stages):
    RANGES: ClassVar = dict.fromkeys(("project", "top_k", "top_k_backward"), ())
    args: "_RouterArgs"

    def __init__(self, args: "_RouterArgs") -> None:
        self.args, self.names = args, [*args.stages]
        self._kernels, self._limits = kernels_for(args.device), DeviceLimits.of(args.device)

    def project(self) -> None:
        args = self.args
        whole = (args.num_tokens, 1, args.experts), (args.experts, args.experts, 1), 0
        out = args.logits.as_strided(*whole) if args.parts is None else args.parts
        self._kernels.project(args.x, args.weight, out, args.tile, self._limits)

    def top_k(self) -> None:
        args = self.args
        given = args.x if args.weight is None else args.logits, args.bias
        results = args.ids, args.weights, args.probabilities
        self._kernels.top_k(*given, *results, args.form, self._limits, args.parts)

    def top_k_backward(self) -> None:
        args = self.args
        given = args.x, args.ids, args.grad_weights, args.grad_probabilities
        self._kernels.top_k_backward(*given, args.grad_logits, args.form, self._limits)


class _RouterArgs(CallArgs):
    """`x` is the tokens if there is a `weight`, and otherwise their logits."""

    NUMBERS: ClassVar = ("num_tokens",)
    fixed, rounds, tile = True, 1, 0
    stages: tuple[str, ...]
    weight = bias = parts = logits = ids = weights = probabilities = ABSENT
    grad_weights = grad_probabilities = grad_logits = ABSENT

    def __init__(self, x: Tensor, form: Scoring) -> None:
        self.x, self.form, self.device = x.contiguous(), form, x.device
        self.num_tokens, self.experts = x.shape

    def play(self, *options: object) -> None:
        """Until a dispatcher has loaded the extension, Triton makes the launches."""
        key = self.device, self.form, self.stages, *options, *self.describe_inputs()
        with on_device(self.device):
            self.allocate(allocator(self.device), self.shapes())
            if key not in _players:
                limits = DeviceLimits.of(self.device)
                if limits.arch and limits.arch not in build.loaded:
                    return _RouterStages(self).run(self.stages, self)
                stages = _RouterStages(self.symbolic())
                _players[key] = LaunchPlan(stages, limits, build.loaded.get(limits.arch)).play
            return _players[key](self.stages, self)


def result_shapes(x: Tensor, weight: Tensor | None, form: Scoring) -> Shapes:
    """Those of `choose_experts`. Its logits are empty if it was given them."""
    tokens, experts = x.shape[0], x.shape[1] if weight is None else weight.shape[0]
    slots, scores = ((tokens, form.top_k), (form.top_k, 1)), ((tokens, experts), (experts, 1))
    logits = ((0,), (1,)) if weight is None else scores
    return {
        "ids": (*slots, torch.int64),
        "weights": (*slots, torch.float32),
        "probabilities": (*scores, torch.float32),
        "logits": (*logits, torch.float32 if form.sigmoid else x.dtype),
    }


class _Forward(_RouterArgs):
    INPUTS: ClassVar = {"x": "num_tokens", "weight": "experts"}
    count = 0  # Of the parts that `project` leaves to `top_k`.

    def shapes(self) -> Shapes:
        new, count, experts = (
            result_shapes(self.x, self.weight, self.form),
            self.count,
            self.experts,
        )
        if count:
            size = self.num_tokens, count, experts
            new["parts"] = size, (count * experts, experts, 1), torch.float32
        return new


def choose_experts(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, form: Scoring
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns ids, weights, probabilities and logits. Without a `weight`, `x` is the logits."""
    args, (tokens, width) = _Forward(x, form), x.shape
    args.stages = ("top_k",) if weight is None else ("project", "top_k")
    if bias is not None:
        args.bias = aligned(bias)
    if weight is not None:
        args.weight, args.experts = weight.contiguous(), weight.shape[0]
        logits = tokens * args.experts
        args.tile = (tokens > _FEW_TOKENS) + (logits > _MANY_LOGITS)
        args.count = ceil_div(width, router_part(width)) * (logits <= _FEW_LOGITS)
    args.play(width, args.experts, args.tile, args.count, bias is None or bias.dtype)
    return args.ids, args.weights, args.probabilities, args.logits


class _Backward(_RouterArgs):
    INPUTS: ClassVar = dict.fromkeys(
        ("x", "ids", "grad_weights", "grad_probabilities"), "num_tokens"
    )
    stages = ("top_k_backward",)

    def shapes(self) -> Shapes:
        return {"grad_logits": ((self.num_tokens, self.experts), (self.experts, 1), self.x.dtype)}


def logits_gradient(
    logits: Tensor,
    ids: Tensor,
    grad_weights: Tensor | None,
    grad_probabilities: Tensor | None,
    form: Scoring,
) -> Tensor:
    args = _Backward(logits, form)
    args.ids, args.grad_weights, args.grad_probabilities = (
        ABSENT if given is None else given.contiguous()
        for given in (ids, grad_weights, grad_probabilities)
    )
    args.play(args.experts)
    return args.grad_logits
