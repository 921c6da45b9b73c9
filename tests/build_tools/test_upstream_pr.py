"""The pull request command, on a git repository made from the pinned wheel.

Set TE_UPSTREAM_CLONE to a clone of NVIDIA/TransformerEngine to try it on that too. What the
branches do is tested in tests/pytorch/checkpointing_gpu/test_upstream_branches.py.
"""

import dataclasses
import hashlib
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from build_tools import pin
from build_tools.errors import BuildError
from build_tools.upstream import BASE
from build_tools.upstream.line_edits import LineEdit
from build_tools.upstream.pull_requests import PULL_REQUESTS, TEMPLATE
from build_tools.upstream_pr import description_file, make_branches

BRANCHES = [pull_request.branch for pull_request in PULL_REQUESTS]
PARENTS = dict(zip(BRANCHES, ["main", *BRANCHES]))
SIGNER = "Test Suite <tests@example.com>"
L0 = "qa/L0_pytorch_unittest/test.sh"
L1 = "qa/L1_pytorch_distributed_unittest/test.sh"
# The wheel has no scripts or docs. These hold the names that the edits look for.
STAND_INS = {
    L0: "pytest_test_checkpoint.xml\n",
    L1: "pytest_test_torch_fsdp2.xml\n\npytest_test_cast_master_weights_to_fp8.xml\n",
    "docs/faq.rst": "FP8 checkpoint compatibility\n",
    "docs/api/pytorch.rst": "Data types\n",
    TEMPLATE: (
        "## Type of change\n\n- [ ] Bug fix\n- [ ] Breaking change\n\n"
        "# Checklist:\n\n- [ ] guidelines\n- [ ] added tests\n"
    ),
}
# Nothing can stand in for upstream's own tests, whose lines are found by their hashes.
FOR_THE_WHEEL = [
    dataclasses.replace(
        pull_request,
        edits=[edit for edit in pull_request.edits if not edit.file.startswith("tests/")],
    )
    for pull_request in PULL_REQUESTS
]


def git(clone, *arguments):
    return subprocess.check_output(["git", "-C", clone, *arguments], text=True).strip()


def set_identity(clone):
    git(clone, "config", "user.name", "Test Suite")
    git(clone, "config", "user.email", "tests@example.com")


def run_command(clone):
    command = [sys.executable, "-m", "build_tools.upstream_pr", clone]
    return subprocess.run(command, cwd=pin.ROOT, capture_output=True, text=True)


@pytest.fixture(scope="module", autouse=True)
def no_git_identity():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("GIT_") or name == "EMAIL"]:
            patch.delenv(name)
        patch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
        patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        yield


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upstream")
    with zipfile.ZipFile(pin.fetch_wheel()) as wheel:
        wheel.extractall(folder)
    for name, text in STAND_INS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    git(folder, "init", "--quiet", "--initial-branch=main")
    set_identity(folder)
    git(folder, "add", ".")
    git(folder, "commit", "--quiet", "--message=Upstream")
    assert make_branches(folder, FOR_THE_WHEEL) == SIGNER
    assert (git(folder, "branch", "--show-current"), git(folder, "status", "-s")) == ("main", "")
    return folder


@pytest.fixture
def clone(exported, tmp_path):
    """On main, with the other branches under origin/."""
    git(tmp_path, "clone", "--quiet", "--branch=main", exported, ".")
    shutil.copy(exported / ".git/config", tmp_path / ".git/config")
    return tmp_path


@pytest.mark.parametrize("branch", BRANCHES)
def test_a_branch_is_one_small_signed_commit_with_tests(branch, exported):
    log = git(exported, "log", "--format=%an <%ae>|%(trailers)", f"{PARENTS[branch]}..{branch}")
    assert log == f"{SIGNER}|Signed-off-by: {SIGNER}"
    assert "mode change" not in git(exported, "diff", "--summary", PARENTS[branch], branch)

    # git gives no number for a binary file, so this refuses one.
    rows = map(str.split, git(exported, "diff", "--numstat", PARENTS[branch], branch).splitlines())
    added = {name: int(lines) for lines, _, name in rows}
    assert 0 < sum(n for name, n in added.items() if name.startswith("transformer_engine/")) <= 450

    tests = [name for name in added if "/test_" in name]
    assert tests
    for name in tests:
        script = L1 if "/distributed/" in name else L0
        assert f"$TE_PATH/{name} " in git(exported, "show", f"{branch}:{script}")
    header = (exported / BASE).read_text().partition("\n\n")[0]
    for name in (name for name in added if name.endswith(".py")):
        text = git(exported, "show", f"{branch}:{name}")
        assert text.startswith(header) and compile(text, name, "exec")


@pytest.mark.parametrize("branch, is_breaking", [(BRANCHES[0], True), (BRANCHES[1], False)])
def test_a_description_follows_the_template(branch, is_breaking, exported):
    text = description_file(exported, branch).read_text()
    assert text.startswith("# Description\n\n")
    assert text.endswith("# Checklist:\n\n- [ ] guidelines\n- [x] added tests\n")
    assert ("- [x] Breaking change" in text) == is_breaking
    assert "\n## Changes\n" in text and " passed" in text.partition("\n## Tests\n")[2]


def test_the_command_on_a_real_clone(tmp_path):
    source = os.getenv("TE_UPSTREAM_CLONE")
    if not source:
        pytest.skip("TE_UPSTREAM_CLONE does not name a clone of NVIDIA/TransformerEngine")
    git(tmp_path, "clone", "--quiet", "--shared", source, ".")
    set_identity(tmp_path)
    result = run_command(tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(f"git switch {branch} && gh pr create" in result.stdout for branch in BRANCHES)
    workaround = ["grep", "--count", "TransformerEngine#1860"]
    assert git(tmp_path, *workaround, "HEAD", "--", "tests/pytorch/distributed/fsdp2_tests")
    with pytest.raises(subprocess.CalledProcessError):
        git(tmp_path, *workaround, BRANCHES[0], "--", "tests/pytorch/distributed/fsdp2_tests")


def test_a_line_edit_needs_exactly_its_lines():
    digest = hashlib.sha256(b"  b\n  c\n").hexdigest()[:12]
    edit = LineEdit("join b and c", "file", lines=2, digest=digest, text="bc", times=2)
    assert edit.apply("a\n  b\n  c\nd\n  b\n  c\n") == "a\n  bc\nd\n  bc\n"
    with pytest.raises(BuildError, match="join b and c.*has changed"):
        edit.apply("a\n  b\n  c\nd\n  b\n  C\n")


def change_a_target(clone):
    text = (clone / BASE).read_text()
    (clone / BASE).write_text(
        text.replace("def get_extra_state(self)", "def get_extra_state(self, /)")
    )
    git(clone, "commit", "--quiet", "--all", "--message=Later")


def remove_the_package(clone):
    git(clone, "rm", "--quiet", BASE)
    git(clone, "commit", "--quiet", "--message=Another project")


@pytest.mark.parametrize(
    "spoil, message",
    [
        (change_a_target, "its target has changed, and now has the hash"),
        (remove_the_package, "not the top of a git clone"),
        (lambda clone: git(clone, "branch", BRANCHES[-1]), f"branches first: {BRANCHES[-1]}"),
        (lambda clone: git(clone, "config", "--unset", "user.email"), "needs your sign-off"),
    ],
)
def test_a_refusal_makes_no_branch(spoil, message, clone):
    spoil(clone)
    before = git(clone, "for-each-ref")
    result = run_command(clone)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
    assert git(clone, "for-each-ref") == before
