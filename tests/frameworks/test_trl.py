"""TRL's trainers on sharded experts, against the same runs under plain DDP."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from support.dense_layer import close, whole
from support.frameworks import word_tokenizer
from support.harness import GPU
from support.job import fresh_accelerate
from support.models import small, tensors_in, with_lora
from torch.distributed.tensor import DTensor

import moe_comm

sys.modules["vllm"] = None  # It is installed without its dependencies, and TRL would import it.


def texts(*columns):
    from datasets import Dataset

    words = torch.randint(3, 50, (len(columns), 16, 4), generator=torch.Generator().manual_seed(0))
    rows = ([" " + " ".join(f"w{n}" for n in row) for row in part] for part in words.tolist())
    return Dataset.from_dict(dict(zip(columns, rows, strict=True)))


def trained(kind, folder, sharded):
    from transformers import AutoModelForCausalLM

    fresh_accelerate()
    model = AutoModelForCausalLM.from_pretrained(folder / "start", dtype=torch.float32)
    model = moe_comm.parallelize(model) if sharded else model
    is_late = "trl" not in sys.modules
    import trl

    options = {
        **{"output_dir": folder / str(sharded), "use_cpu": not GPU, "bf16": False, "max_steps": 4},
        **{"per_device_train_batch_size": 2, "learning_rate": 3e-3, "adam_epsilon": 1e-4},
        **{"disable_tqdm": True, "save_strategy": "no", "gradient_checkpointing": False},
    }
    syncs = {"sync_ref_model": True, "ref_model_sync_steps": 1, "beta": 0.5}
    more = {"processing_class": word_tokenizer(), "callbacks": [trl.BEMACallback(update_freq=2)]}
    if kind in ("GRPO", "RLOO"):
        sizes = {"num_generations": 2, "max_completion_length": 4}
        trainer = getattr(trl, f"{kind}Trainer")(
            model,
            lambda completion_ids, **_: [sum(ids) / 50 for ids in completion_ids],
            getattr(trl, f"{kind}Config")(**options, **syncs, **sizes),
            texts("prompt"),
            **more,
        )
    elif kind == "KTO":
        data = texts("prompt", "completion").add_column("label", [True, False] * 8)
        trainer = trl.KTOTrainer(
            model, args=trl.KTOConfig(**options, **syncs), train_dataset=data, **more
        )
    else:
        given = AutoModelForCausalLM.from_pretrained(folder / "start") if "own" in kind else None
        data = texts("prompt", "chosen", "rejected")
        config = trl.DPOConfig(**options, **syncs)
        trainer = trl.DPOTrainer(model, given, config, train_dataset=data, **more)
    reference = trainer.ref_model
    is_sharded = isinstance(reference.model.layers[0].mlp.experts.down_proj, DTensor)
    assert is_sharded == (sharded and "own" not in kind and not is_late)
    trainer.train()
    return [{k: whole(v).tolist() for k, v in m.state_dict().items()} for m in (model, reference)]


@pytest.mark.parametrize("kind", ["DPO-own-reference", "DPO", "KTO", "GRPO", "RLOO"])
def test_a_synced_reference_and_bema_follow_plain_ddp(kind, in_a_job, tmp_path):
    small("qwen3_moe", pad_token_id=0, eos_token_id=1).save_pretrained(tmp_path / "start")
    # The first of these runs imports TRL after `parallelize`.
    ours, plain = (in_a_job(2, trained, kind, tmp_path, sharded)[0] for sharded in (True, False))
    start, *averages = (tensors_in(tmp_path / n) for n in ("start", "False/bema", "True/bema"))
    assert any(not torch.equal(start[key], value) for key, value in averages[0].items())
    for expected, actual in *zip(plain, ours, strict=True), averages:
        for key, value in expected.items():
            close(torch.as_tensor(actual[key]), torch.as_tensor(value).double(), 1e-3, key)


def for_vllm(has_lora):
    from trl.generation.vllm_generation import VLLMGeneration

    def sent(model):
        generation = object.__new__(VLLMGeneration)
        generation.model, generation._dist = (
            model,
            SimpleNamespace(is_fsdp=False, gather_params=nullcontext),
        )
        return {name: value.cpu() for name, value in generation._iter_named_params()}

    tuned = with_lora if has_lora else lambda model: model
    expected = sent(tuned(small("qwen3_moe")))
    actual = sent(tuned(moe_comm.parallelize(small("qwen3_moe"))))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6 * has_lora)


@pytest.mark.parametrize("has_lora", [False, True])
def test_vllm_is_sent_whole_tensors(has_lora, in_a_job):
    in_a_job(2, for_vllm, has_lora)


def from_a_subfolder(folder):
    import trl
    from transformers import AutoModelForCausalLM

    fresh_accelerate()
    model = moe_comm.parallelize(AutoModelForCausalLM.from_pretrained(folder))
    options = {"use_cpu": not GPU, "bf16": False, "model_init_kwargs": {"subfolder": "other"}}
    data, config = texts("prompt", "chosen", "rejected"), trl.DPOConfig(folder / "out", **options)
    trainer = trl.DPOTrainer(
        model, None, config, train_dataset=data, processing_class=word_tokenizer()
    )
    weight = trainer.ref_model.model.layers[0].mlp.experts.down_proj
    assert isinstance(weight, DTensor) and (whole(weight) == 3).all()


def test_the_reference_follows_model_init_kwargs(in_a_job, tmp_path):
    (model := small("qwen3_moe")).save_pretrained(tmp_path)
    torch.nn.init.constant_(model.model.layers[0].mlp.experts.down_proj, 3)
    model.save_pretrained(tmp_path / "other")
    in_a_job(2, from_a_subfolder, tmp_path)
