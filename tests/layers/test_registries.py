"""Transformers' own settings for experts and for expert parallelism, given our name."""

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import close, device, traced
from support.models import MODELS, RECENT, compile_blocks, gradients, same_gradients, small, texts
from transformers import AutoModelForCausalLM

import moe_comm.integrations.transformers


@pytest.mark.parametrize("name", MODELS)
def test_experts_implementation(name):
    reference, model = small(name).to(device()), small(name).to(device())
    model.set_experts_implementation("moe_comm")
    same_gradients(gradients(model, texts()[0]), gradients(reference, texts()[0]))
    assert moe_comm.expert_load(model)


def test_a_model_may_be_compiled_before_its_first_call():
    reference, model = small("qwen3_moe").to(device()), small("qwen3_moe").to(device())
    model.set_experts_implementation("moe_comm")
    expected, run = gradients(reference, texts()[0]), traced(model)
    for _ in range(2):
        same_gradients(gradients(run, texts()[0]), expected)
    assert moe_comm.expert_load(model)


def test_blocks_share_their_graphs_and_other_models_are_left_alone():
    reference, model = (small("qwen3_moe", num_hidden_layers=4).to(device()) for _ in range(2))
    model.set_experts_implementation("moe_comm")
    with compile_blocks(layer.mlp for layer in model.model.layers):
        same_gradients(gradients(model, texts()[0]), gradients(reference, texts()[0]))
    assert len(moe_comm.expert_load(model)) == 4
    with pytest.raises(ValueError, match="no sharded experts"):
        moe_comm.expert_load(reference)


def spread(folder, sizes, choices, compiles=False):
    from transformers.distributed import DistributedConfig

    ep, experts = choices
    config = DistributedConfig(**sizes, ep_implementation=ep)
    options = {"distributed_config": config, "experts_implementation": experts}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).train()
    with compile_blocks(layer.mlp for layer in model.model.layers if compiles):
        found = gradients(model, texts()[dist.get_rank() * ("tp_size" not in sizes)])
    assert "moe_comm" not in choices or moe_comm.expert_load(model)
    return {key: value.tolist() for key, value in found.items()}


@pytest.mark.skipif(not RECENT, reason="needs Transformers' EPImplementationInterface")
@pytest.mark.parametrize("dense", ["fsdp_size", "tp_size"])
def test_ep_implementation(dense, in_a_job, tmp_path):
    small("qwen3_moe", num_hidden_layers=3).save_pretrained(tmp_path)
    sizes = {dense: 2, "ep_size": 2}
    expected = in_a_job(2, spread, tmp_path, sizes, ("all_to_all", "eager"))
    others = [("moe_comm", "eager"), ("all_to_all", "moe_comm"), ("all_reduce", "moe_comm")]
    runs = [(choices, False) for choices in others[: 2 + (dense == "tp_size")]]
    if dense == "tp_size":  # FSDP2's hooks break a graph, and so does Transformers' all-to-all.
        runs.append((others[0], True))
    for run in runs:
        for theirs, ours in zip(expected, in_a_job(2, spread, tmp_path, sizes, *run), strict=True):
            for key, value in theirs.items():
                close(torch.tensor(ours[key]), torch.tensor(value).double(), 1e-3, key)
