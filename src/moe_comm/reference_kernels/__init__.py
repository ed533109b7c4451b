"""`triton_kernels` in plain PyTorch, for a CPU and for tests. The Triton versions have the docs."""

from moe_comm.reference_kernels.activation import activate, activate_backward, row_weights
from moe_comm.reference_kernels.block_quant import dequantize_blocks, quantize_blocks, tile_scales
from moe_comm.reference_kernels.choose_replicas import choose_replicas
from moe_comm.reference_kernels.combine_backward import combine_backward
from moe_comm.reference_kernels.compare_tags import compare_tags
from moe_comm.reference_kernels.dispatch_layout import dispatch_layout
from moe_comm.reference_kernels.grouped_gemm import grouped_gemm, weight_grad
from moe_comm.reference_kernels.match_slots import match_slots
from moe_comm.reference_kernels.node_message import pack_node_messages, unpack_node_messages
from moe_comm.reference_kernels.permute import permute, scatter_by_topk, send_row_indices, zero_gaps
from moe_comm.reference_kernels.placement import split_batch, to_slots
from moe_comm.reference_kernels.quant import quantize
from moe_comm.reference_kernels.quantised_gemm import (
    activate_backward_fp8,
    fp8_weight_grad,
    quantised_gemm,
    quantize_columns,
    quantize_weights,
)
from moe_comm.reference_kernels.recv_maps import build_recv_maps, count_round, recv_counts
from moe_comm.reference_kernels.reduce import reduce
from moe_comm.reference_kernels.route import histogram, route
from moe_comm.reference_kernels.route_and_pack import route_and_pack
from moe_comm.reference_kernels.sort_ids import sort_ids
from moe_comm.reference_kernels.top_k import project, top_k, top_k_backward
from moe_comm.reference_kernels.waves import cut_waves, sort_by_wave
