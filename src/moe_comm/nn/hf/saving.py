"""`save_pretrained` for sharded experts. Rank 0 gathers and writes one layer's at a time."""

import inspect
import itertools
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from moe_comm import stored
from moe_comm.cluster.group import Group
from moe_comm.nn.hf import private_api
from moe_comm.nn.quantised import is_quantised
from moe_comm.nn.sharding import sharded_experts
from moe_comm.nn.state_dict import gathered, placeholder, require_every_rank

_WRITE_SECONDS = 3600.0  # For one layer's experts, or for all other weights.


def _state(model: Any, given: dict[str, Any] | None) -> tuple[dict[str, Any], dict[str, str]]:
    """The tensors to save, and the metadata for their files."""
    quantizer = getattr(model, "hf_quantizer", None)
    state, metadata = quantizer.get_state_dict_and_metadata(model) if quantizer else (None, {})
    if state is None:
        return model.state_dict() if given is None else given, metadata
    # MXFP4 weights are not parameters. The quantiser gives this rank's, as plain tensors.
    shardings, known = sharded_experts(model), model.state_dict()
    for key, value in state.items():
        if key not in known and (sharding := shardings.get(key.rpartition(".")[0])):
            state[key] = sharding.spread(value.contiguous())
    return state, metadata


class _Writer:
    """Rank 0's part. Files go to a folder of their own, so a failure spoils no earlier save."""

    def __init__(self, model: Any, options: dict[str, Any], metadata: dict[str, str]) -> None:
        self._model, self._options, self._metadata = model, options, metadata
        self._folder = Path(options["save_directory"])
        self._staging = self._folder / ".moe_comm_unfinished"
        self._files: list[Path] = []

    def write_dense(self, state: dict[str, Tensor]) -> None:
        """Transformers writes these, and the configs."""
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir(parents=True)
        model, changes = self._model, {"save_directory": self._staging, "is_main_process": True}
        with private_api.saving_only(model, state, self._metadata):
            type(model).save_pretrained(model, **self._options | changes | {"state_dict": state})
        self._files = sorted(self._staging.glob("*.safetensors"))

    def write_experts(self, state: dict[str, Tensor]) -> None:
        from safetensors.torch import save_file

        if self._options["save_original_format"]:
            state = private_api.in_original_format(self._model, state)
        self._files.append(path := self._staging / f"experts-{len(self._files)}")
        tensors = {key: value.contiguous() for key, value in state.items()}
        save_file(tensors, path, self._metadata | {"format": "pt"})

    def publish(self) -> None:
        """Puts the files beside any earlier ones, and only then replaces the index.

        Wherever it is killed, the folder therefore holds the old checkpoint or the new one.
        """
        from safetensors import safe_open

        suffix = f".{variant}" if (variant := self._options["variant"]) else ""
        pattern = re.compile(rf"model{re.escape(suffix)}(-\d+-of-\d+)?\.safetensors")
        old = {path.name for path in self._folder.iterdir() if pattern.fullmatch(path.name)}
        files, weight_map, size = len(self._files), {}, 0
        choices = (
            [
                f"model{suffix}-{n + 1:0{digits}d}-of-{files:0{digits}d}.safetensors"
                for n in range(files)
            ]
            for digits in itertools.count(5)
        )
        for path, name in zip(self._files, next(filter(old.isdisjoint, choices)), strict=True):
            with safe_open(path, "pt") as file:
                weight_map.update(dict.fromkeys(file.keys(), name))
            size += path.stat().st_size
            path.replace(self._folder / name)
        index = self._staging / f"model.safetensors.index{suffix}.json"
        contents = {"metadata": {"total_size": size}, "weight_map": weight_map}
        index.write_text(json.dumps(contents, indent=2))
        for path in sorted(self._staging.iterdir(), key=index.__ne__):
            path.replace(self._folder / path.name)
        for name in sorted(old, key=len):  # A single file would be loaded in place of the index.
            (self._folder / name).unlink()
        self._staging.rmdir()


@contextmanager
def with_whole_adapters(model: Any) -> Iterator[None]:
    """A scope in which PEFT finds the experts of `modules_to_save` whole, on rank 0.

    It is collective if there are any.
    """
    modules = [name for name in sharded_experts(model) if ".modules_to_save." in f".{name}."]
    if not modules or "state_dict" in vars(model):
        yield
        return
    require_every_rank("save_pretrained")
    state, prefixes = model.state_dict(), tuple(f"{name}." for name in modules)
    whole = gathered({key: value for key, value in state.items() if key.startswith(prefixes)})
    state = {key: placeholder(value) for key, value in state.items()} | whole
    with private_api.replaced(model, "state_dict", lambda *_, **__: state.copy()):
        yield


def save_adapters(own: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """PEFT's `save_pretrained`. If it saves sharded experts, every rank calls it."""
    within = "state_dict" in vars(model)
    with with_whole_adapters(model):
        if within or "state_dict" not in vars(model):
            return own(model, *args, **kwargs)
        world, write = Group(None, _WRITE_SECONDS), partial(own, model, *args, **kwargs)
        world.run_on_all(write if world.rank == 0 else lambda: None)
    return None


@stored.private
def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    """The model's own `save_pretrained`. Every rank calls it, and rank 0 writes."""
    own = type(model).save_pretrained
    call = inspect.signature(own).bind(model, *args, **kwargs)
    call.apply_defaults()
    _, *named = call.arguments.items()
    options = dict(named)
    options |= options.pop("kwargs", {})
    if private_api.saves_adapters(model):
        return save_adapters(own, model, *args, **kwargs)
    configs = model.config, model.config.get_text_config()
    described = any(hasattr(config, "quantization_config") for config in configs)
    if not described and any(map(is_quantised, model.modules())):
        raise ValueError(
            "this model's experts come from quantize_experts, so from_pretrained could not read "
            "them. Save moe_comm.full_state_dict(model), or call save_pretrained before that."
        )
    # The ranks meet first, since `state_dict` would raise a rank's fault on that rank alone.
    world = require_every_rank("save_pretrained") if options["state_dict"] is None else None
    state, metadata = _state(model, options["state_dict"])
    if not any(isinstance(value, DTensor) for value in state.values()):
        return own(model, *args, **kwargs)
    for name in "push_to_hub", "distributed_checkpoint":
        if options.get(name):
            raise ValueError(
                f"{name}=True is not supported with sharded experts. Leave it out. Then upload the "
                "folder from rank 0, or use torch.distributed.checkpoint."
            )
    world = world or require_every_rank("save_pretrained")
    writer = _Writer(model, options, metadata)
    world.timeout = _WRITE_SECONDS

    shardings, layers = sharded_experts(model), defaultdict[str, dict[str, Any]](dict)
    for key, value in state.items():
        layers[name if (name := key.rpartition(".")[0]) in shardings else ""][key] = value

    def write(step: Any, *parts: dict[str, Any]) -> None:
        action = partial(step, *map(gathered, parts))
        world.run_on_all(action if world.rank == 0 else lambda: None)

    write(writer.write_dense, layers.pop("", {}))
    for layer in layers.values():
        write(writer.write_experts, layer)
    write(writer.publish)
    return None
