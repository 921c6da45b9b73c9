"""Turn the fork into a series of commits in your git checkout of NVIDIA/TransformerEngine.

The commits start from the checkout's HEAD, and carry the sign-off of your git identity. Each gets a
branch and the text of a pull request.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from .errors import BuildError
from .upstream.description import message, pull_request, subject
from .upstream.series import SERIES
from .upstream.trees import HEADER_SOURCE, Tree, plan_trees

TEMPLATE = ".github/PULL_REQUEST_TEMPLATE.md"
LABELS = [f"{number:02}-{commit.name}" for number, commit in enumerate(SERIES, start=1)]


def git(checkout: Path, *arguments: str, data: bytes = b"", advice: str = "") -> str:
    result = subprocess.run(
        ["git", "-C", str(checkout), *arguments], input=data, capture_output=True
    )
    if result.returncode:
        raise BuildError(advice or f"git {arguments[0]} failed: {result.stderr.decode().strip()}")
    return result.stdout.decode().strip()


def check_checkout(checkout: Path, branch: str) -> None:
    not_upstream = f"{checkout} is not the top of a git checkout of Transformer Engine."
    if git(checkout, "rev-parse", "--show-prefix", advice=not_upstream):
        raise BuildError(not_upstream)
    git(checkout, "cat-file", "-e", f"HEAD:{HEADER_SOURCE}", advice=not_upstream)
    if git(checkout, "status", "--porcelain"):
        raise BuildError(f"{checkout} has uncommitted changes. Commit or stash them first.")
    git(checkout, "check-ref-format", "--branch", branch)
    for name in [branch, *(f"{branch}-{label}" for label in LABELS)]:
        if git(checkout, "branch", "--list", name):
            raise BuildError(f"The branch {name} exists. Delete it, or name another with --branch.")


def identity(checkout: Path) -> str:
    advice = "Upstream needs your sign-off. Set user.name and user.email with git config."
    ident = git(
        checkout, "-c", "user.useConfigOnly=true", "var", "GIT_COMMITTER_IDENT", advice=advice
    )
    return ident[: ident.rindex(">") + 1]


def commit_trees(checkout: Path, branch: str, trees: list[Tree], signer: str) -> None:
    """git fast-import makes the branches only if all of the commits succeed."""

    def data(content: bytes) -> bytes:
        return b"data %d\n%s\n" % (len(content), content)

    listing = git(checkout, "ls-tree", "-r", "HEAD").splitlines()
    modes = {line.partition("\t")[2]: line.split()[0] for line in listing}
    stream, parent = b"", git(checkout, "rev-parse", "HEAD")
    for commit, label, tree in zip(SERIES, LABELS, trees, strict=True):
        reference = f"refs/heads/{branch}-{label}"
        stream += f"commit {reference}\ncommitter {signer} now\n".encode()
        stream += data(f"{message(commit)}\nSigned-off-by: {signer}\n".encode())
        stream += f"from {parent}\n".encode()
        for name, content in tree.items():
            stream += f"M {modes.get(name, '100644')} inline {name}\n".encode() + data(content)
        parent = reference
    stream += f"reset refs/heads/{branch}\nfrom {parent}\n".encode()
    git(checkout, "fast-import", "--quiet", "--date-format=now", data=stream)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m build_tools.upstream_pr", description=__doc__)
    parser.add_argument("checkout", type=Path, metavar="CHECKOUT")
    parser.add_argument("--branch", default="fp8-dcp-resume", help="default: %(default)s")
    options = parser.parse_args()
    checkout, branch = options.checkout.resolve(), options.branch
    try:
        check_checkout(checkout, branch)
        signer, trees = identity(checkout), plan_trees(checkout)
        path = checkout / TEMPLATE
        template = path.read_text(encoding="utf-8") if path.exists() else None
        commit_trees(checkout, branch, trees, signer)
        git(checkout, "switch", "--quiet", branch)
        first = checkout / git(checkout, "rev-parse", "--git-path", "PULL_REQUEST.md")
    except BuildError as error:
        sys.exit(str(error))
    paths = [first, *(first.with_name(f"PULL_REQUEST-{label}.md") for label in LABELS[1:])]
    for commit, path in zip(SERIES, paths, strict=True):
        path.write_text(pull_request(commit, template), encoding="utf-8")
    print(f"{checkout} is on the new branch {branch}, signed off by {signer}.")
    print("Each commit has a branch of its own too:\n")
    for commit, label in zip(SERIES, LABELS, strict=True):
        print(f"{branch}-{label}: {subject(commit)}")
    head = f"{branch}-{LABELS[0]}"
    print(f"\nRead the first, tick the checklist in {first}, push {head}, and run there:\n")
    print(
        shlex.join(["gh", "pr", "create", "--title", subject(SERIES[0]), "--body-file", str(first)])
    )
    print(f"\nThe other descriptions lie beside it, as {paths[1].name} and so on.")


if __name__ == "__main__":
    main()
