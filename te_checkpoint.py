"""Start the te-checkpoint command without loading Transformer Engine's compiled libraries.

They need a GPU driver and take seconds to load, and the command calls none of them.
"""

import importlib.util
import signal
import sys

# Their __init__.py files load the libraries, so these packages are created and never run.
_PACKAGES = (
    "transformer_engine",
    "transformer_engine.common",
    "transformer_engine.pytorch",
    "transformer_engine.pytorch.checkpointing",
)


def main() -> int:
    """Run the command. The process cannot import the whole package afterwards."""
    for name in _PACKAGES:
        if (spec := importlib.util.find_spec(name)) is None:
            sys.exit(f"te-checkpoint: {name} is missing. Install the fork again.")
        sys.modules[name] = importlib.util.module_from_spec(spec)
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
