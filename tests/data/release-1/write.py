"""Wrote the files beside it. It runs only in a checkout of 7390ecd, with `src` and `tests` on
PYTHONPATH, and the files must never be written again by a later commit."""

import inspect
import json
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import dispatcher
from oracle import Case
from torch.distributed.checkpoint.state_dict import get_state_dict

import moe_comm
from moe_comm.local.pool import RankPool

HERE = Path(__file__).parent


def layer():
    torch.manual_seed(0)
    router = moe_comm.SigmoidRouter(16, 4, 2, groups=2)
    router.bias.normal_(std=0.1)
    return moe_comm.MoELayer(16, 8, 4, 2, router=router, shared_experts=8, max_tokens=8)


def checkpoint():
    optimizer = torch.optim.Adam((trained := layer()).parameters())
    model = moe_comm.data_parallel(trained)
    torch.manual_seed(1 + dist.get_rank())
    model(torch.randn(6, 16)).square().sum().backward()
    optimizer.step()
    state = dict(zip(("model", "optimizer"), get_state_dict(trained, optimizer), strict=True))
    dcp.save(state, checkpoint_id=HERE / "checkpoint")
    values = dict(trained.state_dict())
    for name, parameter in trained.named_parameters():
        values |= {f"{name}/{key}": value for key, value in optimizer.state[parameter].items()}
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in values.items()}


def pickles():
    from deep_ep import Config

    x, ids = torch.randn(5, 16), torch.randint(4, (5, 2))
    stored = {
        "errors": [
            moe_comm.MoECommError("text"),
            moe_comm.CapacityError("text"),
            moe_comm.RankTimeoutError([1, 3], 2.5),
        ],
        "options": moe_comm.FP8Options(scale="ue8m0", column_major=True),
        "traffic": moe_comm.Traffic(1, 2, 3, 4, 5),
        "config": Config(24, 8, 512, 16, 120),
        "softmax_router": moe_comm.SoftmaxRouter(16, 4, 2),
        "batches": [],
    }
    case = Case((5,), experts=4, hidden=16, top_k=2, max_tokens=8, dtype=torch.float32)
    for backend in "gloo", "model":
        with dispatcher(backend, case) as ep:
            for options in {}, {"capacity": 10}:
                stored["batches"].append(ep.dispatch(x, ids, **options))
            stored["stats"] = ep.stats()
    stored["layer"] = pickle.loads(pickle.dumps(layer()))  # One that has run cannot be pickled.
    (HERE / "objects.pickle").write_bytes(pickle.dumps(stored))
    routed = stored["softmax_router"](x)[1].detach()
    return {"x": x, "ids": ids, "layer": layer()(x).detach(), "softmax_router": routed}


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    """Constructors are left out where only moe_comm calls them, and so are private fields."""
    found = {"moe_comm.compat.install": parameters(moe_comm.compat.install)}
    for module in moe_comm, sys.modules["deep_ep"]:
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters(value) if inspect.isfunction(value) else None
            if not inspect.isclass(value) or name == "Plan":
                continue
            for owner in value.__mro__:
                for member in vars(owner) if owner.__module__.startswith("moe_comm") else ():
                    made = member in ("__init__", "__new__") and name not in ("Pending", "EPHandle")
                    if made or not member.startswith("_"):
                        part = getattr(value, member)
                        found[f"{path}.{member}"] = (
                            parameters(part) if inspect.isfunction(part) else None
                        )
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in found.items())
    (HERE / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    moe_comm.compat.install()
    signatures()
    with RankPool(2) as pool:
        torch.save({"checkpoint": pool.run(checkpoint)[0], **pickles()}, HERE / "expected.pt")
