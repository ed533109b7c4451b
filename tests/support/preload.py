"""What the server that forks the ranks imports once for all of them, where there is no GPU."""

import gc
import logging
from contextlib import suppress
from importlib import import_module

MODULES = (
    *("hypothesis", "pytest", "torch._dynamo", "torch._inductor.compile_fx"),
    *("torch.distributed.checkpoint", "torch.distributed.fsdp", "torch.distributed.tensor"),
    *("moe_comm", "moe_comm.reference_kernels", "peft", "transformers.trainer"),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("qwen3_moe", "gpt_oss")),
    "transformers.models.auto.modeling_auto",
)

logging.disable()
for name in MODULES:
    with suppress(ImportError):
        import_module(name)
logging.disable(logging.NOTSET)
gc.freeze()  # Otherwise each collection in a rank would go through all of them.
