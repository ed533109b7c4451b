"""The `moe-comm` command."""

import argparse
import sys

import moe_comm
from moe_comm.cli import build, consolidate, demo, doctor, run, selftest


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="moe-comm", description=moe_comm.__doc__.splitlines()[0])
    parser.add_argument("--version", action="version", version=moe_comm.__version__)
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in demo, doctor, selftest, build, run, consolidate:
        command.add_to(commands)
    options = parser.parse_args(argv)
    try:
        return int(options.run(options))
    except moe_comm.MoECommError as error:
        print(f"moe-comm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
