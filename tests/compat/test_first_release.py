"""What the first release stored still loads, and calls that were written for it still bind."""

import inspect
import json
import pickle
from pkgutil import resolve_name

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.dense_layer import whole
from support.harness import DATA
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import moe_comm
from moe_comm.cli.launcher.pool import RankPool

STORED = DATA / "release-1"


def new_layer():
    router = moe_comm.SigmoidRouter(16, 4, 2, groups=2)
    return moe_comm.MoELayer(
        16, 8, 4, 2, router=router, shared_experts=8, max_tokens=8, device="cpu"
    )


def restore():
    optimizer = torch.optim.Adam((layer := new_layer()).parameters())
    state = dict(zip(("model", "optimizer"), get_state_dict(layer, optimizer), strict=True))
    dcp.load(state, checkpoint_id=STORED / "checkpoint")
    set_state_dict(
        layer, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    values = dict(layer.state_dict())
    for name, parameter in layer.named_parameters():
        values |= {f"{name}/{key}": value for key, value in optimizer.state[parameter].items()}
    expected = torch.load(STORED / "expected.pt")["checkpoint"]
    torch.testing.assert_close({k: whole(v) for k, v in values.items()}, expected, rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_checkpoint_loads_with_its_optimizer_state(ranks):
    with RankPool(ranks, {"CUDA_VISIBLE_DEVICES": ""}) as pool:
        pool.run(restore)


def test_pickles_load():
    stored = pickle.loads((STORED / "objects.pickle").read_bytes())
    expected = torch.load(STORED / "expected.pt")
    x, ids = expected["x"], expected["ids"]
    plain, capacity, timeout = stored["errors"]
    assert type(plain) is moe_comm.MoECommError and type(capacity) is moe_comm.CapacityError
    assert str(plain) == "text" and (timeout.ranks, timeout.timeout) == ((1, 3), 2.5)
    assert stored["options"] == moe_comm.FP8Options(scale="ue8m0", column_major=True)
    assert stored["traffic"]._asdict() == moe_comm.Traffic(1, 2, 3, 4, 5)._asdict()
    assert stored["config"].num_sms == 24 and stored["config"].get_nvl_buffer_size_hint(64, 8)
    counts = ids.flatten().bincount(minlength=4)
    assert torch.equal(stored["stats"].rows_per_expert, 2 * counts)
    for batch in stored["batches"]:
        assert torch.equal(batch.tokens[:10], x[ids.flatten().argsort(stable=True) // 2])
        assert torch.equal(batch.counts, counts.int()) and isinstance(batch.plan, moe_comm.Plan)
    torch.testing.assert_close(stored["softmax_router"](x)[1], expected["softmax_router"])
    torch.testing.assert_close(stored["layer"](x), expected["layer"])


def test_public_signatures_still_bind():
    """Parameters keep their names, places and defaults, and any new one is optional."""
    moe_comm.compat.install()
    for name, before in json.loads((STORED / "signatures.json").read_text()).items():
        value = resolve_name(name.replace(".", ":", 1))
        if before is None:
            continue
        now = inspect.signature(value).parameters
        for place, (parameter, kind, default) in enumerate(before):
            if kind.startswith("VAR_"):
                assert any(p.kind.name == kind for p in now.values()), name
                continue
            assert kind == "KEYWORD_ONLY" or list(now)[place] == parameter, (name, parameter)
            assert now[parameter].kind.name in (kind, "POSITIONAL_OR_KEYWORD"), (name, parameter)
            assert default in (None, repr(now[parameter].default)), (name, parameter)
        required = {n for n, p in now.items() if p.default is p.empty and "VAR" not in p.kind.name}
        assert required <= {parameter for parameter, *_ in before}, name
