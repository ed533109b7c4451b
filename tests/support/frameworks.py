"""Runs a framework's own dispatcher code on the adapter, with or without a GPU."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from support.harness import as_deep_ep, needs_gpu
from support.oracle import gain
from torch.overrides import TorchFunctionMode


class _OnTheCpu(TorchFunctionMode):
    """Frameworks name the device "cuda" for small tensors of their own."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)


@contextmanager
def framework_on(backend):
    """Yields a function that gives a case's oracle. Import the framework inside."""
    with ExitStack() as stack:
        _, oracle_of = stack.enter_context(as_deep_ep(backend))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not needs_gpu(backend):
            gpu = SimpleNamespace(multi_processor_count=132, major=9, minor=0)
            stack.enter_context(mock.patch("torch.cuda.get_device_properties", return_value=gpu))
            stack.enter_context(mock.patch("torch.cuda.is_current_stream_capturing", lambda: False))
            stack.enter_context(_OnTheCpu())
        yield oracle_of


def grouped_experts(oracle, rows, counts, weights=1):
    """`check_gradients`'s experts, on rows in the order of their experts. Spare rows give zero."""
    gains = gain(oracle.local).repeat_interleave(counts.to(rows.device))
    gains = torch.nn.functional.pad(gains, (0, len(rows) - len(gains)))
    used = (gains > 0)[:, None]
    return (rows.where(used, 0).float().sin() * (gains * weights)[:, None]).to(rows.dtype)


def batched_experts(oracle, rows):
    return (rows.float() * gain(oracle.local)[:, None, None]).bfloat16()


def word_tokenizer():
    """For the words w0 to w49."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(50)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")
