"""`parallelize` against the untouched model."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import close, device, whole
from support.models import MODELS, small
from torch import nn

from moe_comm import parallelize


def texts():
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(50, size, generator=generator).to(device()) for size in ((2, 7), (1, 19))]


def same_logits_and_gradients(name):
    reference, rank = small(name).to(device()), dist.get_rank()
    model = copy.deepcopy(reference)
    assert parallelize(model, max_tokens=16) is model
    outs = [reference(ids, labels=ids) for ids in texts()]
    ours = model(texts()[rank], labels=texts()[rank])
    close(ours.logits, outs[rank].logits.double(), 1e-4, "logits")

    ours.loss.backward()
    parameters = [*reference.parameters()]
    own = torch.autograd.grad(outs[rank].loss, parameters, retain_graph=True)
    mean = torch.autograd.grad(sum(out.loss for out in outs) / 2, parameters)
    for (key, p), alone, averaged in zip(model.named_parameters(), own, mean, strict=True):
        if sharded := ".experts." in key:
            assert len(p.to_local()) in (len(p) // 2, -(-len(p) // 2))
        close(whole(p.grad), (averaged if sharded else alone).double(), 1e-3, key)


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients(name, on_ranks):
    on_ranks(2, same_logits_and_gradients, name)


def from_a_checkpoint(name, folder):
    from transformers import AutoModelForCausalLM, core_model_loading

    reference = small(name).eval()
    reference.save_pretrained(folder)  # Rank 0 writes.
    dist.barrier()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(reference.config)
    loading, stacks = core_model_loading.set_param_for_module, []

    def watch(model, key, value, *args):
        if ".experts." in key:
            stacks.append(len(value))
        loading(model, key, value, *args)

    with mock.patch.object(core_model_loading, "set_param_for_module", watch):
        parallelize(model, checkpoint=folder, max_tokens=16)
    assert stacks and max(stacks) <= 4 and type(model) is type(reference)

    # The ranks' texts end at different steps.
    ids, length = texts()[dist.get_rank()][:1], 3 + 6 * dist.get_rank()
    options = {"max_new_tokens": length, "min_new_tokens": length, "do_sample": False}
    assert torch.equal(
        model.generate(ids, **options), reference.to(ids.device).generate(ids, **options)
    )


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])  # A tensor for each expert, and stacked.
def test_each_rank_loads_its_own_experts_and_generates(name, on_ranks, tmp_path):
    on_ranks(2, from_a_checkpoint, name, tmp_path)


def refusals():
    with pytest.raises(ValueError, match="LlamaForCausalLM, with no experts"):
        parallelize(small("llama"))
    with pytest.raises(ValueError, match="sharded already"):
        parallelize(parallelize(small("mixtral")))
    model = small("mixtral")
    model.model.layers[1].mlp.experts.scales = nn.Parameter(torch.ones(5))
    with pytest.raises(ValueError, match=r"layers.1.mlp.experts has .* unquantised"):
        parallelize(model)
    assert type(model.model.layers[0].mlp.experts.down_proj) is nn.Parameter


def test_what_cannot_be_sharded_is_refused_whole(on_ranks):
    on_ranks(2, refusals)
