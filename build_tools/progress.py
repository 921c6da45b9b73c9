"""Tell the user what the build is waiting for."""

import contextlib
import sys


def say(message: str) -> None:
    """Show one line of progress."""
    line = f"transformer_engine: {message}"
    print(line, file=sys.stderr, flush=True)
    # pip hides a build's output unless it fails, so write to the terminal too, if there is one.
    if not sys.stderr.isatty():
        with contextlib.suppress(OSError), open("/dev/tty", "w", encoding="utf-8") as terminal:
            print(f"\r\x1b[K  {line}", file=terminal)
