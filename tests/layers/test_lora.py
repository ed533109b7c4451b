"""LoRA on sharded experts, against PEFT on the untouched model."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import HIDDEN, close, device, make_layer
from support.job import jobs
from support.models import compile_blocks, gradients, same_gradients, small, texts, with_lora

from moe_comm import parallelize

peft = pytest.importorskip("peft")


def pair(name="qwen3_moe", layers=2, **options):
    reference = small(name, num_hidden_layers=layers).to(device())
    return with_lora(parallelize(copy.deepcopy(reference), **options)), with_lora(reference)


def by_block(name, options):
    model, reference = pair(name, 3, **options)
    with compile_blocks(layer.mlp for layer in model.get_base_model().model.layers):
        same_gradients(gradients(model, texts()[0]), gradients(reference, texts()[0]))


@pytest.mark.parametrize(
    "name, options",
    [("qwen3_moe", {"redundant_experts": 2}), ("gpt_oss", {})],
    ids=["spares", "bias"],
)
def test_blocks_compile_without_a_graph_break(name, options, on_ranks):
    on_ranks(2, by_block, name, options)


def with_graph_breaks(checkpointing):
    model, reference = pair()
    if checkpointing:
        model.gradient_checkpointing_enable()
    torch.compiler.reset()
    run, expected = torch.compile(model, backend="aot_eager"), gradients(reference, texts()[0])
    for net in run, run, model:
        same_gradients(gradients(net, texts()[0]), expected)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_model_is_compiled_as_trainer_does_it(checkpointing, on_ranks):
    on_ranks(2, with_graph_breaks, checkpointing)


def two_adapters():
    models = model, reference = pair()
    for each in models:
        torch.manual_seed(2)
        each.add_adapter("second", copy.deepcopy(each.peft_config["default"]))
        each.base_model.set_adapter(["default", "second"])
    same_gradients(gradients(model, texts()[0]), gradients(reference, texts()[0]))

    # A call that fails leaves no adapter behind.
    experts = model.get_base_model().model.layers[0].mlp.experts
    with pytest.raises(TypeError, match="top_k_index"):
        experts(torch.zeros(1, 32, device=device()))
    with model.disable_adapter(), reference.disable_adapter():
        close(model(texts()[0]).logits, reference(texts()[0]).logits.double(), 1e-4, "logits")


def test_two_adapters_add_up_and_can_be_disabled(on_ranks):
    on_ranks(3, two_adapters)


def pickled(folder):
    torch.save(parallelize(small("qwen3_moe")), folder / f"{dist.get_rank()}.pt")


def unpickled(folder):
    model = with_lora(torch.load(folder / f"{dist.get_rank()}.pt", weights_only=False))
    reference = with_lora(small("qwen3_moe").to(device()))
    same_gradients(gradients(model, texts()[0]), gradients(reference, texts()[0]))


def test_a_process_that_only_loads_a_pickle_can_add_adapters(on_ranks, tmp_path):
    on_ranks(2, pickled, tmp_path)
    with jobs() as in_new_processes:
        in_new_processes(2, unpickled, tmp_path)


def test_a_layer_refuses_adapters_on_its_experts():
    net = torch.nn.Sequential(make_layer())
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(ValueError, match=r"layer\.experts is a ParamWrapper"):
        peft.inject_adapter_in_model(config, net)(torch.zeros(5, HIDDEN, device=device()))
