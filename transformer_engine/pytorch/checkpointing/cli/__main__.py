"""Run a command, print its result or one line on what went wrong, and give the exit status."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
from typing import Any

from ..format.state import ExtraStateError
from .arguments import parse_arguments
from .convert.command import convert
from .convert.options import ConvertOptions
from .errors import CommandError, is_out_of_memory
from .files.readers import open_checkpoint
from .progress import Progress
from .reports.diff import DiffOptions, diff
from .reports.module_view import view_module
from .reports.summary import summarize
from .reports.text import escape
from .reports.verify import verify

_FAILED = 2
_OUT_OF_MEMORY = (
    "out of memory. Nothing was written. convert needs room for about three times the largest"
    " tensor: raise the job's memory limit, or use a larger machine."
)


def main(arguments: list[str] | None = None) -> int:
    """Run te-checkpoint with these arguments, or with the process's. Returns the exit status."""
    try:
        lines, status = _run(parse_arguments(arguments))
    except (CommandError, ExtraStateError, MemoryError, OSError, RuntimeError) as error:
        is_expected = isinstance(error, (CommandError, ExtraStateError, OSError))
        if not (is_expected or is_out_of_memory(error)):
            raise
        message = _OUT_OF_MEMORY if is_out_of_memory(error) else str(error)
        print(escape(f"te-checkpoint: {message}"), file=sys.stderr)
        return _FAILED
    _print("\n".join(lines))
    return status


def _run(options: argparse.Namespace) -> tuple[list[str], int]:
    """The lines to print, and the exit status."""
    if options.command == "convert":
        sentences = convert(_fields(ConvertOptions, options), Progress(options.quiet))
        return [escape(sentence) for sentence in sentences], 0
    report: Any
    if options.command == "verify":
        report = verify(options.path, Progress(options.quiet))
    elif options.command == "diff":
        report = diff(_fields(DiffOptions, options), Progress(options.quiet))
    elif options.command == "doctor":
        raise CommandError("run doctor as te-checkpoint doctor.")
    elif options.module is None:
        report = summarize(open_checkpoint(options.path), options.path)
    else:
        report = view_module(open_checkpoint(options.path), options.path, options.module)
    if options.json:
        lines = [json.dumps(dataclasses.asdict(report), indent=2, allow_nan=False)]
    elif options.command == "diff":
        lines = report.lines(show_all=options.all)
    else:
        lines = report.lines()
    return lines, report.exit_status()


def _fields(kind: type, options: argparse.Namespace) -> Any:
    """A dataclass of options, filled from the command line."""
    return kind(**{field.name: getattr(options, field.name) for field in dataclasses.fields(kind)})


def _print(text: str) -> None:
    # A terminal may lack the characters of a name or of a plot.
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:
        # A reader such as head has had enough. Python flushes once more when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
