"""Run checked traffic between the ranks, then time each kind of link."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moe_comm import Dispatcher, MoECommError
from moe_comm.cli import checked_traffic, diagnostics, doctor, links
from moe_comm.cli.launcher.launch import launched_rank, run_ranks
from moe_comm.cli.workload import positive
from moe_comm.cluster.group import Group
from moe_comm.cluster.launch_faults import read_process
from moe_comm.formats.config import MAX_EXPERTS
from moe_comm.utils import checks

Report = dict[str, Any]

# By kind of device: the hidden size, and `max_tokens` for decoding and for large batches.
_SIZES = {"cuda": (4096, 16, 2048), "cpu": (64, 4, 96)}
_TOP_K = 8


class Model(NamedTuple):
    """The user's shape. None leaves a size to the self-test."""

    experts: int | None = None
    top_k: int | None = None
    hidden: int | None = None
    max_tokens: int | None = None
    dtype: torch.dtype = torch.bfloat16
    id_dtype: torch.dtype = torch.int64


_ANY_MODEL = Model()


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "selftest",
        help=__doc__,
        description=f"{__doc__} Start it with torchrun or srun, as you would your job. The exit "
        "code is 1 if any value is wrong or any call fails.",
    )
    add = parser.add_argument
    add("--seconds", type=positive, default=60, help="of checked traffic (60)")
    add("--json", type=Path, default=Path("moe-comm-selftest.json"), help="where rank 0 writes")
    add("--ranks", type=positive, help="to start without a launcher: one for each GPU, or 2")
    add("--ranks-per-node", type=positive, help="cut NVLink domains into such nodes")
    add("--transport", choices=["auto", "nvshmem", "collective"], default="auto")
    shape = parser.add_argument_group("your model's shape", "Kernels are compiled for each shape.")
    add = shape.add_argument
    add("--experts", type=positive, help="in all (8 for each rank)")
    add("--top-k", type=positive, help="(8)")
    add("--hidden", type=positive, help="(4096 on a GPU)")
    add("--max-tokens", type=positive, help="of a large batch (2048 on a GPU)")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--id-dtype", choices=["int64", "int32"], default="int64", help="of topk_idx")
    add("--num-sms", type=positive, help="(all)")
    parser.set_defaults(run=_main)


def _main(options: argparse.Namespace) -> int:
    gpus, launched = torch.cuda.device_count(), launched_rank()
    settings = {"transport": options.transport, "ranks_per_node": options.ranks_per_node}
    settings["num_sms"] = options.num_sms
    sizes = options.experts, options.top_k, options.hidden, options.max_tokens
    model = Model(*sizes, getattr(torch, options.dtype), getattr(torch, options.id_dtype))
    ranks = options.ranks or max(gpus, 2)
    result = run_ranks(ranks, gpus > 0, run, options.seconds, settings, model)
    if launched is None or launched.rank == 0:
        print("\n".join(lines(result)), flush=True)
        try:
            options.json.write_text(json.dumps(result, indent=1) + "\n")
        except OSError as error:
            raise MoECommError(f"--json {options.json} cannot be written: {error}") from None
        print(f"The full report is in {options.json}.")
    elif result["error"]:
        print(f"moe-comm: on rank {launched.rank}, {result['error']}", flush=True)
    return 0 if result["passed"] else 1


def run(seconds: float, settings: dict[str, Any], model: Model = _ANY_MODEL) -> Report:
    """Collective. `settings` are keywords for the dispatchers."""
    group, machine = Group(None), diagnostics.examine()._replace(process=read_process())
    gpu = torch.cuda.current_device() if machine.gpus else 0
    machines = group.gather((machine, gpu))
    torch.manual_seed(group.rank)
    hidden, small, large = _SIZES["cuda" if machine.gpus else "cpu"]
    sizes = (True, min(small, model.max_tokens or small)), (False, model.max_tokens or large)
    experts = model.experts or min(max(_TOP_K * group.size, model.top_k or 0), MAX_EXPERTS)
    kind = {"num_experts": experts, "top_k": model.top_k or min(_TOP_K, experts)}
    kind["hidden"] = model.hidden or hidden
    result: Report = {"passed": False, "error": None, "ranks": group.size, "cases": [], "links": []}
    result |= {"slow_ranks": [], "doctor": doctor.report(machines)}
    result["shape"] = kind | {"dtype": str(model.dtype), "id_dtype": str(model.id_dtype)}
    try:
        checks.integer("--top-k", kind["top_k"], 1, experts)
        checks.integer("--hidden", kind["hidden"], checked_traffic.LEAST_HIDDEN)
        for decodes, most in sizes:
            shape: Any = kind | {"max_tokens": most, "dtype": model.dtype}
            rows = checked_traffic.zero_copy_rows(group.size, most) * decodes
            with Dispatcher(**shape | settings, zero_copy_rows=rows) as ep:
                result |= {"transport": ep.transport, "nodes": ep.nodes}
                given = ep, shape, model.id_dtype, decodes, settings.get("num_sms") is not None
                result["cases"] += checked_traffic.run(*given, seconds / len(sizes))
                if experts >= group.size:  # Otherwise some links lead to no expert.
                    links.measure(ep, shape, decodes, machines, result)
    except (RuntimeError, ValueError) as error:  # Wrong routing may end in one of CUDA's.
        return result | {"error": str(error)}
    wrong = {rank for case in result["cases"] for rank in case["wrong_rows"] | case["wrong_sums"]}
    return result | {"passed": not wrong, "wrong_ranks": sorted(wrong)}


def lines(result: Report) -> Iterator[str]:
    nodes = result.get("nodes")
    where = f", in {len(nodes)} x {len(nodes[0])}" if nodes else ""
    yield f"{result['ranks']} ranks over {result.get('transport', 'no transport')}{where}\n"
    yield "max_tokens  form   layout     round trips  result"
    for case in result["cases"]:
        faults = (
            f"{count} wrong {what} on rank {rank}"
            for what in ("rows", "sums")
            for rank, count in case[f"wrong_{what}"].items()
        )
        verdict = ", ".join(faults) or "right"
        yield "{max_tokens:10}  {form:5}  {layout:9}  {round_trips:11}  ".format(**case) + verdict
    yield "\nlink                    GB/s  nominal  latency, us"
    for link in result["links"]:
        rate, nominal = (f"{link[n]:.3g}" if link.get(n) else "-" for n in ("gb_s", "nominal_gb_s"))
        yield f"{link['kind']:20}  {rate:>6}  {nominal:>7}  {link['latency_us']:11.1f}"
    yield ""
    for slow in result["slow_ranks"]:
        yield "Rank {rank} is slow on {kind}: others wait {waited_us} us a call for it.".format(
            **slow
        )
    for finding in result["doctor"]["findings"]:
        if finding["severity"] == "error":
            yield f"The doctor finds that {finding['problem']}. {finding['remedy']}"
    if result["error"]:
        yield f"FAILED: {result['error']}"
    elif result["passed"]:
        yield "OK: every value was right."
    else:
        yield f"FAILED: ranks {result['wrong_ranks']} got wrong values."
