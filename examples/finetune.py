"""Tunes a model's experts with Trainer and LoRA, and saves it for plain Transformers.

torchrun --nproc-per-node=2 examples/finetune.py
python examples/finetune.py --check  # reloads it in one process, without moe_comm
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

ANSWERS = {
    "What does dispatch do?": "It sends each token to the ranks that hold its experts.",
    "What does combine do?": "It sums the experts' results on the rank that owns the token.",
    "What is a plan?": "The route of one dispatch, which combine follows back.",
    "What is a heap?": "The symmetric memory through which ranks exchange rows.",
}


def example(tokenizer: Any, question: str, answer: str) -> dict[str, list[int]]:
    prompt = tokenizer(f"Question: {question}\nAnswer:").input_ids
    reply = [*tokenizer(f" {answer}", add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


@torch.no_grad()
def logits_of(model: Any, ids: list[int]) -> torch.Tensor:
    return model.eval()(torch.tensor([ids], device=model.device)).logits.cpu()


def tune(name: str, folder: Path, steps: int) -> None:
    import moe_comm

    with torch.device("meta"):  # No rank ever holds all of the experts.
        config = AutoConfig.from_pretrained(name)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model = moe_comm.parallelize(model, checkpoint=name, max_tokens=256)

    # From here on, it is any Trainer script.
    on_experts = ["experts.gate_up_proj", "experts.down_proj"]
    model = get_peft_model(model, LoraConfig(r=4, target_modules=[], target_parameters=on_experts))
    tokenizer = AutoTokenizer.from_pretrained(name)
    data = [example(tokenizer, *pair) for pair in ANSWERS.items()]
    arguments = TrainingArguments(
        folder / "checkpoints",
        per_device_train_batch_size=2,
        max_steps=steps,
        learning_rate=2e-3,
        gradient_checkpointing=True,
        logging_steps=1,
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), data).train()

    ids = data[0]["input_ids"]
    logits = logits_of(model, ids)
    model.merge_and_unload().save_pretrained(folder)  # Every rank calls it.
    if arguments.should_save:
        tokenizer.save_pretrained(folder)
        torch.save((ids, logits), folder / "logits.pt")
    if dist.is_initialized():
        dist.destroy_process_group()


def check(folder: Path) -> None:
    ids, expected = torch.load(folder / "logits.pt")
    logits = logits_of(AutoModelForCausalLM.from_pretrained(folder), ids)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    print(f"one process gives the same logits, to within {(logits - expected).abs().max():.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--output", type=Path, default=Path("build/finetuned"))
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--check", action="store_true", help="reload the result and compare")
    options = parser.parse_args()
    if options.check:
        check(options.output)
    else:
        tune(options.model, options.output, options.steps)


if __name__ == "__main__":
    main()
