"""FP8 and MXFP4 checkpoints, on the path that Transformers takes with a GPU.

Its kernels for them come from the Hub, so PyTorch stands in for those. The modules, the loader and
the quantisers are the real ones. The oracle is a plain model with the dequantised weights.
"""

import json
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import close, device
from support.models import RECENT, small, tensors_in, texts, with_lora

from moe_comm import parallelize

BLOCK = 8
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def from_fp8(weight, scales):
    return weight.float() * scales.repeat_interleave(BLOCK, -1).repeat_interleave(BLOCK, -2)


def from_mxfp4(blocks, scales):
    """`[E, out, in]`. A byte has two values, the first in its low half, and 32 share a scale."""
    codes = torch.stack([blocks & 15, blocks >> 4], -1).long().view(*scales.shape, 32)
    return (FP4.to(codes.device)[codes] * 2.0 ** (scales[..., None].float() - 127)).flatten(2)


def write_checkpoints(name, folder, **options):
    """Random quantised experts in `folder/quantised`, and the same values in `folder/plain`."""
    from safetensors.torch import save_file

    model = small(name, intermediate_size=32)
    for kind in "plain", "quantised":
        model.save_pretrained(folder / kind)
    plain, quantised = tensors_in(folder / "plain"), tensors_in(folder / "plain")
    for key, value in plain.items():
        if ".experts." not in key or "bias" in key:
            continue
        if name == "gpt_oss":
            size = len(value), value.shape[2], value.shape[1] // 32
            blocks = torch.randint(256, (*size, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, size, dtype=torch.uint8)
            quantised |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            plain[key] = from_mxfp4(blocks, scales).mT.contiguous()
            del quantised[key]
        else:
            weight = (value * 100).to(torch.float8_e4m3fn)
            scales = torch.rand(value.shape[0] // BLOCK, value.shape[1] // BLOCK) / 50
            quantised |= {key: weight, f"{key}_scale_inv": scales}
            plain[key] = from_fp8(weight, scales)
    for kind, tensors in ("plain", plain), ("quantised", quantised):
        save_file(tensors, folder / kind / "model.safetensors", {"format": "pt"})
    dense = [key for key, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    method = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    method = {"quant_method": "mxfp4"} if name == "gpt_oss" else method
    config = json.loads((path := folder / "quantised/config.json").read_text())
    config["quantization_config"] = method | {"modules_to_not_convert": dense} | options
    path.write_text(json.dumps(config))


def fp8_grouped_matmul(x, weight, scales, offsets, *_, **__):
    assert weight.dtype == torch.float8_e4m3fn and type(weight) is torch.Tensor
    out, start = torch.full((len(x), weight.shape[1]), torch.nan, device=x.device), 0
    for expert, end in zip(from_fp8(weight, scales), offsets.tolist(), strict=True):
        out[start:end], start = x[start:end] @ expert.T, end
    return out


def packed(data):
    layout = SimpleNamespace(unswizzle_data=lambda data: data)
    return SimpleNamespace(storage=SimpleNamespace(data=data, layout=layout))


def mxfp4_experts(self, x, ids, weights):
    def project(name, x, expert):
        parts = getattr(self, name), getattr(self, f"{name}_precision_config").weight_scale
        weight = from_mxfp4(*(part.storage.data.mT for part in parts))
        assert len(weight) == self.num_experts == 4
        return x @ weight[expert].T + getattr(self, f"{name}_bias")[expert]

    out = torch.zeros_like(x)
    for expert in range(self.num_experts):
        both = project("gate_up_proj", x, expert)
        gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        y = project("down_proj", (up + 1) * gate * torch.sigmoid(1.702 * gate), expert)
        out += y * (weights * (ids == expert)).sum(1, keepdim=True)
    return out


@contextmanager
def stand_in_kernels():
    hub = mock.Mock(**{"matmul_ogs.PrecisionConfig": SimpleNamespace})
    hub.grouped_matmul = fp8_grouped_matmul
    replacements = {
        "quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer.validate_environment": None,
        "quantizers.quantizer_mxfp4.Mxfp4HfQuantizer.validate_environment": None,
        "integrations.finegrained_fp8.load_finegrained_fp8_kernel": lambda: hub,
        "integrations.hub_kernels.get_kernel": lambda *_, **__: hub,
        "integrations.mxfp4.swizzle_mxfp4": lambda w, scales, _: (packed(w), packed(scales)),
        "integrations.mxfp4.Mxfp4GptOssExperts.forward": mxfp4_experts,
    }
    if RECENT:  # It would be the GPU wherever PyTorch is a CUDA build.
        replacements["integrations.mxfp4.get_current_accelerator"] = device
    with ExitStack() as stack:
        for target, value in replacements.items():
            stack.enter_context(mock.patch(f"transformers.{target}", value or mock.Mock()))
        yield


def loaded(folder, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    return parallelize(model, checkpoint=folder, **options)


@torch.no_grad()
def same_logits(model, folder):
    from transformers import AutoModelForCausalLM

    reference, ids = (
        AutoModelForCausalLM.from_pretrained(folder / "plain"),
        texts()[dist.get_rank()],
    )
    close(model(ids).logits, reference.to(device())(ids).logits.double(), 1e-4, "logits")


def quantised(name, folder):
    from transformers import AutoModelForCausalLM

    options = {} if name == "gpt_oss" else {"experts_implementation": "grouped_mm"}
    with stand_in_kernels():
        if name == "gpt_oss" and not RECENT:
            with pytest.raises(ValueError, match=r"MXFP4\. Use Transformers 5\.27"):
                loaded(folder / "quantised")
            return
        same_logits(model := loaded(folder / "quantised", **options), folder)
        model.save_pretrained(folder / "saved")
        saved, given = (
            {key: value.view(torch.uint8) for key, value in tensors_in(folder / kind).items()}
            for kind in ("saved", "quantised")
        )
        torch.testing.assert_close(saved, given, rtol=0, atol=0)

        whole = AutoModelForCausalLM.from_pretrained(folder / "quantised")
        if name == "gpt_oss":
            with pytest.raises(ValueError, match=r"packed for its kernels.* checkpoint="):
                parallelize(whole)
            return
        with pytest.raises(ValueError, match=r"float8_e4m3fn.* unquantised"):
            parallelize(whole, experts_implementation="moe_comm")
        same_logits(parallelize(whole, **options), folder)
        for net in model, whole:
            assert net.model.layers[1].mlp.experts.down_proj.to_local().shape[0] == 4
        with pytest.raises(ValueError, match="LoRA takes only weight matrices that are not quant"):
            with_lora(model)(texts()[0])


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_quantised_experts_are_sharded_run_and_saved(name, on_ranks, tmp_path):
    write_checkpoints(name, tmp_path)
    on_ranks(2, quantised, name, tmp_path)


def dequantised(folder):
    same_logits(model := loaded(folder / "quantised"), folder)
    assert model.model.layers[1].mlp.experts.down_proj.to_local().shape[0] == 4


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_experts_that_transformers_dequantises_are_sharded_too(name, on_ranks, tmp_path):
    write_checkpoints(name, tmp_path, dequantize=True)
    on_ranks(2, dequantised, tmp_path)
