"""Draws the plots of the manual from the results of throughput.py, sweep.py and balance.py."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from moe_comm import ExpertLoad, plot_load

HERE = Path(__file__).parent
CALLS = {
    ("rank", "dispatch"): "Dispatch, BF16",
    ("rank", "dispatch fp8"): "Dispatch, FP8",
    ("rank", "combine"): "Combine",
    ("rank", "combine zero-copy"): "Zero-copy combine",
    ("expert", "round trip"): "Expert-layout round trip",
}
OURS, THEIRS = "#1f6feb", "#9aa4af"
KINDS = {"GEMMs": OURS, "Pull and push": "#e8863a", "Routing, pack and the owner's sum": THEIRS}


def _setting(run: dict[str, Any]) -> str:
    return f"{run['ranks']} ranks on {run['hardware']}"


def against_deep_ep(run: dict[str, Any]) -> Figure:
    first, *records = run["results"]
    records = [r for r in records if "deepep_us" in r]
    if not records:
        raise SystemExit("These results have no DeepEP column. Run throughput.py beside DeepEP.")
    records = [r for r in records if r["routing"] == records[0]["routing"]]
    budgets = list(dict.fromkeys(record["sms"] for record in records))
    figure = Figure(figsize=(4.6 * len(budgets), 3.2), layout="constrained")
    panels = figure.subplots(1, len(budgets), sharey=True, squeeze=False)[0]
    for axes, sms in zip(panels, budgets, strict=True):
        rows = [record for record in records if record["sms"] == sms]
        places = range(len(rows))
        for name, key, shift, color in (
            ("moe_comm", "us", -0.2, OURS),
            ("DeepEP", "deepep_us", 0.2, THEIRS),
        ):
            times = [row[key] / 1e3 for row in rows]
            bars = axes.barh([at + shift for at in places], times, 0.4, color=color, label=name)
            if key == "us":
                axes.bar_label(bars, [f"{row['speedup']:.2f}x" for row in rows], padding=3)
        axes.set_yticks(places, [CALLS[row["layout"], row["call"]] for row in rows])
        axes.set(title=f"{sms} SMs a rank", xlabel="ms a call", ylim=(len(rows) - 0.5, -0.5))
    panels[-1].legend(frameon=False)
    figure.suptitle(f"{first['tokens']:,} tokens, hidden {first['hidden']:,}; {_setting(run)}")
    return figure


def over_sizes(run: dict[str, Any]) -> Figure:
    records = run["results"][1:]
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for hidden in dict.fromkeys(record["hidden"] for record in records):
        points = [(r["tokens"], r["us"]) for r in records if r["hidden"] == hidden]
        axes.loglog(*zip(*points, strict=True), marker=".", label=f"hidden {hidden:,}")
    axes.set(title=_setting(run), xlabel="tokens a rank", ylabel="µs a round trip")
    axes.legend(frameon=False)
    return figure


def by_layer_and_rank(run: dict[str, Any]) -> Figure:
    def loads(when: str) -> dict[str, ExpertLoad]:
        timed = (record for record in run["results"] if record.get("batch") == 0)
        rows = {f"layer {record['layer']}": torch.tensor(record[when]) for record in timed}
        return {name: ExpertLoad(torch.empty(0), per_rank, 0) for name, per_rank in rows.items()}

    return plot_load(loads("before"), loads("after"))


def timeline(run: dict[str, Any]) -> Figure:
    """A forward pass, without waves and with them.

    It is the longest on the fastest link, since the profiler would slow the host of a short one.
    """
    forward = (record for record in run["results"] if "timelines" in record)
    record = max(forward, key=lambda r: (r["gb_per_s"], r["waves_us"]))
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    axes, (in_turn, waves) = figure.subplots(), record["timelines"]
    lanes = {
        "Without waves": (in_turn, 0),
        "With waves": (waves, 0),
        "Their second stream": (waves, 1),
    }
    for place, (kernels, stream) in enumerate(lanes.values()):
        ended = 0
        for (name, on, start, end), (before, *_) in zip(kernels, [("",), *kernels], strict=False):
            if on == stream and end > (start := max(start, ended)):
                kind = "GEMMs" if "gemm" in name else "Routing, pack and the owner's sum"
                moves = "tma" in name or name == "_pace" or (name, before) == ("_reduce", "_pace")
                kind = "Pull and push" if moves and end - start > 9 else kind
                axes.barh(
                    place, end - start, 0.6, start, color=KINDS[kind], edgecolor="white", lw=0.3
                )
                ended = end
    axes.set_yticks(range(3), [*lanes])
    title = (
        f"{record['shape']}, forward, one rank of 8 on a link paced at {record['gb_per_s']} GB/s"
    )
    axes.set(title=title, xlabel="µs, under the profiler", ylim=(2.5, -0.5))
    handles = [Patch(color=color, label=kind) for kind, color in KINDS.items()]
    figure.legend(handles=handles, frameon=False, loc="outside lower center", ncols=3)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--results", type=Path, default=HERE / "results", help="has the JSON")
    parser.add_argument("--out", type=Path, default=HERE.parent / "docs" / "plots", help="a folder")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    matplotlib.rcParams.update(
        {
            "axes.spines.top": False,
            "axes.spines.right": False,
            "svg.fonttype": "none",
            "svg.hashsalt": "moe_comm",  # The same results then give the same file.
        }
    )
    plots = {"throughput": against_deep_ep, "sweep": over_sizes, "balance": by_layer_and_rank}
    for name, draw in (plots | {"overlap": timeline}).items():
        figure = draw(json.loads((options.results / f"{name}.json").read_text()))
        figure.savefig(
            path := options.out / f"{name}.svg", metadata={"Date": None, "Creator": None}
        )
        print(path)


if __name__ == "__main__":
    main()
