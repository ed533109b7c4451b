"""Trains two MoE layers to imitate a random function. Any number of ranks gives the same losses.

python examples/train.py
torchrun --nproc-per-node=2 examples/train.py
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import moe_comm

HIDDEN, BATCH, STEPS = 64, 240, 40


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            moe_comm.MoELayer(HIDDEN, 32, num_experts=8, top_k=2, max_tokens=BATCH)
            for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + layer(x)
        return x


def main() -> None:
    rank, ranks, device = 0, 1, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if "RANK" in os.environ:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        dist.init_process_group("gloo")  # or "nccl"
        rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model: nn.Module = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    if ranks > 1:
        model = moe_comm.data_parallel(model)

    teacher = torch.randn(HIDDEN, HIDDEN, device=device) * HIDDEN**-0.5
    for step in range(STEPS):
        x = torch.randn(BATCH, HIDDEN, device=device).tensor_split(ranks)[rank]
        error = model(x) - x - (x @ teacher).tanh()
        loss = error.square().sum() * ranks / (BATCH * HIDDEN)  # The ranks' mean is the batch's.
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        mean = loss.detach() / ranks
        if ranks > 1:
            dist.all_reduce(mean)
        if rank == 0 and step % 5 == 4:
            print(f"step {step + 1}: loss {mean:.6f}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
