"""Lightning saves only rank 0's state, so a callback gathers the experts' for it.

Every Lightning `Trainer` gets that callback through an entry point. It does nothing for a model
without sharded experts.
"""

import sys
from functools import partial
from importlib import import_module
from typing import Any


class _WholeCheckpoints:
    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Every rank comes here. `load_state_dict` takes the result, on any number of ranks."""
        if "moe_comm.nn.sharding" not in sys.modules:  # It takes seconds to import.
            return
        from moe_comm.nn.sharding import sharded_experts
        from moe_comm.nn.state_dict import gathered, require_every_rank

        # Its other strategies shard the model themselves, and save it accordingly.
        if not sharded_experts(module) or "DDP" not in type(trainer.strategy).__name__:
            return
        require_every_rank("save_checkpoint")
        checkpoint["state_dict"] = gathered(checkpoint["state_dict"])
        for saved in checkpoint.get("optimizer_states", ()):
            saved["state"] = {index: gathered(entry) for index, entry in saved["state"].items()}


def _callback(package: str) -> Any:
    """Lightning takes one callback in place of a list, and pickles it for `ddp_spawn`."""
    bases = _WholeCheckpoints, import_module(package).Callback
    return type("WholeCheckpoints", bases, {"__reduce__": lambda _: (_callback, (package,))})()


lightning = partial(_callback, "lightning.pytorch")
pytorch_lightning = partial(_callback, "pytorch_lightning")
