"""Start the te-checkpoint command without loading Transformer Engine's compiled libraries.

They need a GPU driver and take seconds to load, and the command calls none of them.
"""

import importlib.util
import signal
import sys
import types
from pathlib import Path

# Their __init__.py files load the libraries, so each gets an empty package in its place.
_PACKAGES = (
    "transformer_engine",
    "transformer_engine.common",
    "transformer_engine.pytorch",
    "transformer_engine.pytorch.checkpointing",
)


def main() -> int:
    """Run the command. The process cannot import the whole package afterwards."""
    spec = importlib.util.find_spec(_PACKAGES[0])
    if spec is None or spec.origin is None:
        sys.exit("te-checkpoint: transformer_engine is not installed. Install it again.")
    site = Path(spec.origin).parents[1]
    for name in _PACKAGES:
        package = sys.modules[name] = types.ModuleType(name)
        package.__path__ = [str(site.joinpath(*name.split(".")))]
    # A scheduler's time limit and a closed terminal get the clean-up that Ctrl-C gets.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        from transformer_engine.pytorch.checkpointing.cli.__main__ import main as command

        return command()
    except KeyboardInterrupt:
        print("te-checkpoint: interrupted.", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())
