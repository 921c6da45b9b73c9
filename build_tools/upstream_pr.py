"""Make the pull requests for NVIDIA/TransformerEngine in your git clone of it.

Each is one commit on a branch of its own, signed off by your git identity. The first builds on the
clone's HEAD, and the second on the first. The work tree and the current branch stay as they are.
"""

import argparse
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .errors import BuildError
from .upstream import BASE
from .upstream.pull_requests import PULL_REQUESTS, SOURCES, TEMPLATE, PullRequest


def _git(clone: Path, *arguments: str, data: bytes = b"", advice: str = "") -> str:
    result = subprocess.run(["git", "-C", clone, *arguments], input=data, capture_output=True)
    if result.returncode:
        raise BuildError(advice or f"git {arguments[0]} failed: {result.stderr.decode().strip()}")
    return result.stdout.decode()


def _read(clone: Path, name: str) -> str:
    return _git(clone, "show", f"HEAD:{name}", advice=f"{name} is gone.")


def _check_clone(clone: Path, pull_requests: Sequence[PullRequest]) -> None:
    not_upstream = f"{clone} is not the top of a git clone of Transformer Engine."
    if not _git(clone, "ls-tree", "HEAD", BASE, advice=not_upstream):
        raise BuildError(not_upstream)
    branches = [pull_request.branch for pull_request in pull_requests]
    taken = _git(clone, "branch", "--format=%(refname:short)", "--list", *branches).split()
    if taken:
        raise BuildError(f"Rename or delete these branches first: {' '.join(taken)}")
    for pull_request in pull_requests:
        for name in pull_request.new_files():
            if _git(clone, "ls-tree", "HEAD", name):
                raise BuildError(f"{clone} has {name} already. Check out upstream's main.")


def _data(text: str) -> str:
    """Text as `git fast-import` reads it."""
    return f"data {len(text.encode())}\n{text}\n"


def make_branches(clone: Path, pull_requests: Sequence[PullRequest]) -> str:
    """Make every branch or none, and return who signed them off.

    The description of each goes into `description_file(clone, branch)`.
    """
    _check_clone(clone, pull_requests)
    advice = "Upstream needs your sign-off. Set user.name and user.email with git config."
    ask_identity = ("-c", "user.useConfigOnly=true", "var", "GIT_COMMITTER_IDENT")
    identity_and_time = _git(clone, *ask_identity, advice=advice)
    signer = identity_and_time[: identity_and_time.rindex(">") + 1]

    commands = ""
    bodies = {}
    edited: dict[str, str] = {}
    parent = _git(clone, "rev-parse", "HEAD").strip()
    for pull_request in pull_requests:
        files = pull_request.changed_files(lambda name: edited.get(name) or _read(clone, name))
        edited.update(files)
        bodies[pull_request.branch] = pull_request.body(_read(clone, TEMPLATE))
        commands += f"commit refs/heads/{pull_request.branch}\ncommitter {identity_and_time}"
        commands += _data(f"{pull_request.commit_message()}\n\nSigned-off-by: {signer}\n")
        commands += f"from {parent}\n"
        for name, text in files.items():
            mode = _git(clone, "ls-tree", "HEAD", name).partition(" ")[0] or "100644"
            commands += f"M {mode} inline {name}\n{_data(text)}"
        parent = f"refs/heads/{pull_request.branch}"

    _git(clone, "fast-import", "--quiet", data=commands.encode())
    for branch, body in bodies.items():
        description_file(clone, branch).write_text(body, encoding="utf-8")
    return signer


def description_file(clone: Path, branch: str) -> Path:
    """Where a branch's description is written. It is inside `.git`, so that git ignores it."""
    return clone / _git(clone, "rev-parse", "--git-path", f"{branch}.md").strip()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m build_tools.upstream_pr", description=__doc__)
    parser.add_argument("clone", type=Path, metavar="CLONE")
    clone = parser.parse_args().clone.resolve()
    try:
        signer = make_branches(clone, PULL_REQUESTS)
    except BuildError as error:
        sys.exit(str(error))
    print(f"The branches are signed off by {signer}. First propose the design on the issue:\n")
    comment = shlex.quote(str(SOURCES / "extra_state/comment.md"))
    print(f"gh issue comment 1860 --repo NVIDIA/TransformerEngine --body-file {comment}\n")
    print(f"Then read and push a branch, and run in {clone}:\n")
    for pull_request in PULL_REQUESTS:
        body = description_file(clone, pull_request.branch)
        options = shlex.join(["--title", pull_request.title(), "--body-file", str(body)])
        print(f"git switch {pull_request.branch} && gh pr create {options}")


if __name__ == "__main__":
    main()
