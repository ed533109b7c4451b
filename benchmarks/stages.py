"""The Triton cast, permute and reduce on the whole GPU, as shares of its copy rate."""

import argparse
import statistics
from collections.abc import Iterator
from functools import partial

import harness
import torch
from harness import Call, Record
from torch import Tensor

from moe_comm import QuantFormat, dequantize, quantize, triton_kernels
from moe_comm.formats.rows import Rows, Span, Terms
from moe_comm.utils.device import DeviceLimits

FORMS = {
    "cast": QuantFormat(),
    "cast, column-major": QuantFormat(column_major=True),
    "cast, ue8m0": QuantFormat(scale="ue8m0", column_major=True),
    "cast, MXFP8": QuantFormat("mxfp8"),
    "cast, NVFP4": QuantFormat("nvfp4"),
}
TOP_K = 8


def calls(x: Tensor) -> Iterator[tuple[str, Call, int]]:
    """The name, the call and the bytes read plus written, of each that gives the right result."""
    for name, form in FORMS.items():
        data, scales = quantize(x, form)
        error = 0.12 if form.kind == "nvfp4" else 0.04
        harness.require_close(dequantize(data, scales, form), x.float(), error)
        yield name, partial(quantize, x, form), x.nbytes + data.nbytes + scales.nbytes

    limits, places = DeviceLimits.of(x.device), torch.randperm(len(x), device=x.device).int()
    moved = Rows(torch.empty_like(x), row_map=places)
    for name, fan in ("permute", 1), (f"permute to {TOP_K} rows", TOP_K):
        rows = x[: len(x) // fan]
        call = partial(triton_kernels.permute, Rows(rows), moved, Span(len(rows)), fan, limits)
        call()
        harness.require_close(moved.data[places], rows.repeat_interleave(fan, 0), 1e-9)
        yield name, call, rows.nbytes + x.nbytes

    weights, sums = torch.rand(len(rows), TOP_K, device=x.device), torch.empty_like(rows)
    source, terms = Rows(x, row_map=places), Terms(weights=weights)
    add = partial(triton_kernels.reduce, source, Rows(sums), Span(len(rows)), TOP_K, terms, limits)
    add()
    harness.require_close(
        sums, (x[places].view(*weights.shape, -1) * weights[..., None]).sum(1), 0.01
    )
    yield f"reduce from {TOP_K} rows", add, x.nbytes + sums.nbytes


def run(options: argparse.Namespace) -> list[Record]:
    rate = harness.copy_rate()
    records = [harness.report(copy_gb_per_s=round(rate / 1e3), tokens=options.tokens)]
    for hidden in options.hidden, 2880:
        x = torch.randn(
            options.tokens // TOP_K * TOP_K, hidden, dtype=torch.bfloat16, device="cuda"
        )
        for name, call, size in calls(x):
            time = statistics.median(harness.gpu_time(call) for _ in range(21))
            share = size / time / rate
            records.append(
                harness.report(hidden=hidden, kernel=name, us=time, share_of_copy_rate=share)
            )
            if options.profile:
                records[-1]["kernels"] = harness.show_profile(call)
    return records


def arguments() -> argparse.ArgumentParser:
    parser = harness.parser(__doc__, ranks=1)
    parser.add_argument("--tokens", type=int, default=65536, help="rows of the input")
    return parser


if __name__ == "__main__":
    harness.main(run, arguments().parse_args())
