"""Adapts the libraries that train Transformers models. They act as before on any other model."""

from functools import cache
from importlib.util import find_spec

from moe_comm.nn.hf import lora, training, trl


@cache
def _install_once() -> None:
    installers = {"accelerate": training.install, "peft": lora.install, "trl": trl.watch_trainers}
    for package, installer in installers.items():
        if find_spec(package) is not None:
            installer()


def install() -> None:
    _install_once()
    trl.install_if_imported()
