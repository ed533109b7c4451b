"""`generate` gives each rank the tokens of one process, however the ranks' work differs."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import device, make_layer
from support.models import small, texts, with_lora
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import fully_shard

from moe_comm import MoECommError, parallelize, rebalance


def tokens(count, **options):
    return {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False} | options


def pair(name="mixtral", group=None, **changes):
    reference = small(name, **changes).to(device()).eval()
    return parallelize(copy.deepcopy(reference), group, timeout=60), reference


def same_text(models, ids, options):
    ours, theirs = (model.generate(input_ids=ids, **options) for model in models)
    assert torch.equal(ours, theirs) and ours.shape[1] > ids.shape[1]


OPTIONS = {
    "static cache": [
        tokens(n, cache_implementation="static", disable_compile=True) for n in (9, 2)
    ],
    "beams and lookup": [tokens(3, num_beams=2), tokens(8, prompt_lookup_num_tokens=3)],
    "chunked prefill": [tokens(2), tokens(2, prefill_chunk_size=4)],
    "synced": [tokens(n, synced_gpus=True) for n in (2, 5)],
}


def differing(options):
    models, rank = pair(), dist.get_rank()
    for own in OPTIONS[options][rank], OPTIONS[options][1 - rank]:
        same_text(models, texts()[rank][:1], own)


@pytest.mark.parametrize("options", OPTIONS)
def test_ranks_make_different_numbers_of_passes(options, on_ranks):
    on_ranks(2, differing, options)


def without_a_prompt():
    models, ids = [with_lora(model).eval() for model in pair()], texts()[0]
    for idle in [1], [0], [0, 1]:
        with torch.autocast(device().type, torch.bfloat16, enabled=idle == [0, 1]):
            if dist.get_rank() in idle:
                assert models[0].generate(input_ids=ids[:0], **tokens(6)).shape == (0, 7)
            else:
                same_text(models, ids, tokens(6))

    # A rank with a bad argument serves its experts too, and is in step afterwards.
    if dist.get_rank():
        with pytest.raises(ValueError, match="no_such_option"):
            models[0].generate(input_ids=ids, no_such_option=1)
    else:
        same_text(models, ids, tokens(4))
    same_text(models, ids, tokens(2))


def test_a_rank_without_a_prompt_serves_its_experts_and_their_adapters(on_ranks):
    on_ranks(2, without_a_prompt)


def in_batches(spares):
    from transformers import ContinuousBatchingConfig, GenerationConfig

    reference, rank = small("qwen3_moe").to(device()).eval(), dist.get_rank()
    model = parallelize(copy.deepcopy(reference), redundant_experts=spares, timeout=60)
    if spares:
        model(texts()[rank])
        rebalance(model)
    config = ContinuousBatchingConfig(num_blocks=16, block_size=16, max_batch_tokens=16)
    for idle in None, 0:
        prompts, length = texts()[rank].tolist()[: 0 if rank == idle else None], 3 + 6 * rank
        options = GenerationConfig(max_new_tokens=length, do_sample=False, eos_token_id=-1)
        found = model.generate_batch(prompts, options, config, progress_bar=False)
        expected = reference.generate(texts()[rank], eos_token_id=None, **tokens(length))
        texts_found = sorted(out.prompt_ids + out.generated_tokens for out in found.values())
        assert texts_found == sorted(expected.tolist()[: len(prompts)])
    with pytest.raises(MoECommError, match="Call generate_batch on every rank"):
        model.init_continuous_batching()


@pytest.mark.parametrize("spares", [0, 2])
def test_generate_batch_with_each_ranks_own_prompts(spares, on_ranks):
    on_ranks(2, in_batches, spares)


def with_an_assistant():
    models, assistants, rank = pair(), pair(num_hidden_layers=1), dist.get_rank()
    ours, theirs = (
        model.generate(texts()[rank][:1], assistant_model=assistant, **tokens(4 + 7 * rank))
        for model, assistant in zip(models, assistants, strict=True)
    )
    assert torch.equal(ours, theirs)


def test_ranks_call_their_experts_in_different_orders(on_ranks):
    on_ranks(2, with_an_assistant)


def compiled():
    (model, reference), rank = pair(), dist.get_rank()
    counter = CompileCounterWithBackend("eager")
    for layer in model.model.layers:
        layer.mlp.compile(backend=counter, fullgraph=True, dynamic=True)
    frames = []
    for length in 3, 4, 5:
        same_text((model, reference), texts()[0], tokens(length + 2 * rank))
        frames.append(counter.frame_count)
    assert frames[0] == frames[2] > 0, frames


def test_a_compiled_model_does_not_compile_again_for_each_call(on_ranks):
    on_ranks(2, compiled)


def with_other_modules():
    models = model, _ = pair()
    experts = model.model.layers[0].mlp.experts
    experts.forward = partial(experts.forward)  # As Accelerate's hooks and profilers wrap it.
    same_text(models, texts()[0], tokens(2 + dist.get_rank()))
    model.extra = make_layer()
    with pytest.raises(MoECommError, match=r"extra\.experts is an MoELayer's"):
        model.generate(texts()[0], **tokens(2))


def test_a_wrapped_forward_is_served_and_a_layer_is_refused(on_ranks):
    on_ranks(2, with_other_modules)


def on_a_subgroup():
    group = dist.new_group([0, 2])
    if (rank := dist.get_rank()) != 1:
        same_text(pair(group=group), texts()[rank // 2], tokens(2 + rank))


def test_ranks_outside_the_group_take_no_part(on_ranks):
    on_ranks(3, on_a_subgroup)


def fully_sharded():
    model, reference = pair()
    for module in *model.model.layers, model:
        fully_shard(module)
    same_text((model, reference), texts()[dist.get_rank()], tokens(2 + 3 * dist.get_rank()))


def test_under_fsdp2(in_a_job):
    in_a_job(2, fully_sharded)
