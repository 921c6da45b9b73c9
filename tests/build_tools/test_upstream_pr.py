"""The pull request command, on a git repository made from the pinned wheel."""

import ast
import dataclasses
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from build_tools import assemble, editing, edits, pin, stock, upstream_pr
from build_tools.edits import upstream_repository
from build_tools.upstream import interim
from build_tools.upstream.description import subject
from build_tools.upstream.series import SERIES, SOURCE

BRANCHES = [f"fp8-dcp-resume-{label}" for label in upstream_pr.LABELS]
FSDP2_TESTS = upstream_repository.FSDP2_TESTS
BASE = "transformer_engine/pytorch/module/base.py"
SIGNER = "Test Suite <tests@example.com>"
# Ours, with the names that the edits look for.
STAND_INS = {
    FSDP2_TESTS: (
        "import shutil\n\n\ndef test_safetensors_fp32_export():\n    shutil.which('a')\n\n\n"
        "def test_dcp_output_parity(model):\n    model.load_state_dict({})\n"
    ),
    "qa/L0_pytorch_unittest/test.sh": "run pytest_test_checkpoint.xml\n",
    "qa/L1_pytorch_distributed_unittest/test.sh": "run pytest_test_torch_fsdp2.xml\n",
    "docs/index.rst": "   features/other_optimizations/index.rst\n",
    ".github/PULL_REQUEST_TEMPLATE.md": (
        "# Description\n\nFill me in.\n\n## Type\n\n- [ ] Bug fix\n- [ ] Other\n\n"
        "## Changes\n\nList me.\n\n# Checklist:\n\n- [ ] Read\n"
    ),
    ".gitignore": "*.dist-info\n*.so\nwheel_lib\n__pycache__\n",
}


def git(checkout, *arguments):
    return subprocess.check_output(["git", "-C", checkout, *arguments], text=True).strip()


def run_command(checkout):
    """Our stand-in for upstream's test file cannot have its hashes."""

    def unchecked(edit):
        return dataclasses.replace(edit, hashes=None) if edit.file == FSDP2_TESTS else edit

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(upstream_repository, "EDITS", [*map(unchecked, upstream_repository.EDITS)])
        patch.setattr(interim, "EDITS", [(unchecked(edit), end) for edit, end in interim.EDITS])
        patch.setattr(sys, "argv", ["upstream_pr", str(checkout)])
        upstream_pr.main()


@pytest.fixture(scope="module", autouse=True)
def no_git_identity():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("GIT_") or name == "EMAIL"]:
            patch.delenv(name)
        patch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
        patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        yield


def make_checkout(folder):
    stock.lay_out(folder)
    for name, text in STAND_INS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "config", "user.name", "Test Suite")
    git(folder, "config", "user.email", "tests@example.com")
    git(folder, "add", ".")
    git(folder, "commit", "--quiet", "--message=Upstream")
    return folder


@pytest.fixture
def checkout(tmp_path):
    return make_checkout(tmp_path)


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    run_command(folder := make_checkout(tmp_path_factory.mktemp("series")))
    return folder


def changes(series, branch):
    """For each file that a commit changes: the lines added and removed."""
    rows = git(series, "show", "--numstat", "--format=", branch).splitlines()
    # git gives no numbers for a binary file, so this refuses one.
    return {name: (int(added), int(removed)) for added, removed, name in map(str.split, rows)}


def test_each_commit_is_signed_off_on_a_branch_of_its_own(series):
    assert git(series, "status", "--porcelain") == ""
    log = git(series, "log", "--reverse", "--format=%s|%an <%ae>|%(trailers)", "main..")
    expected = [f"{subject(commit)}|{SIGNER}|Signed-off-by: {SIGNER}" for commit in SERIES]
    assert list(filter(None, log.splitlines())) == expected
    assert git(series, "rev-parse", *BRANCHES) == git(series, "rev-list", "--reverse", "main..")
    assert "mode change" not in git(series, "diff", "--summary", "main")


@pytest.mark.parametrize("branch", BRANCHES)
def test_a_commit_is_small_has_tests_and_docs_and_only_adds_to_our_files(branch, series):
    changed = changes(series, branch)
    added = sum(n for name, (n, _) in changed.items() if name.startswith("transformer_engine/"))
    assert 0 < added <= (300 if branch == BRANCHES[0] else 450)
    assert "docs/features/checkpointing.rst" in changed
    assert any(name.startswith("tests/pytorch/checkpointing/test_") for name in changed)
    assert [name for name, (_, gone) in changed.items() if "checkpointing" in name and gone] == []
    assert "Not yet covered: " in git(series, "show", "--no-patch", branch)


def test_a_commit_names_every_commit_whose_files_it_imports():
    needed, commit_of = {}, {}
    for commit in SERIES:
        needed[commit.name] = {commit.name}.union(*(needed[name] for name in commit.needs.split()))
        files = [pin.ROOT / name for name in [*commit.source_files(), *commit.test_files()]]
        commit_of.update(dict.fromkeys(files, commit.name))
        for file in files:
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.ImportFrom):
                    folder = file.parents[max(node.level - 1, 0)]
                    path = folder.joinpath(*(node.module or "").split("."))
                    for module in [path, *(path / alias.name for alias in node.names)]:
                        source = commit_of.get(module.with_suffix(".py"), commit.name)
                        assert source in needed[commit.name], (file, module)
    assert needed[SERIES[-1].name] == set(needed)


def test_the_last_commit_is_the_forks_package_less_packaging_and_the_command_line(series):
    header = (series / BASE).read_text().partition("\n\n")[0] + "\n\n"
    fork = assemble.package_files(pin.fetch_wheel())
    tracked = git(series, "ls-files", "transformer_engine").splitlines()
    fork_only = [edit for edit in edits.PACKAGE_EDITS if not edit.commit]
    packaged = editing.apply_all(fork_only, lambda name: git(series, "show", f"main:{name}") + "\n")
    for name in packaged:
        text = (series / name).read_text()
        for edit in (edit for edit in fork_only if edit.file == name):
            text = editing.apply(dataclasses.replace(edit, hashes=None), text)
        packaged[name] = text
    for name in (name for name in tracked if name.endswith(".py")):
        text = packaged.get(name) or (series / name).read_text()
        expected = fork[name].decode().removesuffix(assemble.CHANGE_NOTICE)
        assert text == header * name.startswith(SOURCE) + expected, name
    left_out = {name for name in fork if name.endswith(".py") and "/cli/" not in name} - {*tracked}
    assert left_out == {f"{SOURCE}/earlier_paths.py"}


def test_upstreams_tests_and_scripts_are_edited(series):
    first, last = (git(series, "show", f"{BRANCHES[n]}:{FSDP2_TESTS}") for n in (0, -1))
    assert 'FORMAT="pickle")\ndef test_safetensors' in first and "TELoadPlanner" not in first
    assert '("tensor")\ndef test_safetensors' in last and "TELoadPlanner" in last
    assert "mock" not in last and "model.load_state_dict" not in last and ast.parse(last)
    script = git(series, "show", f"{BRANCHES[0]}:qa/L1_pytorch_distributed_unittest/test.sh")
    assert "dcp_resume" in script


def test_the_descriptions(series):
    first = (series / ".git/PULL_REQUEST.md").read_text()
    assert "Fill me in" not in first and all(f"#{n}" in first for n in (1860, 1335, 1799))
    for line in ("- [x] Bug fix", "- [ ] Other", f"- {subject(SERIES[0])}", "- [ ] Read"):
        assert line in first.splitlines()
    second = (series / f".git/PULL_REQUEST-{upstream_pr.LABELS[1]}.md").read_text()
    assert f"that they need:\n- {subject(SERIES[0])}" in second and "Not yet covered" in second


def test_every_commit_is_formatted_and_leaves_no_name_unused(series, tmp_path):
    for branch in BRANCHES:
        for name in changes(series, branch).keys() - STAND_INS.keys():
            if name.endswith(".py"):
                (tmp_path / branch / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / branch / name).write_text(
                    git(series, "show", f"{branch}:{name}") + "\n"
                )
    black = ["black", "--check", "--fast", "--config", pin.ROOT / "pyproject.toml"]
    ruff = ["ruff", "check", "--isolated", "--select=F401,F811,F821", "--exclude=__init__.py"]
    for command in (black, ruff):
        result = subprocess.run([sys.executable, "-m", *command, tmp_path], capture_output=True)
        assert result.returncode == 0, (result.stdout + result.stderr).decode()


def run_python_at(series, branch, folder, *arguments):
    """Returns the output, if it fails."""
    stock.lay_out(folder)
    archive = subprocess.check_output(["git", "-C", series, "archive", branch])
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    # Without our packaging edits, pip's CUDA 12 libraries need this pointer.
    nvrtc = f"{sysconfig.get_path('purelib')}/nvidia/cuda_nvrtc"
    environment = {"NVRTC_HOME": nvrtc, **os.environ, "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    shutil.rmtree(folder)
    return f"{branch}\n{result.stdout}{result.stderr}" * bool(result.returncode)


def test_every_commit_passes_its_own_tests(series, tmp_path):
    def run(commit, branch):
        tests = [name for name in commit.test_files() if "checkpointing/test_" in name]
        return run_python_at(series, branch, tmp_path / branch, "-m", "pytest", "-q", *tests)

    with ThreadPoolExecutor(min(4, os.cpu_count())) as pool:
        failures = "".join(pool.map(run, SERIES, BRANCHES))
    assert not failures, failures


SAVE_OR_RESUME = """
import sys
sys.path.append("tests/pytorch/checkpointing")
import torch, conftest, os, warnings
from cpu_training import *
os.environ["NVTE_UNFUSED_FP8_UPDATE"] = "1"
warnings.simplefilter("error", te.InexactResumeWarning)
saves, folder = sys.argv[1] == "save", sys.argv[2]
assert hasattr(te, "TELoadPlanner") != saves
with conftest.without_gpu():
    model = build("Linear", "LayerNormMLP", "GroupedLinear", "DotProductAttention")
    if saves:
        dcp.save({"model": train(model).state_dict()}, checkpoint_id=folder)
        torch.save(live_values(train(model, seeds=[3])), f"{folder}.pt")
    else:
        train(dcp_load(model, folder), seeds=[3])
        assert_same(live_values(model), torch.load(f"{folder}.pt"))
"""


def test_the_last_commit_reads_what_the_first_writes(series, tmp_path):
    for branch, task in [(BRANCHES[0], "save"), (BRANCHES[-1], "resume")]:
        arguments = "-c", SAVE_OR_RESUME, task, tmp_path / "checkpoint"
        assert run_python_at(series, branch, tmp_path / task, *arguments) == ""


def dirty(checkout):
    (checkout / "notes.txt").touch()


def moved_on(checkout):
    text = (checkout / BASE).read_text()
    (checkout / BASE).write_text(text.replace("def get_extra_state(self", "def get_extra_state(me"))
    git(checkout, "commit", "--quiet", "--all", "--message=Later")


@pytest.mark.parametrize(
    "spoil, message",
    [
        (dirty, "uncommitted changes"),
        (moved_on, "TransformerEngineBaseModule.get_extra_state): its target has changed"),
        (lambda checkout: git(checkout, "branch", "fp8-dcp-resume"), "name another with --branch"),
        (lambda checkout: git(checkout, "config", "--unset", "user.email"), "needs your sign-off"),
    ],
)
def test_a_refusal_changes_nothing(spoil, message, checkout):
    def snapshot():
        return [git(checkout, "for-each-ref"), git(checkout, "status", "--porcelain", "--branch")]

    spoil(checkout)
    before = snapshot()
    with pytest.raises(SystemExit, match=re.escape(message)):
        run_command(checkout)
    assert snapshot() == before


@pytest.mark.parametrize("folder", [".", "docs"])
def test_the_command_refuses_what_is_not_upstreams(folder, checkout):
    command = [sys.executable, "-m", "build_tools.upstream_pr", checkout / folder]
    result = subprocess.run(command, cwd=pin.ROOT, capture_output=True, text=True)
    cause = "its target has changed" if folder == "." else "not the top of a git checkout"
    assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr
