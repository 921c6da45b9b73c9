"""Inspect and convert checkpoints with FP8 state, without a GPU, a model or a process group."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path

from ..format.state import ExtraStateError
from .checkpoint import CommandError
from .convert import FORMATS, STATES, Options, convert
from .readers import open_checkpoint
from .report import as_text, escape, inspect

_PATH = "a DCP folder, a torch.save or safetensors file, or a trainer's checkpoint folder"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="te-checkpoint", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")

    summary = "list each module's FP8 state, what is wrong with it, and how to load it"
    command = commands.add_parser(
        "inspect",
        help=summary,
        description=summary,
        epilog=(
            "Exit status: 0 if all state was read, 1 if some was not, 2 if PATH is no checkpoint."
        ),
    )
    command.add_argument("path", type=Path, metavar="PATH", help=_PATH)
    command.add_argument("--json", action="store_true", help="print JSON for scripts")

    summary = "write a checkpoint anew, in another format or with other FP8 state"
    command = commands.add_parser(
        "convert",
        help=summary,
        description=summary,
        epilog="Exit status: 0 if DESTINATION was written, 2 if not, 130 if interrupted.",
    )
    command.add_argument("source", type=Path, metavar="SOURCE", help=_PATH)
    command.add_argument("destination", type=Path, metavar="DESTINATION", help="must not exist")
    command.add_argument(
        "--state",
        choices=STATES,
        default="present",
        help=(
            "present: the form that needs no pickle (default). stock: the form that stock"
            " Transformer Engine loads. drop: no FP8 state, and FP8 weights dequantized"
        ),
    )
    command.add_argument(
        "--format",
        choices=FORMATS,
        help=(
            "pretrained is a folder for from_pretrained. By default, the suffix of DESTINATION"
            " decides (.pt, .pth, .bin, .ckpt, .safetensors), or else the format of SOURCE"
        ),
    )
    command.add_argument(
        "--only", metavar="PREFIX", help="keep only what is under this key, such as model"
    )
    command.add_argument(
        "--rank", type=int, metavar="N", help="where ranks differ, keep this one's values"
    )
    command.add_argument(
        "--tp-rank", type=int, metavar="N", help="keep this tensor-parallel rank's shards"
    )
    command.add_argument("--quiet", action="store_true", help="show no progress")
    return parser


def main(arguments: list[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    path, status = options.get("path") or options["source"], 0
    try:
        if options.pop("command") == "convert":
            text = "\n".join(map(escape, convert(Options(**options))))
        else:
            report = inspect(open_checkpoint(path), path)
            status = int(any(module.error for module in report.modules))
            if options["json"]:
                text = json.dumps(dataclasses.asdict(report), indent=2, allow_nan=False)
            else:
                text = as_text(report)
    except (CommandError, ExtraStateError, OSError) as error:
        where = f"{path} cannot be read: " if isinstance(error, ExtraStateError) else ""
        print(escape(f"te-checkpoint: {where}{error}"), file=sys.stderr)
        return 2
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # A reader such as head has had enough. Python flushes once more when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status
