"""Show the FP8 state in a checkpoint, without a GPU and without reading its weights."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path

from .checkpoint import Unreadable
from .readers import open_checkpoint
from .report import as_text, escape, inspect


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="te-checkpoint", description=__doc__)
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "inspect",
        help="list each module's FP8 state, what is wrong with it, and how to load it",
        description=__doc__,
        epilog=(
            "Exit status: 0 if all state was read, 1 if some was not, 2 if PATH is no checkpoint."
        ),
    )
    command.add_argument(
        "path",
        type=Path,
        metavar="PATH",
        help="a DCP folder, a torch.save or safetensors file, or a trainer's checkpoint folder",
    )
    command.add_argument("--json", action="store_true", help="print JSON for scripts")
    options = parser.parse_args(arguments)
    try:
        report = inspect(open_checkpoint(options.path))
    except (Unreadable, OSError) as error:
        print(escape(f"te-checkpoint: {error}"), file=sys.stderr)
        return 2
    text = json.dumps(report, indent=2, allow_nan=False) if options.json else as_text(report)
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # A reader such as head has had enough. Python flushes once more when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return int(any(module["error"] for module in report["modules"]))


if __name__ == "__main__":
    sys.exit(main())
