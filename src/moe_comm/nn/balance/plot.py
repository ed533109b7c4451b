"""A picture of the load by layer and rank."""

from collections.abc import Mapping
from typing import Any

import torch

from moe_comm.errors import MoECommError
from moe_comm.nn.balance.load import ExpertLoad


def plot_load(
    before: Mapping[str, ExpertLoad], after: Mapping[str, ExpertLoad] | None = None
) -> Any:
    """Returns a Matplotlib figure of results of `expert_load`: each rank's rows over the mean."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise MoECommError("plot_load needs Matplotlib. Install moe_comm's plots extra.") from None
    loads = {"Load": before} if after is None else {"Before": before, "After": after}
    for name, load in zip(("before", "after"), loads.values(), strict=False):
        values = load.values() if isinstance(load, Mapping) else ()
        if not values or not all(isinstance(value, ExpertLoad) for value in values):
            raise TypeError(f"{name}={load!r} is not understood. Pass a result of expert_load.")
    figure = Figure(figsize=(4.4 * len(loads) + 1, 1.3 + 0.35 * len(before)), layout="constrained")
    panels = figure.subplots(1, len(loads), sharey=True, squeeze=False)[0]
    for axes, (title, load) in zip(panels, loads.items(), strict=True):
        rows = torch.stack([layer.per_rank for layer in load.values()]).double()
        rows /= rows.mean(1, keepdim=True).clamp(min=1e-9)
        image = axes.imshow(rows.numpy(), "RdBu_r", aspect="auto", vmin=0, vmax=2)
        for layer, values in enumerate(rows.tolist() if rows.shape[1] <= 12 else ()):
            for rank, value in enumerate(values):
                axes.text(rank, layer, f"{value:.2f}", ha="center", va="center", size=8)
        axes.set(title=f"{title}: busiest rank {rows.max():.2f}", xlabel="rank")
        axes.set_yticks(range(len(load)), [*load])
    figure.colorbar(image, ax=panels, label="rows / mean")
    return figure
