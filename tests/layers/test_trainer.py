"""Trainer and Accelerate on sharded experts, against the same scripts in one process."""

import copy
import os
import shutil
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import cheap_copies, close, device, whole
from support.harness import GPU, Pool
from support.job import fresh_accelerate
from support.models import same_state, small, with_lora
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import moe_comm
from moe_comm import cli
from moe_comm.nn.hf import private_api

BATCH = 4  # Over all ranks.
# Rounding can change a token's top-k, and large weights amplify it. Then no two runs agree.
FOR_16_BITS = {"num_local_experts": 4, "num_experts_per_tok": 4, "initializer_range": 0.05}


def data(count):
    tokens = torch.randint(50, (count, 9), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row} for row in tokens]


def make_model(name, kind, group=None, **changes):
    model = small(name, tie_word_embeddings=name == "granitemoe" and kind == "full", **changes)
    if kind == "lora-before":
        model = with_lora(model, "all-linear")
    if kind == "experts-only":
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(".experts." in key)
    if kind == "replicas" and dist.get_world_size() > 1:
        group = init_device_mesh(device().type, (2, 2), mesh_dim_names=("dp", "ep"))["ep"]
    if dist.get_world_size() > 1:
        moe_comm.parallelize(model, group, redundant_experts=2 * (kind == "spares"))
    if kind == "lora-and-experts":
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(1)
        config = LoraConfig(r=3, target_modules=["o_proj"], modules_to_save=["experts"])
        return get_peft_model(model, config)
    return with_lora(model) if kind == "lora-after" else model


def weights(model):
    return {key: whole(value).tolist() for key, value in model.state_dict().items()}


def assert_follows(runs, reference, tolerance):
    """Each run has its weights and then other figures."""
    for key, value in reference[0].items():
        close(torch.tensor(runs[0][0][key]), torch.tensor(value).double(), tolerance, key)
    assert runs[0][1] == pytest.approx(reference[1], rel=10 * tolerance)
    assert all(run[0] == runs[0][0] for run in runs), "the ranks' weights are equal"


@cheap_copies()
def with_trainer(name, kind, folder, options, resume=None):
    from transformers import Trainer, TrainingArguments

    fresh_accelerate()
    changes = FOR_16_BITS if {"bf16", "fp16"} & {*options} else {}
    each, model = BATCH // dist.get_world_size(), make_model(name, kind, **changes)
    start = weights(model)
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=each,
        per_device_eval_batch_size=each,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        adam_epsilon=1e-4,
        num_train_epochs=1,
        save_steps=2,
        logging_steps=1,
        disable_tqdm=True,
        use_cpu=not GPU,
        **options,
    )
    trainer = Trainer(model, arguments, train_dataset=data(32), eval_dataset=data(6))
    if kind == "adafactor":
        trainer.optimizer_cls_and_kwargs = torch.optim.Adafactor, {"lr": 3e-3, "eps": (1e-4, 1e-3)}
    if "fp16" in options and not GPU:  # Accelerate scales the loss only on a GPU.
        trainer.accelerator.native_amp = True
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    if kind in ("replicas", "spares"):
        trainer.evaluate()
    if kind == "spares" and dist.get_world_size() > 1:
        moe_comm.rebalance(model)
    trainer.train(resume_from_checkpoint=resume)
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    trainer.save_model(folder / "final")
    assert weights(model) != start and len(norms) == 4
    return weights(model), [*norms, trainer.predict(data(8)).metrics["test_loss"]]


CASES = [
    ("mixtral", "full", {}),
    ("granitemoe", "full", {"bf16": True, "gradient_checkpointing": True}),
    ("gpt_oss", "experts-only", {"eval_strategy": "steps", "eval_steps": 2}),
    ("qwen3_moe", "replicas", {}),
    ("granitemoe", "lora-after", {"gradient_checkpointing": True}),
    ("mixtral", "lora-before", {"optim": "adamw_torch"}),
    ("mixtral", "lora-and-experts", {}),
    ("mixtral", "spares", {}),
    ("gpt_oss", "adafactor", {}),
    ("gpt_oss", "full", {"optim": "adafactor"}),
    ("mixtral", "full", {"fp16": True}),
    ("mixtral", "full", {"fp16": True, "max_grad_norm": 0}),
]


@pytest.mark.parametrize(("name", "kind", "options"), CASES)
def test_trainer_trains_saves_and_resumes(name, kind, options, in_a_job, tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    ranks, low = 4 if kind == "replicas" else 2, {"bf16", "fp16"} & {*options}
    (reference,) = in_a_job(1, with_trainer, name, kind, tmp_path / "one", options)
    runs = in_a_job(ranks, with_trainer, name, kind, tmp_path / "all", options)
    assert_follows(runs, reference, 5e-3 if low else 2e-4)

    if "lora" in kind:
        saved = PeftModel.from_pretrained(small(name), tmp_path / "all/final")
    else:
        saved = AutoModelForCausalLM.from_pretrained(tmp_path / "all/final")
    assert weights(saved) == runs[0][0]

    halfway = str(tmp_path / "all/checkpoint-2")
    shutil.rmtree(tmp_path / "all/checkpoint-4")
    resumed = in_a_job(ranks, with_trainer, name, kind, tmp_path / "all", options, halfway)
    assert_follows(resumed, runs[0], 1e-3 if low else 1e-6)


def test_plain_and_sharded_trainers_resume_each_others_checkpoints(in_a_job, tmp_path):
    def run(ranks, name, resume=None):
        checkpoint = resume and str(tmp_path / resume / "checkpoint-2")
        return in_a_job(ranks, with_trainer, "gpt_oss", "full", tmp_path / name, {}, checkpoint)

    (reference,), _ = run(1, "one"), run(2, "all")
    assert_follows(run(2, "resumed", "one"), reference, 2e-4)
    assert cli.main(["consolidate", str(tmp_path / "all")]) == 1
    assert cli.main(["consolidate", str(tmp_path / "all/checkpoint-2")]) == 0
    for ranks in 1, 2:
        assert_follows(run(ranks, f"again{ranks}", "all"), reference, 2e-4)


def with_a_group_for_each_mesh(*args):
    """As format 2 was written under a Transformers that splits the parameter groups."""
    with mock.patch.object(private_api, "trainer_keeps_groups_whole", nullcontext):
        return with_trainer(*args)


def test_format_2s_optimizer_groups_resume(in_a_job, tmp_path):
    given = "gpt_oss", "full", tmp_path, {"weight_decay": 0.5}
    runs = in_a_job(2, with_a_group_for_each_mesh, *given)
    assert_follows(in_a_job(2, with_trainer, *given, str(tmp_path / "checkpoint-2")), runs[0], 1e-6)


def with_accelerate(folder, resume):
    from accelerate import Accelerator
    from torch.utils.data import DataLoader

    fresh_accelerate()
    accelerator = Accelerator(cpu=not GPU, gradient_accumulation_steps=2)
    model, each = make_model("granitemoe", "full"), BATCH // dist.get_world_size()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4, foreach=True)
    net, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data(16), each))
    norms = []
    for epoch in range(2):
        if epoch == 0 and resume:
            accelerator.load_state(folder / "state")
            continue
        for batch in loader:
            with accelerator.accumulate(net):
                accelerator.backward(net(**batch).loss)
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(net.parameters(), 1.0).item())
                optimizer.step()
                optimizer.zero_grad()
        if epoch == 0:
            accelerator.save_state(folder / "state")
    state = accelerator.get_state_dict(net)
    model.save_pretrained(folder, is_main_process=accelerator.is_main_process, state_dict=state)
    return weights(model), norms[-2:]


def test_accelerate_trains_saves_and_resumes(in_a_job, tmp_path):
    from transformers import AutoModelForCausalLM

    (reference,) = in_a_job(1, with_accelerate, tmp_path / "one", False)
    assert_follows(runs := in_a_job(2, with_accelerate, tmp_path, False), reference, 2e-4)
    assert weights(AutoModelForCausalLM.from_pretrained(tmp_path)) == runs[0][0]
    assert_follows(in_a_job(2, with_accelerate, tmp_path, True), runs[0], 1e-6)
    assert_follows(in_a_job(4, with_accelerate, tmp_path, True), runs[0], 2e-4)


# Accelerate would name a second GPU, where the ranks share one.
@mock.patch.object(dist, "barrier", lambda *group, own=dist.barrier, **_: own(*group))
def with_accelerates_fsdp2(folder, precision, resume):
    """Accelerate offers FSDP only on GPUs, but its code serves CPUs too."""
    from accelerate import (
        Accelerator,
        DistributedType,
        FullyShardedDataParallelPlugin,
        PartialState,
    )

    fresh_accelerate()
    accelerator, sharded = (
        Accelerator(cpu=not GPU, mixed_precision=precision),
        dist.get_world_size() > 1,
    )
    model, each = make_model("mixtral", "full", **FOR_16_BITS), BATCH // dist.get_world_size()
    if precision == "bf16":
        model.bfloat16() if sharded else model.bfloat16().float()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4)
    if sharded:
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            cpu_ram_efficient_loading=True,
            mixed_precision_policy=precision if precision == "bf16" else None,
        )
        os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
        accelerator.state.distributed_type, accelerator.state.fsdp_plugin = (
            DistributedType.FSDP,
            plugin,
        )
        PartialState().distributed_type = DistributedType.FSDP
        with pytest.raises(ValueError, match="cpu_ram_efficient_loading=True"):
            accelerator.prepare(model, optimizer)
        plugin.cpu_ram_efficient_loading = False
    net, optimizer = accelerator.prepare(model, optimizer)
    assert all(
        isinstance(p, DTensor) == sharded and p.dtype == torch.float32 for p in net.parameters()
    )
    tokens = torch.stack([row["labels"] for row in data(16)]).view(4, -1, each, 9)[
        :, dist.get_rank()
    ]
    norms = []
    if resume:
        accelerator.load_state(folder)
    for step in range(2 * resume, 4):
        ids = tokens[step].to(accelerator.device)
        accelerator.backward(net(input_ids=ids, labels=ids).loss)
        norms.append(float(whole(accelerator.clip_grad_norm_(net.parameters(), 1.0))))
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            accelerator.save_state(folder)
    state = accelerator.get_state_dict(net)
    final = weights(model)
    assert dist.get_rank() or {key: value.tolist() for key, value in state.items()} == final
    return final, norms[-2:]


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerates_fsdp2_trains_saves_and_resumes(precision, in_a_job, tmp_path):
    (reference,) = in_a_job(1, with_accelerates_fsdp2, tmp_path / "one", precision, False)
    runs = in_a_job(2, with_accelerates_fsdp2, tmp_path, precision, False)
    assert_follows(runs, reference, 2e-4 if precision == "no" else 2e-2)
    assert_follows(in_a_job(2, with_accelerates_fsdp2, tmp_path, precision, True), runs[0], 1e-6)


def as_accelerate_on_gpus():
    """On GPUs it refuses DTensors, which on a CPU it does not look for."""
    from accelerate import Accelerator

    fresh_accelerate()
    model = make_model("mixtral", "full")
    before, accelerator = copy.deepcopy(model), Accelerator(cpu=not GPU)
    with (
        mock.patch.object(Accelerator, "multi_device", True),
        mock.patch.dict("os.environ", ACCELERATE_BYPASS_DEVICE_MAP="true"),
    ):
        assert isinstance(accelerator.prepare(model), torch.nn.parallel.DistributedDataParallel)
    same_state(model, {key: whole(value) for key, value in before.state_dict().items()}, 0)


def test_accelerates_gpu_branch_takes_the_model(in_a_job):
    in_a_job(2, as_accelerate_on_gpus)


def failing_on_rank_0(folder):
    from transformers import Trainer, TrainingArguments

    fresh_accelerate()
    trainer = Trainer(make_model("mixtral", "full"), TrainingArguments(folder, use_cpu=not GPU))
    with pytest.raises(moe_comm.MoECommError, match=r"on rank 0.* Not a directory"):
        trainer.save_model(f"{__file__}/below")


def test_a_save_that_fails_on_rank_0_raises_on_all(in_a_job, tmp_path):
    in_a_job(2, failing_on_rank_0, tmp_path)


def with_a_changed_trainer(folder):
    from transformers import Trainer, TrainingArguments

    del Trainer._load_optimizer_and_scheduler
    before, arguments = Trainer.save_model, TrainingArguments(folder, use_cpu=True, max_steps=1)
    model = make_model("mixtral", "full")
    assert Trainer.save_model is before, "no patch is applied unless all can be"
    with pytest.raises(moe_comm.MoECommError, match=r"Trainer with sharded experts.*_load_optim"):
        Trainer(model, arguments, train_dataset=data(4)).train()


def test_a_library_that_has_changed_is_refused(tmp_path):
    with Pool(2) as pool:  # The patches are applied once in a process.
        pool.run(with_a_changed_trainer, tmp_path, limit=120)
