"""Whole state dicts, `save_pretrained`, and LoRA's adapters."""

import copy
import json
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import close, device, make_layer, whole
from support.models import MODELS, same_state, small, tensors_in, texts, with_lora
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from moe_comm import MoECommError, MoELayer, full_state_dict, parallelize
from moe_comm.cluster.group import Group
from moe_comm.nn.hf import saving


def save(name, folder, tied):
    reference = small(name, tie_word_embeddings=tied)
    reference.save_pretrained(folder / "plain")
    small(name, vocab_size=60).save_pretrained(folder / "ours")  # To be replaced.
    model, most = parallelize(copy.deepcopy(reference)), [0]

    def gathered(state, gather=saving.gathered):
        most.append(
            len({key.split(".experts.")[0] for key in state if "_proj" in key.split(".")[-1]})
        )
        return gather(state)

    with mock.patch.object(saving, "gathered", gathered):
        model.save_pretrained(folder / "ours", max_shard_size="20KB")
    assert max(most) == 1, "one layer's experts at a time"
    torch.testing.assert_close(
        *map(tensors_in, (folder / "ours", folder / "plain")), atol=0, rtol=0
    )


@pytest.mark.parametrize("name", MODELS)
def test_save_pretrained_writes_the_tensors_of_one_process(name, on_ranks, tmp_path):
    from transformers import AutoModelForCausalLM

    on_ranks(3, save, name, tmp_path, tied := name == "granitemoe")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    same_state(loaded, small(name, tie_word_embeddings=tied).state_dict(), 0)
    assert "moe_comm" not in json.dumps([path.name for path in (tmp_path / "ours").iterdir()])
    assert "moe_comm" not in (tmp_path / "ours/config.json").read_text()


def failed_saves(folder):
    model = parallelize(small("mixtral"))
    model.save_pretrained(folder)
    before = {key: value.clone() for key, value in tensors_in(folder).items()}
    model.model.norm.weight.data += 1
    with (
        mock.patch("safetensors.torch.save_file", side_effect=OSError("the disk is full")),
        pytest.raises(MoECommError, match="on rank 0, the disk is full"),
    ):
        model.save_pretrained(folder)
    torch.testing.assert_close(tensors_in(folder), before)
    with pytest.raises(MoECommError, match=r"on rank 0.* Not a directory"):
        model.save_pretrained(folder / "config.json" / "below")
    with pytest.raises(ValueError, match="push_to_hub=True is not supported"):
        model.save_pretrained(folder, push_to_hub=True)
    if dist.get_rank() == 0:
        with (
            mock.patch("moe_comm.nn.state_dict.Group", lambda handle: Group(handle, 0.5)),
            pytest.raises(MoECommError, match=r"ranks \[1\] did not call it.* on every rank"),
        ):
            model.save_pretrained(folder)
    dist.barrier()
    model.save_pretrained(folder)
    assert torch.equal(tensors_in(folder)["model.norm.weight"], before["model.norm.weight"] + 1)


def test_a_failed_save_is_told_to_every_rank_and_spoils_nothing(on_ranks, tmp_path):
    on_ranks(2, failed_saves, tmp_path)


def limited(change, left):
    def method(*args, **kwargs):
        if next(left, None) is None:
            raise RuntimeError("killed")
        return change(*args, **kwargs)

    return method


def killed_saves(folder):
    """Rank 0 stops at each of its changes to the folder in turn."""
    from transformers import AutoModelForCausalLM

    old, new = small("mixtral"), small("mixtral", initializer_range=0.1)
    models, seen = [parallelize(copy.deepcopy(model)) for model in (old, new)], set()
    for earlier, allowed in ((e, a) for e in (old, models[0]) for a in range(12)):
        place, left = folder / f"{earlier is old}-{allowed}", iter(range(allowed))

        earlier.save_pretrained(place)
        dist.barrier()
        changes = {n: limited(getattr(Path, n), left) for n in ("replace", "unlink")}
        with mock.patch.multiple(Path, **changes), suppress(MoECommError):
            models[1].save_pretrained(place)
        state = AutoModelForCausalLM.from_pretrained(place).state_dict()
        is_new = torch.equal(state["lm_head.weight"], new.lm_head.weight)
        torch.testing.assert_close(state, (new if is_new else old).state_dict(), atol=0, rtol=0)
        seen.add((earlier is old, is_new))
    assert len(seen) == 4


def test_a_killed_save_leaves_the_old_checkpoint_or_the_new(on_ranks, tmp_path):
    on_ranks(2, killed_saves, tmp_path)


def whole_state():
    alone = dist.new_subgroups(1)[0]
    for experts in 7, 2:  # With 2, a rank has none.
        expected = make_layer(1, experts, top_k=2, group=alone).state_dict()
        state = full_state_dict(make_layer(1, experts, top_k=2))
        torch.testing.assert_close(state, {} if dist.get_rank() else expected, check_device=False)
        for assign in False, True:
            layer = make_layer(2, experts, top_k=2)
            layer.load_state_dict(expected, assign=assign)
            same_state(layer, expected, 0)

    layer = MoELayer(8, None, 7, 2, experts=torch.nn.ParameterList([torch.zeros(7, 3)]))
    expected = {
        "router.weight": torch.ones(7, 8),
        "experts.module.0": torch.arange(21.0).view(7, 3),
    }
    layer.load_state_dict(expected)
    same_state(layer, expected, 0)

    reference, model = small("gpt_oss", initializer_range=0.1), parallelize(small("gpt_oss"))
    model.load_state_dict(reference.state_dict())
    same_state(model, reference.state_dict(), 0)


def test_whole_state_dicts(on_ranks):
    on_ranks(3, whole_state)


def with_replicas_and_fsdp(folder):
    grid = init_device_mesh(device().type, (2, 2), mesh_dim_names=("dp", "ep"))
    reference = small("qwen3_moe", initializer_range=0.1)
    reference.save_pretrained(folder / "plain")
    model = parallelize(small("qwen3_moe"), grid["ep"])
    for layer in model.model.layers[:1]:
        fully_shard(layer.mlp.experts, mesh=grid["dp"])
    model.load_state_dict(reference.state_dict())
    fully_shard(model.lm_head, mesh=grid._flatten())
    model.save_pretrained(folder / "ours")
    torch.testing.assert_close(
        *map(tensors_in, (folder / "ours", folder / "plain")), atol=0, rtol=0
    )


def test_replicas_and_fsdp2_save_and_load(in_a_job, tmp_path):
    in_a_job(4, with_replicas_and_fsdp, tmp_path)


def lora(name, targets, first, folder):
    from peft import PeftModel

    reference, rank = with_lora(small(name), targets).to(device()), dist.get_rank()
    steps = [parallelize, lambda model: with_lora(model, targets)][:: 1 if first == "shard" else -1]
    model = steps[1](steps[0](small(name)))
    model.load_state_dict(reference.state_dict())
    outs = [reference(ids, labels=ids) for ids in texts()]
    (sum(out.loss for out in outs) / 2).backward()
    out = model(texts()[rank], labels=texts()[rank])
    close(out.logits, expected := outs[rank].logits.double(), 1e-4, "logits")
    out.loss.backward()
    trained = {key: p for key, p in model.named_parameters() if p.requires_grad}
    for key, p in trained.items():
        if ".experts." not in key:  # The others are whole already.
            dist.all_reduce(p.grad.div_(2))
        close(p.grad, reference.get_parameter(key).grad.double(), 1e-3, key)
    assert targets == "all-linear" or sum(".experts." in key for key in trained) == 8

    if rank == 0:  # Every rank has the adapters whole.
        model.save_pretrained(folder)
    dist.barrier()
    for base in small(name).to(device()), parallelize(small(name)):
        loaded = PeftModel.from_pretrained(base, folder)
        close(loaded(texts()[rank]).logits, expected, 1e-4, "loaded")

    model.merge_adapter()
    close(model(texts()[rank]).logits, expected, 1e-4, "merged")
    model.unmerge_adapter()
    same_state(model, reference.state_dict(), 1e-5)
    model.merge_and_unload(safe_merge=True).save_pretrained(folder / "merged")
    reference.merge_and_unload().save_pretrained(folder / "plain")
    dist.barrier()
    torch.testing.assert_close(*map(tensors_in, (folder / "merged", folder / "plain")))


@pytest.mark.parametrize("first", ["shard", "adapt"])
@pytest.mark.parametrize(
    ("name", "targets"),
    [("mixtral", "all-linear"), ("gpt_oss", "parameters"), ("granitemoe", "parameters")],
)
def test_lora_trains_saves_and_merges(name, targets, first, on_ranks, tmp_path):
    on_ranks(2, lora, name, targets, first, tmp_path)


def two_adapters_on_own_kernels():
    models = small("mixtral").to(device()), small("mixtral")
    parallelize(models[1], experts_implementation="grouped_mm")
    logits = []
    for model in map(with_lora, models):
        model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
        model.base_model.set_adapter(["default", "second"])
        logits.append(whole(model(texts()[dist.get_rank()]).logits))
    close(logits[1], logits[0].double(), 1e-4, "logits")


def test_several_adapters_with_the_models_own_implementation(on_ranks):
    on_ranks(2, two_adapters_on_own_kernels)
