"""FP8 and MXFP4 checkpoints, on the path that Transformers takes with a GPU.

Small FP8 blocks run on its kernels, which come from the Hub, so PyTorch stands in for those. The
modules, the loader and the quantisers are the real ones. The oracle is a plain model with the
dequantised weights.
"""

import json
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import cheap_copies, close, device, whole
from support.models import small, tensors_in, texts, with_lora
from support.quantised import from_fp8, from_mxfp4

import moe_comm
from moe_comm import parallelize

SMALL_BLOCK = 8


def write_checkpoints(name, folder, block=128, **options):
    """Random quantised experts in `folder/quantised`, and the same values in `folder/plain`."""
    from safetensors.torch import save_file

    wide = {"hidden_size": 256, "moe_intermediate_size": 256, "initializer_range": 0.05}

    model = small(name, intermediate_size=32, **{} if name == "gpt_oss" else wide)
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
            scales = (1 + torch.rand(*(-(-n // block) for n in value.shape))) / 200
            quantised |= {key: weight, f"{key}_scale_inv": scales}
            plain[key] = from_fp8(weight, scales, block)
    for kind, tensors in ("plain", plain), ("quantised", quantised):
        save_file(tensors, folder / kind / "model.safetensors", {"format": "pt"})
    dense = [key for key, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    method = {"quant_method": "fp8", "weight_block_size": [block, block]}
    method = {"quant_method": "mxfp4"} if name == "gpt_oss" else method
    config = json.loads((path := folder / "quantised/config.json").read_text())
    config["quantization_config"] = method | {"modules_to_not_convert": dense} | options
    path.write_text(json.dumps(config))


def fp8_grouped_matmul(x, weight, scales, offsets, *_, **__):
    assert weight.dtype == torch.float8_e4m3fn and type(weight) is torch.Tensor
    out, start = torch.full((len(x), weight.shape[1]), torch.nan, device=x.device), 0
    for expert, end in zip(from_fp8(weight, scales, SMALL_BLOCK), offsets.tolist(), strict=True):
        out[start:end], start = x[start:end] @ expert.T, end
    return out


@contextmanager
def stand_in_kernels():
    hub = SimpleNamespace(grouped_matmul=fp8_grouped_matmul)
    quantiser = "quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
    with (
        mock.patch(f"transformers.{quantiser}.validate_environment"),
        mock.patch(
            "transformers.integrations.finegrained_fp8.load_finegrained_fp8_kernel", lambda: hub
        ),
    ):
        yield


def loaded(folder, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    return parallelize(model, checkpoint=folder, **options)


@torch.no_grad()
def same_logits(model, folder, tolerance=1e-4):
    from transformers import AutoModelForCausalLM

    reference, ids = (
        AutoModelForCausalLM.from_pretrained(folder / "plain"),
        texts()[dist.get_rank()],
    )
    close(model(ids).logits, reference.to(device())(ids).logits.double(), tolerance, "logits")


def require_saved_as_given(model, folder):
    model.save_pretrained(folder / "saved")
    saved, given = (
        {key: value.view(torch.uint8) for key, value in tensors_in(folder / kind).items()}
        for kind in ("saved", "quantised")
    )
    torch.testing.assert_close(saved, given, rtol=0, atol=0)
    configs = (
        json.loads((folder / kind / "config.json").read_text()) for kind in ("saved", "quantised")
    )
    assert len({config["quantization_config"]["quant_method"] for config in configs}) == 1


def on_their_kernels(folder):
    from transformers import AutoModelForCausalLM

    with stand_in_kernels():
        same_logits(
            model := loaded(folder / "quantised", experts_implementation="grouped_mm"), folder
        )
        require_saved_as_given(model, folder)
        entire = AutoModelForCausalLM.from_pretrained(folder / "quantised")
        with pytest.raises(ValueError, match=r"float8_e4m3fn.* blocks of 128 by 128"):
            parallelize(entire, experts_implementation="moe_comm")
        same_logits(parallelize(entire, experts_implementation="grouped_mm"), folder)
        for net in model, entire:
            assert net.model.layers[1].mlp.experts.down_proj.to_local().shape[0] == 4
        with pytest.raises(ValueError, match="LoRA takes only weight matrices"):
            with_lora(model)(texts()[0])


def test_other_sizes_of_block_run_on_transformers_kernels(on_ranks, tmp_path):
    write_checkpoints("qwen3_moe", tmp_path, SMALL_BLOCK)
    on_ranks(2, on_their_kernels, tmp_path)


def on_ours(name, folder):
    """FP8 casts the tokens and the activation too, which the oracle does not."""
    with stand_in_kernels():
        model = loaded(folder / "quantised", redundant_experts=2)
    experts = model.model.layers[1].mlp.experts
    assert experts.down_proj.itemsize == 1 and not experts.down_proj.requires_grad
    assert len(moe_comm.nn.sharding.local(experts.down_proj)) == 8 // dist.get_world_size()
    same_logits(model, folder, 1e-4 if name == "gpt_oss" else 0.1)
    require_saved_as_given(model, folder)
    if name == "gpt_oss":
        plain, ids = loaded(folder / "plain"), texts()[dist.get_rank()]
        assert torch.equal(*(net.generate(ids, max_new_tokens=3) for net in (model, plain)))
        for net in model, plain:
            net(ids, labels=ids).loss.backward()
        for key, found in model.named_parameters():
            if found.requires_grad:
                close(whole(found.grad), whole(plain.get_parameter(key).grad), 1e-3, key)
        with pytest.raises(ValueError, match="experts_implementation='eager'"):
            loaded(folder / "quantised", experts_implementation="eager")


@pytest.mark.parametrize(
    "name, ranks", [("qwen3_moe", 2), ("deepseek_v3", 2), ("gpt_oss", 2), ("gpt_oss", 1)]
)
def test_block_fp8_and_mxfp4_run_as_stored_on_our_kernels(name, ranks, on_ranks, tmp_path):
    write_checkpoints(name, tmp_path)
    on_ranks(ranks, on_ours, name, tmp_path)


def tuned(name, folder):
    """Long texts of one token, so that a few experts are busy and get replicas."""
    options = {"redundant_experts": 2, "max_tokens": 1024}
    with stand_in_kernels():
        models = [with_lora(loaded(folder / kind, **options)) for kind in ("quantised", "plain")]
    ids = torch.cat([texts()[dist.get_rank()][:1], torch.full((1, 600), 3, device=device())], 1)
    for model in models:
        with cheap_copies():
            model(ids, labels=ids).loss.backward()
    found, expected = ({k: p for k, p in m.named_parameters() if p.requires_grad} for m in models)
    assert {*found} == {*expected} and sum(".experts." in key for key in found) == 8
    for key, right in expected.items():
        assert torch.equal(found[key], right)
        close(found[key].grad, right.grad.double(), 1e-3 if name == "gpt_oss" else 0.25, key)
    with pytest.raises(ValueError, match="quantised, so a merge would"):
        models[0].merge_and_unload()
    return max(
        load.per_rank.max() < load.per_expert.view(len(load.per_rank), -1).sum(1).max()
        for load in moe_comm.expert_load(models[0]).values()
    )


@pytest.mark.parametrize("name, ranks", [("qwen3_moe", 2), ("gpt_oss", 2), ("gpt_oss", 1)])
def test_lora_on_quantised_experts_is_lora_on_their_values(name, ranks, on_ranks, tmp_path):
    pytest.importorskip("peft")
    write_checkpoints(name, tmp_path)
    assert on_ranks(ranks, tuned, name, tmp_path) == [ranks > 1] * ranks


def quantised_by_us(name, kind, folder):
    sizes = {"intermediate_size": 32, "moe_intermediate_size": 32}
    plain, model = (parallelize(small(name, **sizes)) for _ in range(2))
    moe_comm.quantize_experts(model, kind)
    ids = texts()[dist.get_rank()]
    close(model(ids).logits, plain(ids).logits.double(), 0.15 if kind == "fp8" else 0.5, "logits")
    with pytest.raises(ValueError, match="from_pretrained could not read"):
        model.save_pretrained(folder)


@pytest.mark.parametrize("name, kind", [("gpt_oss", "fp8"), ("granitemoe", "mxfp4")])
def test_quantize_experts_takes_a_transformers_model(name, kind, on_ranks, tmp_path):
    on_ranks(2, quantised_by_us, name, kind, tmp_path)


def dequantised(folder):
    same_logits(model := loaded(folder / "quantised"), folder)
    assert model.model.layers[1].mlp.experts.down_proj.to_local().shape[0] == 4


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_experts_that_transformers_dequantises_are_sharded_too(name, on_ranks, tmp_path):
    write_checkpoints(name, tmp_path, SMALL_BLOCK, dequantize=True)
    on_ranks(2, dequantised, tmp_path)
