"""The perplexity of a real model on a real text, before and after `quantize_experts`.

It runs on a CPU too, on the reference kernels. The default text is Python's language reference.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import moe_comm


@torch.no_grad()
def perplexity(name: str, kind: str | None, passages: Tensor) -> float:
    model = moe_comm.parallelize(AutoModelForCausalLM.from_pretrained(name, dtype="auto"))
    if kind is not None:
        moe_comm.quantize_experts(model, kind)  # type: ignore[arg-type]
    losses = [model(ids, labels=ids).loss.item() for ids in passages.to(model.device).split(1)]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--text", type=Path, help="a file")
    parser.add_argument("--passages", type=int, default=8, help="evenly spaced in the text")
    parser.add_argument("--tokens", type=int, default=512, help="in a passage")
    options = parser.parse_args()
    text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    ids = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[0]
    if len(ids) < options.tokens:
        parser.error(f"the text has {len(ids)} tokens. Pass a longer one, or fewer --tokens.")
    every = ids.unfold(0, options.tokens, options.tokens)
    passages = every[:: max(len(every) // options.passages, 1)][: options.passages]
    found = {kind: perplexity(options.model, kind, passages) for kind in (None, "fp8", "mxfp4")}
    for kind, value in found.items():
        print(f"{kind or 'as published'}: {value:.3f}, {value / found[None] - 1:+.2%}")


if __name__ == "__main__":
    main()
