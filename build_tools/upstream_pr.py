"""Make the pull requests for NVIDIA/TransformerEngine in your git clone of it.

Each is one commit on the clone's HEAD, on a branch of its own, signed off by your git identity.
The work tree and the current branch stay as they are.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from .editing import Edit, apply_all
from .errors import BuildError
from .upstream import BASE, ONE_LINE
from .upstream.extra_state import edits as extra_state
from .upstream.fp8_weights import edits as fp8_weights
from .upstream.old_pickles import edits as old_pickles

SOURCES = Path(__file__).with_name("upstream")
# By branch: the folder in SOURCES, and the edits.
PULL_REQUESTS = {
    "dcp-extra-state": ("extra_state", extra_state.EDITS),
    "dcp-fp8-weights": ("fp8_weights", fp8_weights.EDITS),
    "safe-extra-state-pickles": ("old_pickles", old_pickles.EDITS),
}


def git(clone: Path, *arguments: str, data: bytes = b"", advice: str = "") -> str:
    result = subprocess.run(["git", "-C", clone, *arguments], input=data, capture_output=True)
    if result.returncode:
        raise BuildError(advice or f"git {arguments[0]} failed: {result.stderr.decode().strip()}")
    return result.stdout.decode()


def changed_files(clone: Path, folder: str, edits: list[Edit]) -> dict[str, str]:
    """The text of each file that a pull request changes or adds."""

    def read(name: str) -> str:
        return git(clone, "show", f"HEAD:{name}", advice="the file is gone.")

    def read_edited(name: str) -> str:
        name = name.removesuffix(ONE_LINE)
        return files.get(name) or read(name)

    files = apply_all([edit for edit in edits if not edit.file.endswith(ONE_LINE)], read)
    by_line = apply_all([edit for edit in edits if edit.file.endswith(ONE_LINE)], read_edited)
    files.update({name.removesuffix(ONE_LINE): text for name, text in by_line.items()})

    licence_header = read(BASE).partition("\n\n")[0]
    for path in sorted((SOURCES / folder / "files").rglob("*.py")):
        name = path.relative_to(SOURCES / folder / "files").as_posix()
        if git(clone, "ls-tree", "HEAD", name):
            raise BuildError(f"{clone} has {name} already. Check out upstream's main.")
        files[name] = f"{licence_header}\n\n{path.read_text(encoding='utf-8')}"
    return files


def description(folder: str) -> tuple[str, str]:
    """The title and the body of a pull request."""
    text = (SOURCES / folder / "description.md").read_text(encoding="utf-8")
    title, _, body = text.partition("\n\n")
    return title, body


def make_branches(clone: Path) -> str:
    """Make every branch or none, and return who signed them off."""
    not_upstream = f"{clone} is not the top of a git clone of Transformer Engine."
    if not git(clone, "ls-tree", "HEAD", BASE, advice=not_upstream):
        raise BuildError(not_upstream)
    if taken := git(clone, "branch", "--format=%(refname:short)", "--list", *PULL_REQUESTS).split():
        raise BuildError(f"Rename or delete these branches first: {' '.join(taken)}")
    advice = "Upstream needs your sign-off. Set user.name and user.email with git config."
    ident = git(clone, "-c", "user.useConfigOnly=true", "var", "GIT_COMMITTER_IDENT", advice=advice)
    signer = ident[: ident.rindex(">") + 1]

    def data(text: str) -> str:
        return f"data {len(text.encode())}\n{text}\n"

    stream, head = "", git(clone, "rev-parse", "HEAD").strip()
    for branch, (folder, edits) in PULL_REQUESTS.items():
        title, body = description(folder)
        summary = body.partition("\n\n## ")[0]
        stream += f"commit refs/heads/{branch}\ncommitter {ident}"
        stream += data(f"{title}\n\n{summary}\n\nSigned-off-by: {signer}\n") + f"from {head}\n"
        for name, text in changed_files(clone, folder, edits).items():
            mode = git(clone, "ls-tree", "HEAD", name).partition(" ")[0] or "100644"
            stream += f"M {mode} inline {name}\n{data(text)}"
    git(clone, "fast-import", "--quiet", data=stream.encode())
    return signer


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m build_tools.upstream_pr", description=__doc__)
    parser.add_argument("clone", type=Path, metavar="CLONE")
    clone = parser.parse_args().clone.resolve()
    try:
        signer = make_branches(clone)
    except BuildError as error:
        sys.exit(str(error))
    print(f"The branches are signed off by {signer}. Read and push one, then run in {clone}:\n")
    for branch, (folder, _) in PULL_REQUESTS.items():
        title, body = description(folder)
        path = clone / git(clone, "rev-parse", "--git-path", f"{branch}.md").strip()
        path.write_text(body, encoding="utf-8")
        options = ["--title", title, "--body-file", str(path)]
        print(f"git switch {branch} && gh pr create {shlex.join(options)}")


if __name__ == "__main__":
    main()
