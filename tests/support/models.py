"""Small Transformers models."""

from importlib.metadata import version

import torch
from packaging.version import Version
from support.dense_layer import close, device, whole
from torch import nn

COMMON = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}
MODELS = {
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16, "head_dim": 16},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 16,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
    },
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16},
    "granitemoe": {"num_local_experts": 8},
    # It has a norm after each expert, and no gate.
    "ergo": {
        "num_experts": 6,
        "moe_intermediate_size": 16,
        "first_dense_intermediate_size": 16,
        "shared_intermediate_size": 16,
    },
}
RECENT = Version(version("transformers")) >= Version("5.27")
if not RECENT:
    del MODELS["ergo"]


def small(name, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **COMMON | MODELS.get(name, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for key, value in model.named_parameters():
        if "bias" in key or "post_expert_norm" in key:
            nn.init.normal_(value, std=0.2)
    return model


def texts():
    """A batch for each of two ranks."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(50, size, generator=generator).to(device()) for size in ((2, 7), (1, 19))]


def compile_blocks(blocks):
    """Compiles each by itself, as Accelerate does. A third graph between them is an error."""
    torch.compiler.reset()
    for block in blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    return torch._dynamo.config.patch(recompile_limit=2)


def gradients(model, ids):
    model.zero_grad()
    (loss := model(ids, labels=ids, use_cache=False).loss).backward()
    trained = (item for item in model.named_parameters() if item[1].requires_grad)
    return {"loss": loss} | {key: whole(value.grad) for key, value in trained}


def same_gradients(actual, expected):
    for found, (key, value) in zip(actual.values(), expected.items(), strict=True):
        close(found, value.double(), 1e-3, key)


def with_lora(model, targets="parameters", **options):
    """Adapters on the experts and on attention. Neither factor is zero, so both have gradients."""
    from peft import LoraConfig, get_peft_model

    chosen = {"target_modules": "all-linear"}
    if targets == "parameters":
        on_experts = ["experts.gate_up_proj", "experts.down_proj"]
        chosen = {"target_modules": ["o_proj"], "target_parameters": on_experts}
    torch.manual_seed(1)
    config = LoraConfig(r=3, init_lora_weights=False, **chosen)
    return get_peft_model(model, config, **options)


def tensors_in(folder):
    from safetensors.torch import load_file

    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def same_state(model, reference, tolerance=1e-4):
    """`reference` is a whole model's state dict."""
    state = model.state_dict()
    assert {*state} == {*reference}
    for key, value in reference.items():
        close(whole(state[key]).cpu(), value.double().cpu(), tolerance, key)
