"""Small Transformers models."""

import torch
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
}


def small(name, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **COMMON | MODELS.get(name, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for key, value in model.named_parameters():
        if "bias" in key:
            nn.init.normal_(value, std=0.2)
    return model
