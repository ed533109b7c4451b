"""What the second release pickled still loads."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import traced, whole
from support.harness import DATA
from support.models import small
from support.own_experts import Scaled

import moe_comm
from moe_comm import CapacityError, MoECommError, MoELayer
from moe_comm.cli.launcher.pool import RankPool


def test_a_pickled_layer_gives_the_same_output_and_checks_before_it_is_saved():
    stored = pickle.loads((DATA / "release-2" / "objects.pickle").read_bytes())
    layer, x, batch = stored["layer"], stored["x"], stored["batch"]
    ids = layer.router(x)[0].flatten()
    assert torch.equal(batch.tokens, x[ids.argsort(stable=True) // 2].bfloat16())
    with torch.no_grad():
        torch.testing.assert_close(layer(x), stored["out"])
        layer(torch.cat([x, x[:1]]))
    with pytest.raises(CapacityError, match="Pass capacity=12 or more"):
        layer.state_dict()


@pytest.fixture(scope="module")
def two_ranks():
    with RankPool(2, {"CUDA_VISIBLE_DEVICES": ""}) as pool:
        yield pool


@pytest.fixture(params=["2.11", "2.13"])
def folder(request):
    """Of the files that this version of PyTorch wrote."""
    if torch.__version__ < request.param:
        pytest.skip(f"these have device meshes of PyTorch {request.param}")
    return DATA / "release-2" / ("torch-2.11" if request.param == "2.11" else "")


def stored_by_this_rank(folder):
    return torch.load(folder / f"rank{dist.get_rank()}.pt", weights_only=False)


def moved_experts(folder, first_use):
    stored = stored_by_this_rank(folder)
    for name in "moved", "spares", "own":
        layer, x = stored[name]["layer"], stored["x"]
        if name == "moved":
            with pytest.raises(MoECommError, match=r"state_dict\(\) on every rank before you copy"):
                copy.deepcopy(layer)
        if first_use == "pickled again":
            layer = pickle.loads(pickle.dumps(layer))
        if first_use == "state_dict":
            state = layer.experts.state_dict()
            for key, value in stored[name]["whole"].items():
                assert torch.equal(whole(state[key]), value), (name, key)
        compiled = first_use == "compiled" and name != "own"
        run = traced(layer) if compiled else layer
        torch.testing.assert_close(run(x), stored[name]["out"])
        found = {key: whole(value) for key, value in layer.experts.named_parameters()}
        torch.testing.assert_close(found, stored[name]["whole"], atol=0, rtol=0)
    dist.all_reduce(counts := layer.router(x)[0].flatten().bincount(minlength=7))
    assert torch.equal(whole(layer.state_dict()["experts.module.seen"]), 3.0 * counts)


@pytest.mark.parametrize("first_use", ["eager", "compiled", "state_dict", "pickled again"])
def test_pickles_of_layers_whose_experts_had_moved(folder, first_use, two_ranks):
    two_ranks.run(moved_experts, folder, first_use, limit=120)


def states_of_each_rank(folder):
    """The release let each rank save its own `state_dict`. Those load where they were saved."""
    stored, layer = stored_by_this_rank(folder), MoELayer(16, 8, 7, 2, max_tokens=32)
    optimizer = torch.optim.Adam(layer.parameters(), 0)
    layer.load_state_dict(stored["state"])
    optimizer.load_state_dict(stored["optimizer"])
    torch.testing.assert_close(out := layer(stored["x"]), stored["moved"]["out"])
    out.sum().backward()
    optimizer.step()
    weight = layer.experts.down_proj
    torch.testing.assert_close(whole(optimizer.state[weight]["exp_avg"]), 0.19 * whole(weight.grad))

    with mock.patch("moe_comm.nn.sharding._default_group", return_value=dist.group.WORLD):
        first = torch.load(folder / "rank0.pt", weights_only=False)
    if dist.get_rank():
        with pytest.raises(RuntimeError, match="only another rank's experts"):
            layer.load_state_dict(first["state"])
    optimizer.load_state_dict(first["optimizer"])
    with pytest.raises(MoECommError, match="another rank's state"):
        optimizer.step()


def test_a_ranks_own_state_loads_and_anothers_is_refused(folder, two_ranks):
    two_ranks.run(states_of_each_rank, folder, limit=120)


def modules_in_new_pickles():
    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    modules, router = set(), moe_comm.SigmoidRouter(16, 7, 2)
    options = {"redundant_experts": 2, "global_balance": True, "shared_experts": 8}
    layers = MoELayer(16, 8, 7, 2, **options), MoELayer(16, None, 7, 2, experts=Scaled(7))
    for value in *layers, router, moe_comm.parallelize(small("qwen3_moe")):
        assert type(Recording(io.BytesIO(pickle.dumps(value))).load()) is type(value)
    return {module for module in modules if module.startswith("moe_comm")}


def test_new_pickles_name_no_private_module(on_ranks):
    assert on_ranks(2, modules_in_new_pickles)[0] == {"moe_comm", "moe_comm.stored"}
