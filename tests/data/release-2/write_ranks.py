"""Wrote the files `rank*.pt` beside it, under `torchrun --nproc-per-node=2` and PyTorch 2.13. It
runs only with e1a0ede's `src` and `tests` on PYTHONPATH, and they must never be written again."""

from pathlib import Path

import torch
import torch.distributed as dist
from support.own_experts import Counting

import moe_comm

dist.init_process_group("gloo")
torch.manual_seed(0)
options = {"max_tokens": 32, "device": "cpu"}
layers = {
    "moved": moe_comm.MoELayer(16, 8, 7, 2, **options),
    "spares": moe_comm.MoELayer(16, 8, 7, 2, redundant_experts=3, global_balance=True, **options),
    "own": moe_comm.MoELayer(16, None, 7, 2, experts=Counting(7), **options),
}
stored = {"x": (x := torch.randn(2, 24, 16)[dist.get_rank()] + 1)}
for name, layer in layers.items():
    with torch.no_grad():
        layer.router.weight[:4] += 0.1 * (name != "spares") + 0.05
    optimizer = torch.optim.Adam(layer.parameters(), 0)
    layer(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    whole = {key: p.full_tensor().detach() for key, p in layer.experts.named_parameters()}
    stored[name] = {"layer": layer, "whole": whole}
    if name == "moved":
        stored |= {"state": layer.state_dict(), "optimizer": optimizer.state_dict()}
        stored = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, stored)
    moe_comm.rebalance(layer)
    stored[name]["out"] = layer(x).detach()
    print(name, layer.experts._moe_comm_slots.table)
torch.save(stored, Path(__file__).with_name(f"rank{dist.get_rank()}.pt"))
