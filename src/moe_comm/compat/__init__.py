"""DeepEP's Python API over moe_comm. `install` is the only public name here."""

import importlib
import sys
from pathlib import Path

from moe_comm.errors import MoECommError

__all__ = ["install"]

# Holds `deep_ep` and `hybrid_ep_cpp`, and is on no search path until it is asked for.
FOLDER = Path(__file__).parent / "path"


def install() -> None:
    """Makes `import deep_ep` give moe_comm's adapter in this process. It may be called again."""
    loaded = sys.modules.get("deep_ep")
    if loaded is not None and not hasattr(loaded, "moe_comm"):
        raise MoECommError(
            f"deep_ep has been imported already, from {getattr(loaded, '__file__', loaded)}. Call "
            "moe_comm.compat.install() before that, or start the program with `moe-comm run`."
        )
    if sys.path[:1] != [str(FOLDER)]:
        sys.path.insert(0, str(FOLDER))
    importlib.import_module("deep_ep")
