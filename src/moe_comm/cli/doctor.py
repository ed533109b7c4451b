"""Report what this machine has, which transport it gets, and how to mend what is wrong."""

import argparse
import json
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from moe_comm import Dispatcher
from moe_comm.cli import diagnostics
from moe_comm.cli.diagnostics import Machine
from moe_comm.cli.launcher.launch import launched_rank, run_ranks
from moe_comm.cli.workload import seconds
from moe_comm.cluster.finding import Finding
from moe_comm.cluster.gpus import ORDERINGS
from moe_comm.cluster.group import Group
from moe_comm.cluster.launch_faults import launch_faults, read_process

Report = dict[str, Any]

_TOP_K = 8


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help=__doc__,
        description=f"{__doc__} Under torchrun or srun it also compares the ranks, and times an "
        "exchange. The exit code is 1 if it finds an error.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.set_defaults(run=_main)


def _main(options: argparse.Namespace) -> int:
    machine, launched = diagnostics.examine(), launched_rank()
    if launched is None:
        result = report([(machine, gpu) for gpu in range(len(machine.gpus) or 1)])
    else:
        try:
            result = run_ranks(0, bool(machine.gpus), _on_rank, machine, launched.local_rank)
        except (RuntimeError, ValueError, OSError) as error:
            result = report([(machine, launched.local_rank)])
            remedy = "Check that every rank is started, and can reach MASTER_ADDR."
            _add(result, Finding("error", f"the ranks could not meet: {error}", remedy))
            launched = None
    if launched is None or launched.rank == 0:
        print(json.dumps(result, indent=1) if options.json else "\n".join(lines(result)))
    return int(any(finding["severity"] == "error" for finding in result["findings"]))


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {name: _plain(part) for name, part in value._asdict().items()}
    return [_plain(part) for part in value] if isinstance(value, list | tuple) else value


def _add(result: Report, finding: Finding, hosts: list[str] | None = None) -> None:
    result["findings"].append(finding._asdict() | {"hosts": hosts or []})


def report(ranks: list[tuple[Machine, int]]) -> Report:
    """For ranks on these machines and GPUs."""
    ranks = diagnostics.in_one_job(ranks)
    machines = {machine.name: machine for machine, _ in ranks}
    fabrics = {gpu.fabric for machine in machines.values() for gpu in machine.gpus}
    needs_network = len(machines) > 1 and bool(fabrics) and (len(fabrics) > 1 or None in fabrics)
    result: Report = {"machines": [], **_plain(diagnostics.choose_transport(ranks)), "findings": []}
    where: dict[Finding, list[str]] = {}
    for name, machine in machines.items():
        host = name.split()[0]
        described = _plain(machine) | {"name": host, "network": _plain(machine.network)}
        del described["unreadable"], described["process"], described["plugins"]
        del described["others_have_gdrcopy"]
        del described["network"]["findings"], described["network"]["slower"]
        result["machines"].append(described)
        for finding in diagnostics.findings(machine, needs_network):
            where.setdefault(finding, []).append(host)
    for finding, hosts in where.items():
        _add(result, finding, hosts)
    for finding in diagnostics.differences([machine for machine, _ in ranks]):
        _add(result, finding)
    for finding in launch_faults(diagnostics.rank_infos(ranks), needs_network):
        _add(result, finding)
    explained = any(finding["severity"] == "error" for finding in result["findings"])
    if fabrics and result["transport"] != "nvshmem" and not explained:
        problem, _, remedy = result["reason"].partition(". ")
        _add(result, Finding("error", problem, f"{remedy or 'Give every rank a GPU'}."))
    return result


def _exchange(on_gpu: bool) -> Report:
    """A round trip with identity experts, whose weights add up to 1."""
    group, (tokens, hidden) = Group(None), (1024, 7168) if on_gpu else (256, 256)
    experts = min(_TOP_K * group.size, 4096)
    sizes = {"num_experts": experts, "hidden": hidden, "top_k": _TOP_K, "max_tokens": tokens}
    options: dict[str, Any] = sizes | {"device": "cuda" if on_gpu else "cpu", "timeout": 120}
    with Dispatcher(**options) as ep:
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=ep.device)
        scores, ids = torch.randn(tokens, experts, device=ep.device).topk(_TOP_K)
        weights = scores.softmax(1)
        batch = ep.dispatch(x, ids, weights)
        error = (ep.combine(batch.tokens, batch.plan) - x).float().norm() / x.float().norm()
        dispatch = seconds(ep, lambda: ep.dispatch(x, ids, weights))
        combine = seconds(ep, lambda: ep.combine(batch.tokens, batch.plan))
    outcomes = group.gather((bool(error < 0.01), dispatch, combine))
    right, dispatches, combines = zip(*outcomes, strict=True)
    return {
        "transport": ep.transport,
        "ranks": group.size,
        "tokens": tokens,
        "hidden": hidden,
        "wrong_ranks": [rank for rank in range(group.size) if not right[rank]],
        "dispatch_us": round(max(dispatches) * 1e6),
        "combine_us": round(max(combines) * 1e6),
    }


def _on_rank(machine: Machine, gpu: int) -> Report:
    ranks = Group(None).gather((machine._replace(process=read_process()), gpu))
    result = report(ranks)
    remedy = "Mend the other findings, then run again with NVSHMEM_DEBUG=INFO."
    try:
        exchange = result["exchange"] = _exchange(all(machine.gpus for machine, _ in ranks))
    except Exception as error:
        problem = f"the exchange failed on rank {dist.get_rank()}: {error}"
        _add(result, Finding("error", problem, remedy))
        return result
    if exchange["wrong_ranks"]:
        _add(result, Finding("error", f"ranks {exchange['wrong_ranks']} got wrong sums", remedy))
    if exchange["transport"] != result["transport"]:
        problem = f"the exchange used the {exchange['transport']} transport; the log says why"
        _add(result, Finding("error", problem, remedy))
    return result


def _counted(texts: Iterator[str]) -> str:
    return "; ".join(f"{count} x {text}" for text, count in Counter(texts).items()) or "none"


def _facts(machine: Report) -> tuple[tuple[str, str], ...]:
    gpus, host, network = machine["gpus"], machine["host"], machine["network"]
    models = (
        f"{gpu['name']}, sm_{gpu['arch']}, {gpu['sms']} SMs, "
        f"{'unknown' if gpu['nvlinks'] is None else gpu['nvlinks']} NVLinks"
        for gpu in gpus
    )
    pairs, lacking = len(gpus) * (len(gpus) - 1), sum(len(gpu["no_access"]) for gpu in gpus)
    ports: dict[str, list[str]] = {}
    for port in host["ports"]:
        kind = f"{port['link_layer']}, {port['rate']}, {port['state']}"
        ports.setdefault(kind, []).append(f"{port['device']}:{port['number']}")
    switches = {
        "DMA-BUF": any(gpu["dmabuf"] for gpu in gpus),
        "nvidia_peermem": host["peer_memory"],
        "PeerMappingOverride": host["gpu_doorbells"],
        "GDRCopy": host["gdrcopy"],
    }
    doorbells = f", with {network['doorbells'].upper()} doorbells" if network["doorbells"] else ""
    return (
        ("versions", ", ".join(f"{name} {v or 'none'}" for name, v in machine["versions"].items())),
        ("compiler", machine["compiler"] or "none"),
        ("GPUs", _counted(models)),
        ("peer access", f"{pairs - lacking} of {pairs} pairs"),
        ("NICs", "; ".join(f"{' '.join(n)} ({kind})" for kind, n in ports.items()) or "none"),
        ("GPUDirect", ", ".join(f"{n} {'yes' if on else 'no'}" for n, on in switches.items())),
        ("RDMA writes", _counted(f"ordered for {ORDERINGS[gpu['rdma_ordering']]}" for gpu in gpus)),
        ("libraries", ", ".join(host["libraries"]) or "none for RDMA"),
        ("network", f"{network['kind'] or 'none'}{doorbells}"),
    )


def lines(result: Report) -> Iterator[str]:
    def row(label: str, text: str) -> str:
        return textwrap.fill(text, 100, initial_indent=f"{label:<15}", subsequent_indent=" " * 15)

    alike: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for machine in result["machines"]:
        alike.setdefault(_facts(machine), []).append(machine["name"])
    for facts, names in alike.items():
        yield row("hosts", " ".join(names))
        yield from (row(f"  {name}", text) for name, text in facts)
    yield row("transport", f"{result['transport']}: {result['reason']}")
    if exchange := result.get("exchange"):
        text = (
            "dispatch {dispatch_us} us, combine {combine_us} us ({ranks} ranks over {transport}, "
            "{tokens} tokens of {hidden} channels)"
        )
        yield row("exchange", text.format(**exchange))
    for finding in result["findings"]:
        some = 0 < len(finding["hosts"]) < len(result["machines"])
        hosts = f" On {', '.join(finding['hosts'])}." if some else ""
        yield ""
        yield row(finding["severity"], f"{finding['problem']}.{hosts}")
        yield row("  remedy", finding["remedy"])
    if not result["findings"]:
        yield "\nNo problems found."
