"""te-checkpoint as a process of its own, and as its page in the docs shows it."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from support.commands import run
from support.frozen_samples import DATA

ROOT = Path(__file__).parents[4]
PATH = os.pathsep.join([os.environ["PATH"], os.path.dirname(sys.executable)])


def start(*arguments, stderr=subprocess.PIPE, **variables):
    command, environment = ["te-checkpoint", *arguments], {**os.environ, "PATH": PATH, **variables}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True
    )


def test_it_loads_nothing_that_needs_a_driver_and_outlives_its_reader():
    with start("inspect", DATA / "stock-2.21/delayed/dcp", PYTHONPROFILEIMPORTTIME="1") as process:
        process.stdout.close()
        log = process.stderr.read()
    assert process.returncode == 0 and "BrokenPipeError" not in log
    imported = set(re.findall(r"\| +(\S+)$", log, re.MULTILINE))
    assert "transformer_engine.pytorch.checkpointing.format.stock_pickles" in imported
    slow = {"torch._dynamo", "torch.distributed.checkpoint"}
    assert not imported & {"transformer_engine", "transformer_engine_torch", *slow}


def test_a_time_limit_leaves_nothing(tmp_path):
    # Its progress goes to a full pipe, so it cannot end before the signal.
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    with contextlib.suppress(BlockingIOError):
        while os.write(write_end, b"\n" * 4096):
            pass
    os.set_blocking(write_end, True)
    with start("convert", DATA / "format-1/dcp", tmp_path / "new.pt", stderr=write_end) as process:
        os.close(write_end)
        while not any(tmp_path.glob("*/new.pt")) and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        with open(read_end) as log:
            assert log.read().endswith("interrupted.\n")
    assert process.returncode == 130 and os.listdir(tmp_path) == []


def test_the_commands_in_the_docs(tmp_path, monkeypatch):
    page = (ROOT / "docs/inspecting.md").read_text()
    # The later sections need a Llama or S3, and test_cli_export.py runs the export as shown.
    page = page.partition("## Export")[0]
    lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines()
    shutil.copytree(DATA / "stock-2.21/delayed/dcp", tmp_path / "step-5")
    shutil.copytree(DATA / "stock-2.21/delayed/dcp", tmp_path / "other-run/step-5")
    monkeypatch.chdir(tmp_path)
    printed = ""
    for program, *arguments in filter(None, (shlex.split(line, comments=True) for line in lines)):
        assert program == "te-checkpoint"
        printed += run(*arguments)
    # The last sample is of two runs that differ.
    *shown, _ = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    assert len(shown) == 2 and all(text in printed for text in shown)
    assert printed.count("Wrote ") == 3 and "is sound" in printed and "are equal" in printed
