"""Turn the fork into a branch of your git checkout of NVIDIA/TransformerEngine.

The commits start from the checkout's HEAD, and carry the sign-off of your git identity.
"""

import argparse
import itertools
import shlex
import subprocess
import sys
from pathlib import Path

from .editing import Edit, apply_all
from .errors import BuildError
from .pin import ROOT
from .upstream.description import describe
from .upstream.series import SERIES

DOCS_PAGE = "docs/features/checkpointing.rst"
TEMPLATE = ".github/PULL_REQUEST_TEMPLATE.md"
# New files take their licence header from this one.
HEADER_SOURCE = "transformer_engine/pytorch/module/base.py"

Tree = dict[str, bytes]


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
    if git(checkout, "branch", "--list", branch):
        raise BuildError(f"The branch {branch} exists. Delete it, or name another with --branch.")


def identity(checkout: Path) -> str:
    advice = "Upstream needs your sign-off. Set user.name and user.email with git config."
    ident = git(
        checkout, "-c", "user.useConfigOnly=true", "var", "GIT_COMMITTER_IDENT", advice=advice
    )
    return ident[: ident.rindex(">") + 1]


def our_files(paths: list[str]) -> Tree:
    found = [ROOT / path for path in paths]
    found += [file for folder in found for file in folder.rglob("*")]
    files = [file for file in found if not file.is_dir() and "__pycache__" not in file.parts]
    return {file.relative_to(ROOT).as_posix(): file.read_bytes() for file in files}


def plan_trees(checkout: Path) -> list[Tree]:
    """Every file that the series has touched, as it stands after each commit."""

    def read(name: str) -> str:
        return (checkout / name).read_text(encoding="utf-8")

    def applicable(edits: list[Edit]) -> list[Edit]:
        # A checkout of the package alone has no tests, qa scripts or docs to edit.
        return [edit for edit in edits if (checkout / edit.file.partition("/")[0]).is_dir()]

    comment = list(itertools.takewhile(lambda s: s[:1] == "#", read(HEADER_SOURCE).splitlines()))
    header = "\n".join([*comment, "", ""]).encode()
    page = "\n".join(["..", *(f"   {line[1:]}".rstrip() for line in comment), "", ""])
    all_edits = [edit for commit in SERIES for edit in commit.edits]
    # A dry run of the whole series, so that one report lists the failures of every commit.
    apply_all(applicable(all_edits), read)
    for edit in all_edits:
        if not applicable([edit]):
            print(f"Left out, as the checkout has no such folder: {edit}", file=sys.stderr)

    trees = []
    for count, commit in enumerate(SERIES, start=1):
        ours = our_files([path for done in SERIES[:count] for path in done.paths])
        if taken := [name for name in [*ours, DOCS_PAGE] if (checkout / name).exists()]:
            raise BuildError(f"The checkout has {taken[0]} already. Start from upstream's main.")
        later = [edit for coming in SERIES[count:] for edit in coming.until_then]
        for name, text in apply_all(later, lambda name: (ROOT / name).read_text("utf-8")).items():
            ours[name] = text.rstrip().encode() + b"\n"
        tree = {name: header * name.endswith(".py") + content for name, content in ours.items()}
        edits = applicable([edit for done in SERIES[:count] for edit in done.edits])
        tree.update((name, text.encode()) for name, text in apply_all(edits, read).items())
        page += (ROOT / "build_tools/upstream" / commit.docs).read_text(encoding="utf-8")
        trees.append({**tree, DOCS_PAGE: page.encode()})
    return trees


def commit_trees(checkout: Path, branch: str, trees: list[Tree], signer: str) -> None:
    """git fast-import makes the branch only if all of its commits succeed."""

    def data(content: bytes) -> bytes:
        return b"data %d\n%s\n" % (len(content), content)

    listing = git(checkout, "ls-tree", "-r", "HEAD").splitlines()
    modes = {line.partition("\t")[2]: line.split()[0] for line in listing}
    stream, parent = b"", f"from {git(checkout, 'rev-parse', 'HEAD')}\n"
    for commit, tree in zip(SERIES, trees, strict=True):
        message = f"{commit.subject}\n\n{commit.body}\n\nSigned-off-by: {signer}\n"
        stream += f"commit refs/heads/{branch}\ncommitter {signer} now\n".encode()
        stream += data(message.encode()) + parent.encode()
        for name, content in tree.items():
            stream += f"M {modes.get(name, '100644')} inline {name}\n".encode() + data(content)
        parent = ""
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
        template = checkout / TEMPLATE
        text = describe(template.read_text(encoding="utf-8") if template.exists() else None)
        commit_trees(checkout, branch, trees, signer)
        git(checkout, "switch", "--quiet", branch)
        description = checkout / git(checkout, "rev-parse", "--git-path", "PULL_REQUEST.md")
    except BuildError as error:
        sys.exit(str(error))
    description.write_text(text, encoding="utf-8")
    print(f"{checkout} is on the new branch {branch}, signed off by {signer}:\n")
    print(git(checkout, "log", "--reverse", "--oneline", f"-{len(SERIES)}"))
    print("\nRead it, tick the checklist in the description, push the branch, and run there:\n")
    command = ["gh", "pr", "create", "--title", SERIES[0].subject, "--body-file", str(description)]
    print(shlex.join(command))


if __name__ == "__main__":
    main()
