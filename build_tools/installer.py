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

PIP_PROGRAM = re.compile(r"(-m)?pip[\d.]*|__pip-runner__\.py")
SHORT_NAMES = {"--index-url": ["-i"], "--find-links": ["-f"]}


@dataclass(frozen=True)
class SourceOptions:
    """The options of an installer that decide where packages come from."""

    with_value: list[str]
    flags: list[str]
    may_be_abbreviated: bool

    def select(self, words: list[str]) -> list[str]:
        """Return these options among a command's words, each spelled out as one word."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=self.may_be_abbreviated)
        for name in self.with_value:
            names = [name, *SHORT_NAMES.get(name, [])]
            parser.add_argument(*names, dest=name, action="append", nargs="?", default=[])
        for name in self.flags:
            parser.add_argument(name, dest=name, action="store_true")
        # Options may share a dash, as in -Ui URL.
        words = [re.sub(r"^-[UIqv]+(?=[if])", "-", word) for word in words]
        found = vars(parser.parse_known_args(words)[0])
        options = [f"{name}={value}" for name in self.with_value for value in found[name] if value]
        return options + [name for name in self.flags if found[name]]


PIP_OPTIONS = SourceOptions(
    with_value=(
        "--index-url --extra-index-url --find-links --trusted-host --proxy --cert --client-cert"
        " --keyring-provider --retries --resume-retries --timeout --cache-dir --uploaded-prior-to"
    ).split(),
    flags=["--no-index", "--no-cache-dir", "--no-proxy-env"],
    may_be_abbreviated=True,
)
UV_OPTIONS = SourceOptions(
    with_value=(
        "--index-url --extra-index-url --find-links --index --default-index --config-file --project"
    ).split(),
    flags=["--no-index", "--no-config", "--offline"],
    may_be_abbreviated=False,
)


@dataclass(frozen=True)
class Installer:
    """A running pip or uv.

    Attributes:
        uv: The path of uv, or None if pip is the installer.
        options: The options on its command line that decide where packages come from.
        folder: Its working directory, from which relative paths start.
    """

    uv: str | None
    options: list[str]
    folder: Path

    @classmethod
    def running(cls) -> "Installer":
        """Describe the installer that has started this build."""
        parent = Path(f"/proc/{os.getppid()}")
        try:
            command = os.fsdecode((parent / "cmdline").read_bytes()).split("\0")
            folder = (parent / "cwd").resolve(strict=True)
        except OSError:  # A container's first process has no parent.
            return cls.from_command([""], Path.cwd())
        return cls.from_command(command, folder)

    @classmethod
    def from_command(cls, command: list[str], folder: Path) -> "Installer":
        """Describe the installer that was started with these words, in this folder."""
        # uv sets UV for all that it starts, even for a pip under `uv run`.
        uv = os.getenv("UV") or None
        if Path(command[0]).name == "uv":
            return cls(uv, UV_OPTIONS.select(command[1:]), folder)
        for position, word in enumerate(command):
            if PIP_PROGRAM.fullmatch(Path(word).name):
                return cls(None, PIP_OPTIONS.select(command[position + 1 :]), folder)
        return cls(uv, [], Path.cwd())

    def uv_sources(self) -> str:
        """Return uv's indexes and folders of wheels, as lines of a requirements file for pip."""
        assert self.uv
        with tempfile.TemporaryDirectory() as scratch:
            # Without a file of ours, uv would write to the output-file in the user's settings.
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
    """Return the environment, with the settings of `pip install` added as PIP_ variables."""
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
    overriding = {name: text for name, text in os.environ.items() if text or name not in variables}
    return variables | overriding
