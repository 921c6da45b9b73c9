"""Run te-checkpoint in this process."""

import contextlib
import io
import json

from transformer_engine.pytorch.checkpointing.cli.__main__ import main


def run(*arguments, status=0):
    """Returns what it printed, or its error."""
    with contextlib.redirect_stdout(out := io.StringIO()):
        with contextlib.redirect_stderr(err := io.StringIO()):
            assert main([*map(str, arguments)]) == status, err.getvalue()
    return (err if status == 2 else out).getvalue()


def inspect(path, *flags, status=0):
    text = run("inspect", path, *flags, status=status)
    return json.loads(text) if "--json" in flags else text


def verify(path, *flags, status=0):
    text = run("verify", path, "--quiet", *flags, status=status)
    return json.loads(text) if "--json" in flags else text


def diff(one, other, *flags, status=0):
    text = run("diff", one, other, "--quiet", *flags, status=status)
    return json.loads(text) if "--json" in flags else text


def convert(source, destination, *flags, status=0):
    return run("convert", source, destination, *flags, status=status)
