"""Generates text with the experts spread over ranks, each of which has its own prompt.

torchrun --nproc-per-node=2 examples/generate.py --check
"""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import moe_comm

PROMPTS = [
    "What is the capital of France? Answer in one word.",
    "Explain in two sentences what a mixture-of-experts layer does.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--check", action="store_true", help="compare with the whole model")
    options = parser.parse_args()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    # No rank ever holds all of the experts. In float32, rounding is too small to change a token.
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    moe_comm.parallelize(model, checkpoint=options.model, max_tokens=256)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chat = [{"role": "user", "content": PROMPTS[rank % len(PROMPTS)]}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    inputs = inputs.to(model.device)
    tokens = model.generate(**inputs, max_new_tokens=80, do_sample=False)
    answer = tokens[0, inputs["input_ids"].shape[1] :]
    text = tokenizer.decode(answer, skip_special_tokens=True)
    print(f"rank {rank}, {len(answer)} tokens: {text}", flush=True)

    if options.check:
        whole = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        expected = whole.to(model.device).generate(**inputs, max_new_tokens=80, do_sample=False)
        if not torch.equal(tokens, expected):
            raise SystemExit(f"rank {rank}: one process gives other tokens")
        print(f"rank {rank}: one process gives the same tokens", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
