"""`moe-comm consolidate`: rewrites a Trainer's or Accelerate's checkpoint to need no moe_comm."""

import argparse
from pathlib import Path
from typing import Any


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "consolidate",
        help="put the experts' optimizer state into a checkpoint's own optimizer file",
        description="Lets a plain Trainer or Accelerator resume a checkpoint of sharded experts.",
    )
    parser.add_argument("folder", type=Path, help="such as output/checkpoint-500")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from moe_comm.nn.hf.optimizer_state import consolidate  # It takes seconds to import.

    for file in consolidate(options.folder):
        print(f"{file} now has all experts' state")
    return 0
