"""The steps of a combine's backward pass that follow the dispatch of the gradient."""

from typing import ClassVar

import torch
from torch import Tensor

from moe_comm.plan import Plan
from moe_comm.runtime.args import ABSENT, CallArgs, Shapes
from moe_comm.runtime.launch_plan import Stages
from moe_comm.transports.context import RankContext


class BackwardArgs(CallArgs):
    """`grads` and `y` are shaped like the batch. `dots` is float32, like `RecvMaps.weights`."""

    INPUTS: ClassVar = {"grads": "rows", "y": "rows"}
    dots = ABSENT

    def __init__(
        self, context: RankContext, grads: Tensor, y: Tensor | None, plan: Plan, scale: float
    ) -> None:
        super().__init__(context, plan)
        self.grads, self.y, self.scale = grads, y, scale
        self.key = self.plan_layout, self.fixed, scale, *self.describe_inputs()

    def shapes(self) -> Shapes:
        top_k = self.plan_layout.config.top_k
        return {} if self.y is None else {"dots": ((self.room, top_k), (top_k, 1), torch.float32)}


class BackwardStages(Stages):
    RANGES: ClassVar = {"scale": ()}

    def scale(self) -> None:
        args, maps = self.args, self.args.recv_maps()
        if maps.weights is not None or args.scale != 1:
            rows = args.grads, args.y, args.dots
            self.context.kernels.combine_backward(*rows, maps, args.scale, self.context.limits)
