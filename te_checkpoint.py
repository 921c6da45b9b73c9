"""Start the te-checkpoint command without loading Transformer Engine's compiled libraries.

They take seconds to load, and the commands that work on checkpoints call none of them.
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
    """Run the command that `sys.argv` gives, and return its exit status."""
    # A scheduler's time limit and a closed terminal get the clean-up that Ctrl-C gets.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        if sys.argv[1:2] == ["doctor"]:
            import te_doctor

            # A reader such as `head` may stop early, which is no reason for a traceback.
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            return te_doctor.main(sys.argv[2:])
        return _run_checkpoint_command()
    except KeyboardInterrupt:
        print("te-checkpoint: interrupted.", file=sys.stderr)
        return 130


def _run_checkpoint_command() -> int:
    """After this, the process cannot import the whole package."""
    for name in _PACKAGES:
        spec = importlib.util.find_spec(name)
        if spec is None:
            sys.exit(f"te-checkpoint: {name} is missing. For the fix, run: te-checkpoint doctor")
        sys.modules[name] = importlib.util.module_from_spec(spec)

    from transformer_engine.pytorch.checkpointing.cli.__main__ import main as command

    return command()


if __name__ == "__main__":
    sys.exit(main())
