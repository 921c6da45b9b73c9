"""A C++ compiler that records the commands which build the extension, and skips their work.

Any other command, such as CMake's checks, goes to the real compiler.
"""

import json
import os
import re
import shlex
import sys
import time
from pathlib import Path


def install(folder: Path) -> Path:
    """Return the program to set CXX to."""
    folder.mkdir(parents=True)
    program = folder / "g++"
    command = shlex.join([sys.executable, "-S", __file__, str(folder)])
    program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    program.chmod(0o755)
    return program


def take_calls(program: Path) -> list[dict]:
    """The calls since the last time, in the order in which they started."""
    calls = []
    for file in program.parent.glob("*.json"):
        calls.append(json.loads(file.read_text()))
        file.unlink()
    return sorted(calls, key=lambda call: call["start"])


def main(folder: str, *arguments: str) -> None:
    if not {"-DTORCH_API_INCLUDE_EXTENSION_H", "-ltorch"} & set(arguments):
        os.execvp("c++", ["c++", *arguments])
    start, sources = time.time(), [word for word in arguments if word.endswith(".cpp")]
    for batch in [word for word in arguments if word.endswith(".cxx")]:
        sources += re.findall(r'#include "(.*)"', Path(batch).read_text())
        time.sleep(0.3)  # Long enough for parallel jobs to overlap.
    Path(arguments[arguments.index("-o") + 1]).write_text("not compiled")
    call = {"arguments": arguments, "sources": sources, "start": start, "end": time.time()}
    Path(folder, f"{os.getpid()}.json").write_text(json.dumps(call))


if __name__ == "__main__":
    main(*sys.argv[1:])
