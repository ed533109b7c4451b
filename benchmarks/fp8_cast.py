"""The FP8 cast of a large input, as a share of the GPU's copy rate."""

import argparse
import statistics
from functools import partial

import harness
import torch
from harness import Record

from moe_comm import FP8Options, dequantize_fp8, quantize_fp8

FORMS = FP8Options(), FP8Options(column_major=True), FP8Options(scale="ue8m0", column_major=True)


def run(options: argparse.Namespace) -> list[Record]:
    rate = harness.copy_rate()
    records = [harness.report(copy_gb_per_s=round(rate / 1e3), tokens=options.tokens)]
    for hidden in options.hidden, 2880:
        x = torch.randn(options.tokens, hidden, dtype=torch.bfloat16, device="cuda")
        for form in FORMS:
            cast = partial(quantize_fp8, x, form)
            data, scales = cast()
            harness.require_close(dequantize_fp8(data, scales), x.float(), 0.04)
            time = statistics.median(harness.gpu_time(cast) for _ in range(21))
            record = harness.report(
                hidden=hidden,
                scale=form.scale,
                column_major=form.column_major,
                us=time,
                share_of_copy_rate=(x.nbytes + data.nbytes + scales.nbytes) / time / rate,
            )
            records.append(record)
            if options.profile:
                harness.show_profile(cast)
    return records


if __name__ == "__main__":
    parser = harness.parser(__doc__, ranks=1)
    parser.add_argument("--tokens", type=int, default=65536, help="rows of the input")
    harness.main(run, parser.parse_args())
