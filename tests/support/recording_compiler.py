"""A C++ compiler that records the commands which build the extension, and skips their work.

Any other command, such as CMake's checks, goes to the real compiler.
"""

import re
from pathlib import Path

# A shell starts many times quicker than Python, and upstream's build calls this for every source.
SCRIPT = r"""#!/bin/bash
case " $* " in
    *" -DTORCH_API_INCLUDE_EXTENSION_H "* | *" -ltorch "*) ;;
    *) exec c++ "$@" ;;
esac
start=${EPOCHREALTIME/[.,]/} record="$0.$$"
: >"$record.batch"
for word; do
    # The pause is long enough for parallel jobs to overlap.
    [[ $word == *.cxx ]] && cat "$word" >"$record.batch" && sleep 0.1
    [[ $previous == -o ]] && printf "not compiled" >"$word"
    previous=$word
done
printf '%s\n' "$start" "${EPOCHREALTIME/[.,]/}" "$@" >"$record.call"
"""


def install(folder: Path) -> Path:
    """Return the program to set CXX to."""
    folder.mkdir(parents=True)
    program = folder / "g++"
    program.write_text(SCRIPT)
    program.chmod(0o755)
    return program


def take_calls(program: Path) -> list[dict]:
    """The calls since the last time, in the order in which they started."""
    calls = []
    for file in program.parent.glob("*.call"):
        start, end, *arguments = file.read_text().splitlines()
        sources = [word for word in arguments if word.endswith(".cpp")]
        sources += re.findall(r'#include "(.*)"', file.with_suffix(".batch").read_text())
        times = {"start": int(start), "end": int(end)}
        calls.append({"arguments": arguments, "sources": sources, **times})
        file.unlink()
    return sorted(calls, key=lambda call: call["start"])
