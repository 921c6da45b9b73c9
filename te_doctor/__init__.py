"""`te-checkpoint doctor`, which checks an installation and says how to fix each problem.

It stands outside the transformer_engine package, as it must run where that does not import.
"""

import argparse
import textwrap
from collections.abc import Iterator, Sequence

from . import installation
from .findings import Finding, Status

DESCRIPTION = (
    "Check this installation: its versions, the fork's files, FP8 and fused attention. With a GPU,"
    " train, save and resume a tiny model. The exit status is 1 if there is a problem."
)


def main(arguments: Sequence[str]) -> int:
    """Print each finding as soon as it is known, and return the exit status."""
    parser = argparse.ArgumentParser(prog="te-checkpoint doctor", description=DESCRIPTION)
    parser.parse_args(arguments)
    statuses = []
    for finding in _examine():
        print(_format(finding), flush=True)
        statuses.append(finding.status)

    if Status.PROBLEM in statuses:
        print("\nApply the first fix, and run te-checkpoint doctor again.")
        return 1
    if Status.SKIPPED in statuses:
        print("\nNo problem was found, but not every check could run.")
    else:
        print("\nNo problem was found.")
    return 0


def _examine() -> Iterator[Finding]:
    for finding in installation.examine():
        yield finding
        # Each of these checks relies on the ones before it.
        if finding.status is Status.PROBLEM:
            return

    # This imports Transformer Engine, which is now known to work.
    from . import runtime

    yield from runtime.examine()


def _format(finding: Finding) -> str:
    heading = f"{finding.status.value:<9}{finding.subject:<17}"
    text = f"{finding.detail}\nFix: {finding.fix}" if finding.fix else finding.detail
    return heading + textwrap.indent(text, " " * len(heading)).lstrip()
