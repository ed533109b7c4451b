"""vLLM's layers for inference, on the router and the stored weights of an `MoELayer`.

They follow vLLM 0.21, whose wheel holds DeepGEMM and `triton_kernels` too. Each has vLLM's own
top-k and routing tables, and the tiles that it ships or chooses.
"""

import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from other_layers import Layer
from torch import Tensor

from moe_comm.formats.quant import GROUP


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def gpt_oss_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = gate.clamp(max=7), up.clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


class Candidate(NamedTuple):
    run: Layer
    activation: Callable[[Tensor, Tensor], Tensor] = swiglu
    deterministic: bool = False  # It promises the same bits in a graph as eagerly.


def _fused_moe(name: str) -> Any:
    return import_module(f"vllm.model_executor.layers.fused_moe.{name}")


def _routed(layer: Any, experts: Callable[..., Tensor]) -> Candidate:
    top_k = _fused_moe("router.fused_topk_router").fused_topk
    matrices = layer.experts.gate_up_proj, layer.experts.down_proj

    def run(x: Tensor) -> Tensor:
        weights, ids, _ = top_k(x, F.linear(x, layer.router.weight), layer.top_k, True)
        return experts(x, *matrices, weights, ids)

    return Candidate(run)


def _fp8_config(layer: Any) -> Any:
    scales = layer.experts.gate_up_proj_scale_inv, layer.experts.down_proj_scale_inv
    return _fused_moe("config").fp8_w8a8_moe_quant_config(*scales, block_shape=[GROUP, GROUP])


def _triton(layer: Any, config: Any) -> Candidate:
    experts = _fused_moe("fused_moe").fused_experts
    return _routed(layer, lambda *given: experts(*given, quant_config=config))


@cache
def _workspace() -> None:
    import_module("vllm.v1.worker.workspace").init_workspace_manager(torch.device("cuda"))


def _deep_gemm(layer: Any) -> Candidate:
    """In DeepGEMM's contiguous layout."""
    _workspace()
    config, silu = _fused_moe("config"), _fused_moe("activation").MoEActivation.SILU
    count, hidden, width = layer.experts.down_proj.shape
    sizes = config.FusedMoEConfig(
        num_experts=count,
        experts_per_token=layer.top_k,
        hidden_dim=hidden,
        intermediate_size_per_partition=width,
        num_local_experts=count,
        num_logical_experts=count,
        activation=silu,
        device="cuda",
        routing_method=config.RoutingMethodType.Renormalize,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=torch.bfloat16,
    )
    kernel = _fused_moe("modular_kernel").FusedMoEKernel(
        _fused_moe("prepare_finalize.no_dp_ep").MoEPrepareAndFinalizeNoDPEPModular(),
        _fused_moe("experts.deep_gemm_moe").DeepGemmExperts(sizes, _fp8_config(layer)),
    )
    return _routed(layer, lambda *given: kernel.apply(*given, silu, count, None, False))


def _triton_kernels(layer: Any) -> Candidate:
    """On a swizzled copy of the weights. It has only GPT-OSS's activation, which costs the same."""
    import_module("vllm.utils.import_utils").import_triton_kernels()
    gemm, experts = import_module("triton_kernels.matmul_ogs"), layer.experts
    layouts = import_module("vllm.model_executor.layers.quantization.utils.mxfp4_utils")

    def interleaved(rows: Tensor) -> Tensor:
        return rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).contiguous()

    matrices, precisions = [], []
    for data, scales in (
        (interleaved(experts.gate_up_proj), interleaved(experts.gate_up_proj_scales)),
        (experts.down_proj.data, experts.down_proj_scales.data),
    ):
        matrix, flex, scales = layouts._swizzle_mxfp4(data.flatten(2), scales)
        matrices.append(matrix)
        precisions.append(
            gemm.PrecisionConfig(weight_scale=scales, flex_ctx=gemm.FlexCtx(rhs_data=flex))
        )
    config = _fused_moe("config").mxfp4_w4a16_moe_quant_config(*precisions)
    forward = _fused_moe("experts.gpt_oss_triton_kernels_moe").triton_kernel_moe_forward

    def run(x: Tensor) -> Tensor:
        logits = F.linear(x, layer.router.weight)
        return forward(x, *matrices, logits, layer.top_k, True, quant_config=config)

    return Candidate(run, gpt_oss_swiglu)


def makers(layer: Any, kind: str) -> dict[str, Callable[[], Candidate]]:
    """What builds each peer for experts that are stored as `kind`."""
    os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")  # The scales are not powers of two.
    if kind == "mxfp4":
        return {"triton_kernels": lambda: _triton_kernels(layer)}
    if kind != "fp8":
        return {"vllm": lambda: _triton(layer, None)}
    if any(size % GROUP for size in layer.experts.down_proj.shape[1:]):
        return {}
    return {
        "vllm": lambda: _triton(layer, _fp8_config(layer)),
        "deep_gemm": lambda: _deep_gemm(layer),
    }
