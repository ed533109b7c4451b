"""Replay real routing through dispatch, experts and combine, and check the result."""

import argparse
import statistics
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moe_comm import Batch, Dispatcher, MoECommError
from moe_comm.cli import workload
from moe_comm.cli.launcher.launch import describe_hardware, run_ranks
from moe_comm.cli.workload import positive, seconds
from moe_comm.cluster.group import Group

_EXPERT_WIDTH = 32
_TOLERANCE = 0.01  # Of the result's norm. Rounding to bfloat16 accounts for about 0.003.


class _Report(NamedTuple):
    experts: range
    rows: int
    error: float
    dispatch: float
    combine: float


def add_to(commands: Any) -> None:
    parser = commands.add_parser("demo", help=__doc__, description=__doc__)
    parser.add_argument(
        "--ranks",
        type=positive,
        help="ranks to start: by default one for each GPU, 8 on a single GPU and 4 on the CPU; "
        "under torchrun or srun their ranks are used",
    )
    parser.add_argument("--tokens", type=positive, default=1024, help="for each rank (1024)")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="a GPU by default, if there is one"
    )
    parser.add_argument("--transport", choices=["auto", "nvshmem", "collective"], default="auto")
    parser.set_defaults(run=_main)


def _main(options: argparse.Namespace) -> int:
    gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    if options.device == "cuda" and not gpus:
        raise MoECommError("--device cuda needs a GPU, and PyTorch sees none. Use --device cpu.")
    ranks = options.ranks or {0: 4, 1: 8}.get(gpus, gpus)
    device = "cuda" if gpus else "cpu"
    outcome = run_ranks(ranks, gpus > 0, _run, options.tokens, device, options.transport)
    if isinstance(outcome, str):
        raise MoECommError(outcome)
    return 0 if outcome else 1


def _expert(number: int, rows: Tensor) -> Tensor:
    """A small MLP with random weights that follow from its number."""
    generator = torch.Generator().manual_seed(number)
    up, down = torch.randn(2, _EXPERT_WIDTH, workload.HIDDEN, generator=generator).to(rows.device)
    return F.silu(rows.float() @ up.T * workload.HIDDEN**-0.5) @ down


def _run_experts(batch: Batch, experts: range) -> Tensor:
    parts = zip(experts, batch.tokens.split(batch.counts.tolist()), strict=True)
    outputs = [_expert(number, rows) for number, rows in parts]
    return torch.cat(outputs).to(batch.tokens.dtype) if outputs else batch.tokens


def _single_process(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    terms = (
        (weights * (ids == number)).sum(1, keepdim=True) * _expert(number, x)
        for number in range(workload.EXPERTS)
    )
    return sum(terms, torch.zeros(x.shape, device=x.device))


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def _run(tokens: int, device: str, transport: Any) -> bool | str:
    """Whether the result is right, or else why the ranks could not start."""
    group = Group(None)
    _say(f"Starting {group.size} ranks.")
    try:
        ep = Dispatcher(
            num_experts=workload.EXPERTS,
            hidden=workload.HIDDEN,
            top_k=workload.TOP_K,
            max_tokens=tokens,
            device=device,
            transport=transport,
        )
    except (MoECommError, ValueError) as error:
        return str(error)
    with ep:
        _say(f"hardware:  {describe_hardware(ep.device)}\ntransport: {ep.transport}")
        _say(f"routing:   Granite 3.1 1B-A400M, top-8 of 32 experts, {tokens} tokens a rank\n")
        ids, weights = (part.to(ep.device) for part in workload.routing(group.rank, tokens))
        torch.manual_seed(group.rank)
        x = torch.randn(tokens, workload.HIDDEN, dtype=torch.bfloat16, device=ep.device)

        batch = ep.dispatch(x, ids, weights)
        y = _run_experts(batch, ep.local_experts)
        out = ep.combine(y, batch.plan)

        expected = _single_process(x, ids, weights)
        report = _Report(
            ep.local_experts,
            len(batch.tokens),
            float((out - expected).norm() / expected.norm()),
            seconds(ep, lambda: ep.dispatch(x, ids, weights)),
            seconds(ep, lambda: ep.combine(y, batch.plan)),
        )
    return _conclude(group.gather(report))


def _conclude(reports: list[_Report]) -> bool:
    mean = statistics.mean(report.rows for report in reports)
    _say("rank  experts     rows   load  dispatch ms  combine ms   error")
    for rank, (experts, rows, error, dispatch, combine) in enumerate(reports):
        held = f"{experts[0]}-{experts[-1]}" if experts else "none"
        _say(
            f"{rank:4}  {held:>7}  {rows:7}  {rows / mean:4.2f}x  {dispatch * 1e3:11.3f}  "
            f"{combine * 1e3:10.3f}  {error:6.4f}"
        )
    right = all(report.error < _TOLERANCE for report in reports)
    verdict = "OK: every rank matches" if right else "FAILED: some rank differs from"
    _say(f"\n{verdict} the single-process result (relative error, limit {_TOLERANCE}).")
    return right
