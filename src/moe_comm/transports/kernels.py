"""The kernels that stages launch: Triton's on a GPU, and their references on a CPU."""

from functools import cache, partial
from importlib import import_module
from inspect import getmembers, isfunction

import torch

from moe_comm import reference_kernels as reference
from moe_comm.utils.launch import issue


class Kernels:
    """Those for one device. Each has the signature of its reference, so that calls are checked."""

    activate = staticmethod(reference.activate)
    activate_backward = staticmethod(reference.activate_backward)
    activate_backward_fp8 = staticmethod(reference.activate_backward_fp8)
    build_recv_maps = staticmethod(reference.build_recv_maps)
    choose_replicas = staticmethod(reference.choose_replicas)
    combine_backward = staticmethod(reference.combine_backward)
    compare_tags = staticmethod(reference.compare_tags)
    count_round = staticmethod(reference.count_round)
    cut_waves = staticmethod(reference.cut_waves)
    dequantize_blocks = staticmethod(reference.dequantize_blocks)
    dispatch_layout = staticmethod(reference.dispatch_layout)
    fp8_weight_grad = staticmethod(reference.fp8_weight_grad)
    grouped_gemm = staticmethod(reference.grouped_gemm)
    histogram = staticmethod(reference.histogram)
    match_slots = staticmethod(reference.match_slots)
    pack_node_messages = staticmethod(reference.pack_node_messages)
    permute = staticmethod(reference.permute)
    project = staticmethod(reference.project)
    quantised_gemm = staticmethod(reference.quantised_gemm)
    quantize = staticmethod(reference.quantize)
    quantize_blocks = staticmethod(reference.quantize_blocks)
    quantize_columns = staticmethod(reference.quantize_columns)
    quantize_weights = staticmethod(reference.quantize_weights)
    recv_counts = staticmethod(reference.recv_counts)
    reduce = staticmethod(reference.reduce)
    route = staticmethod(reference.route)
    route_and_pack = staticmethod(reference.route_and_pack)
    row_weights = staticmethod(reference.row_weights)
    scatter_by_topk = staticmethod(reference.scatter_by_topk)
    send_row_indices = staticmethod(reference.send_row_indices)
    sort_by_wave = staticmethod(reference.sort_by_wave)
    sort_ids = staticmethod(reference.sort_ids)
    split_batch = staticmethod(reference.split_batch)
    tile_scales = staticmethod(reference.tile_scales)
    to_slots = staticmethod(reference.to_slots)
    top_k = staticmethod(reference.top_k)
    top_k_backward = staticmethod(reference.top_k_backward)
    unpack_node_messages = staticmethod(reference.unpack_node_messages)
    weight_grad = staticmethod(reference.weight_grad)
    zero_gaps = staticmethod(reference.zero_gaps)

    def __init__(self, device: torch.device) -> None:
        """A CPU needs no Triton."""
        on_gpu = import_module("moe_comm.triton_kernels") if device.type == "cuda" else None
        for name, kernel in getmembers(reference, isfunction):
            setattr(self, name, getattr(on_gpu, name) if on_gpu else partial(issue, kernel))


kernels_for = cache(Kernels)
