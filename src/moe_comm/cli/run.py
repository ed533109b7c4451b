"""`moe-comm run`: a command in which, and in whose children, `import deep_ep` gives the adapter."""

import argparse
import os
from typing import Any

from moe_comm.compat import FOLDER
from moe_comm.errors import MoECommError


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a command with moe_comm in place of DeepEP",
        description="Runs a command in which `import deep_ep` gives moe_comm's adapter.",
        usage="moe-comm run -- COMMAND [ARGUMENT ...]",
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        raise MoECommError("there is no command to run. Use: moe-comm run -- COMMAND")
    path = os.pathsep.join(filter(None, (str(FOLDER), os.environ.get("PYTHONPATH"))))
    # vLLM would demand NCCL's GIN, which the adapter does not use.
    defaults = {"EP_DISABLE_GIN": "1"}
    if any("deepep_low_latency" in word for word in words):
        defaults["VLLM_DEEPEP_BUFFER_SIZE_MB"] = "0"  # vLLM adds it to a size hint that is enough.
    try:
        # The command takes this process's place, and so its signals and its exit code.
        os.execvpe(words[0], words, {**defaults, **os.environ, "PYTHONPATH": path})
    except OSError as error:
        raise MoECommError(
            f"{words[0]!r} cannot be run: {error.strerror}. Check its name."
        ) from None
