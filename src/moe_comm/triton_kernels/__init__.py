"""The kernels that run on a GPU. `reference_kernels` has each of them in plain PyTorch."""

from moe_comm.triton_kernels.activation import activate, activate_backward, row_weights
from moe_comm.triton_kernels.block_quant import dequantize_blocks, quantize_blocks, tile_scales
from moe_comm.triton_kernels.choose_replicas import choose_replicas
from moe_comm.triton_kernels.combine_backward import combine_backward
from moe_comm.triton_kernels.compare_tags import compare_tags
from moe_comm.triton_kernels.dispatch_layout import dispatch_layout
from moe_comm.triton_kernels.fp8_activation import activate_backward_fp8
from moe_comm.triton_kernels.fp8_casts import quantize_columns, quantize_weights
from moe_comm.triton_kernels.fp8_weight_grad import fp8_weight_grad
from moe_comm.triton_kernels.grouped_gemm import grouped_gemm
from moe_comm.triton_kernels.histogram import histogram
from moe_comm.triton_kernels.match_slots import match_slots
from moe_comm.triton_kernels.node_message import pack_node_messages, unpack_node_messages
from moe_comm.triton_kernels.permute import permute, scatter_by_topk, send_row_indices, zero_gaps
from moe_comm.triton_kernels.placement import split_batch, to_slots
from moe_comm.triton_kernels.project import project
from moe_comm.triton_kernels.quant import quantize
from moe_comm.triton_kernels.quantised_gemm import quantised_gemm
from moe_comm.triton_kernels.recv_maps import build_recv_maps, count_round, recv_counts
from moe_comm.triton_kernels.reduce import reduce
from moe_comm.triton_kernels.route import route
from moe_comm.triton_kernels.route_and_pack import route_and_pack
from moe_comm.triton_kernels.sort_ids import sort_ids
from moe_comm.triton_kernels.top_k import top_k, top_k_backward
from moe_comm.triton_kernels.waves import cut_waves, sort_by_wave
from moe_comm.triton_kernels.weight_grad import weight_grad
