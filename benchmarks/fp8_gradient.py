"""The error of the experts' weights' gradients under `fp8_gemms`, on a real model and a real text.

Tokens and the output's gradient share a scale among 128 channels there. This compares that with
DeepSeek-V3's scale for each channel. It runs on a CPU, on the reference kernels, and takes each
layer's operands from one float32 pass of Granite over Python's language reference.
"""

from collections.abc import Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_comm.formats.config import ceil_div
from moe_comm.formats.experts import Columns
from moe_comm.formats.quant import GROUP
from moe_comm.formats.rows import Rows
from moe_comm.reference_kernels import quantize_columns
from moe_comm.reference_kernels.quant import decode, encode
from moe_comm.utils.device import DeviceLimits

MODEL, PASSAGES, TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 4, 256


def by_column(rows: Rows) -> Tensor:
    """The values that `quantize_columns` makes of one expert's rows."""
    (count, width), shared = rows.data.shape, 1 if rows.scales is None else GROUP
    blocks, ends = ceil_div(count, GROUP), torch.tensor([[count]])
    out = Columns(
        torch.empty(blocks, width, GROUP).byte(), torch.empty(blocks, width // shared), ends[0] * 0
    )
    quantize_columns(rows, ends, 1, out, DeviceLimits.of(torch.device("cpu")))
    scales = out.scales.repeat_interleave(shared, 1)[:, :, None]
    return (out.data.view(torch.float8_e4m3fn).float() * scales).mT.flatten(0, 1)[:count]


def norms(own: Tensor, dispatched: Tensor) -> Tensor:
    """By channel of `dispatched`: the exact gradient, two recipes' errors, and their difference."""
    arrived, exact, left = encode(dispatched, "gradient"), own.T @ dispatched, by_column(Rows(own))
    ours, theirs = (left.T @ by_column(r) for r in (Rows(*arrived), Rows(decode(*arrived))))
    return torch.stack([exact, ours - exact, theirs - exact, ours - theirs]).norm(dim=1)


def products(
    experts: Any, x: Tensor, ids: Tensor, weights: Tensor, grad: Tensor
) -> Iterator[Tensor]:
    for expert in ids.unique():
        tokens, slots = (ids == expert).nonzero().T
        both = (x[tokens] @ experts.gate_up_proj[expert].T).requires_grad_()
        gate, up = both.chunk(2, 1)
        activated = F.silu(gate) * up * weights[tokens, slots, None]
        activated.backward(grad[tokens] @ experts.down_proj[expert])
        yield norms(both.grad, x[tokens])
        yield norms(activated.detach(), grad[tokens])


def record(into: list[Tensor], _module: object, inputs: tuple[Tensor, ...], out: Tensor) -> None:
    into += (tensor.detach() for tensor in inputs)
    out.register_hook(into.append)


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    text = AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()), return_tensors="pt")
    every = text.input_ids[0].unfold(0, TOKENS, TOKENS)
    passages = every[:: len(every) // PASSAGES][:PASSAGES]
    seen = {layer.block_sparse_moe.experts: list[Tensor]() for layer in model.model.layers}
    for experts, operands in seen.items():
        experts.register_forward_hook(partial(record, operands))
    model.enable_input_require_grads()
    model(passages, labels=passages).loss.backward()
    found = torch.cat([n for e, operands in seen.items() for n in products(e, *operands)], 1)
    _, ours, theirs, between = found.norm(dim=1) / found[0].norm()
    print(f"error: {ours:.3%}, and {theirs:.3%} with a scale for each channel")
    print(f"between the two: {between:.1e}")
    worse = found[1] > 1.5 * found[2]
    print(f"{int(worse.sum())} of {len(worse)} channels have over 1.5 times the error")
    if worse.any():
        largest = found[0, worse].max() / found[0].median()
        print(f"their gradients are at most {largest:.1e} of the median")


if __name__ == "__main__":
    main()
