"""The pip or uv that runs this build, and where it was told to find packages.

A build inherits its installer's environment, but not its options or its working directory.
Linux shows both under /proc.
"""

import argparse
import ast
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .errors import BuildError

PIP = re.compile(r"(-m)?pip[\d.]*|__pip-runner__\.py")
# The options that decide where packages come from: those with a value, and those without.
PIP_OPTIONS = (
    (
        "--index-url --extra-index-url --find-links --trusted-host --proxy --cert --client-cert"
        " --keyring-provider --retries --resume-retries --timeout --cache-dir --uploaded-prior-to"
    ),
    "--no-index --no-cache-dir --no-proxy-env",
)
UV_OPTIONS = (
    "--index-url --extra-index-url --find-links --index --default-index --config-file --project",
    "--no-index --no-config --offline",
)
SHORT = {"--index-url": ["-i"], "--find-links": ["-f"]}


@dataclass(frozen=True)
class Installer:
    """`uv` is uv's program if it is the installer. `options` are from the command line."""

    uv: str | None
    options: list[str]
    folder: Path

    @classmethod
    def running(cls) -> "Installer":
        parent = Path(f"/proc/{os.getppid()}")
        try:
            command = os.fsdecode((parent / "cmdline").read_bytes()).split("\0")
            folder = (parent / "cwd").resolve(strict=True)
        except OSError:  # A container's first process has no parent.
            command, folder = [""], Path.cwd()
        return cls.from_command(command, folder)

    @classmethod
    def from_command(cls, command: list[str], folder: Path) -> "Installer":
        # uv sets UV for all that it starts, even for a pip under `uv run`.
        uv = os.getenv("UV") or None
        if Path(command[0]).name == "uv":
            return cls(uv, _select(command[1:], *UV_OPTIONS, abbreviated=False), folder)
        for position, word in enumerate(command):
            if PIP.fullmatch(Path(word).name):
                options = _select(command[position + 1 :], *PIP_OPTIONS, abbreviated=True)
                return cls(None, options, folder)
        return cls(uv, [], Path.cwd())

    def uv_sources(self) -> str:
        """uv's indexes and folders of wheels, as lines of a requirements file for pip."""
        assert self.uv
        with tempfile.TemporaryDirectory() as scratch:
            # Named, or uv would write to the output-file in the user's settings.
            file = Path(scratch, "sources.txt")
            command = [self.uv, "pip", "compile", os.devnull, f"--output-file={file}"]
            command += ["--emit-index-url", "--emit-find-links", "--no-header", "--no-cache"]
            command += [f"--python={sys.executable}", *self.options]
            result = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
            if result.returncode != 0:
                raise BuildError(
                    f"uv could not list its indexes:\n{result.stderr}\nCorrect that setting, or"
                    " install with: python -m pip install --no-build-isolation ."
                )
            lines = file.read_text(encoding="utf-8")
        offline = os.getenv("UV_OFFLINE", "").lower() in ("1", "true", "yes", "on")
        if offline or "--offline" in self.options or "--index-url" not in lines:
            lines += "\n--no-index\n"
        # uv does not quote a path that has spaces.
        return re.sub(r"^(--\S+) (.+)$", r'\1 "\2"', lines, flags=re.MULTILINE)


def pip_install_environment() -> dict[str, str]:
    """The environment, with what `pip install` takes from pip's files added as PIP_ variables."""
    command = [sys.executable, "-m", "pip", "config", "list"]
    # PIP_QUIET would empty the list, and PIP_USER would cut it down to the user's own file.
    environment = {**os.environ, "PIP_QUIET": "0", "PIP_USER": "0"}
    listing = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    variables = {
        f"PIP_{name.upper().replace('-', '_')}": ast.literal_eval(value)
        for section in ("global", "install")
        for name, value in re.findall(rf"^{section}\.([\w-]+)=(.*)$", listing, re.MULTILINE)
    }
    # pip takes an empty variable for one that is not set.
    return variables | {k: v for k, v in os.environ.items() if v or k not in variables}


def _select(words: list[str], with_value: str, without: str, abbreviated: bool) -> list[str]:
    """The named options among a command's words, each spelled out as one word."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=abbreviated)
    for name in with_value.split():
        names = [name, *SHORT.get(name, [])]
        parser.add_argument(*names, dest=name, action="append", nargs="?", default=[])
    for name in without.split():
        parser.add_argument(name, dest=name, action="store_true")
    # Options may share a dash, as in -Ui URL.
    words = [re.sub(r"^-[UIqv]+(?=[if])", "-", word) for word in words]
    found = vars(parser.parse_known_args(words)[0])
    options = [f"{name}={value}" for name in with_value.split() for value in found[name] if value]
    return options + [name for name in without.split() if found[name]]
