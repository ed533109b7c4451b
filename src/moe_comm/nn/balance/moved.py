"""Opens a pickle of format 2 in which `rebalance` had swapped the parameters' rows."""

import torch
from torch import Tensor, nn

from moe_comm import stored
from moe_comm.errors import MoECommError
from moe_comm.nn.balance.table import Lists
from moe_comm.nn.sharding import local
from moe_comm.runtime.all_to_all import exchange
from moe_comm.runtime.engine import Engine


@stored.private
class Moved:
    """Each rank has its own pickle, so the rows are exchanged at the first collective use."""

    def __init__(self, held: Lists) -> None:
        self.held = held

    def __deepcopy__(self, memo: object) -> "Moved":
        raise MoECommError(
            "this layer was pickled after rebalance had moved its experts, and they are not yet "
            "back in order. Call its state_dict() on every rank before you copy it."
        )

    @torch.no_grad()
    def put_back(
        self, engine: Engine, parameters: dict[str, nn.Parameter], buffers: dict[str, Tensor]
    ) -> None:
        """Collective. Only the rank that held an expert has its row of a buffer up to date."""
        rank, each = engine.config.rank, len(self.held[0])
        own = [*self.held[rank]]
        homes = torch.tensor([e // each for e in own], dtype=torch.int32, device=engine.device)
        arriving = [e for experts in self.held for e in experts if e // each == rank]

        def at_home(rows: Tensor) -> Tensor:
            arrived = exchange(
                engine, rows.to(engine.device), homes, len(arriving), each, True, False
            ).run()
            return arrived.to(rows.device)

        for value in parameters.values():
            local(value)[[expert % each for expert in arriving]] = at_home(local(value))
        for whole in buffers.values():
            whole[arriving] = at_home(whole[own])
