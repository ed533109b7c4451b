"""Wrote the pickle beside it. It runs only with e1a0ede's `src` on PYTHONPATH, and the file must
never be written again by a later commit."""

import pickle
from pathlib import Path

import torch

import moe_comm

torch.manual_seed(0)
layer = moe_comm.MoELayer(16, 8, 4, 2, max_tokens=8, capacity=10, device="cpu")
x = torch.randn(5, 16)
with torch.no_grad(), moe_comm.Dispatcher(num_experts=4, hidden=16, top_k=2, max_tokens=8) as ep:
    batch = ep.dispatch(x.bfloat16(), *layer.router(x)[:2])
    stored = {"x": x, "out": layer(x), "layer": layer, "batch": batch}
Path(__file__).with_name("objects.pickle").write_bytes(pickle.dumps(stored))
