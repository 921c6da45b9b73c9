"""The pull request command, on a git repository made from the pinned wheel."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from build_tools import assemble, pin, stock
from build_tools.edits import packaging_only
from build_tools.upstream.series import SERIES

BASE = "transformer_engine/pytorch/module/base.py"
SIGNER = "Test Suite <tests@example.com>"
STAND_INS = {
    "qa/L0_pytorch_unittest/test.sh": "run pytest_test_checkpoint.xml\n",
    "qa/L1_pytorch_distributed_unittest/test.sh": "run pytest_test_torch_fsdp2.xml\n",
    "docs/index.rst": "   features/other_optimizations/index.rst\n",
    ".github/PULL_REQUEST_TEMPLATE.md": (
        "# Description\n\nFill me in.\n\n## Type\n\n- [ ] Bug fix\n- [ ] Other\n\n"
        "## Changes\n\nList me.\n\n# Checklist:\n\n- [ ] Read\n"
    ),
    ".gitignore": "*.dist-info\nwheel_lib\n__pycache__\n",
}


def git(checkout, *arguments):
    return subprocess.check_output(["git", "-C", checkout, *arguments], text=True).strip()


def upstream_pr(checkout):
    command = [sys.executable, "-m", "build_tools.upstream_pr", checkout]
    return subprocess.run(command, cwd=pin.ROOT, capture_output=True, text=True)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_") or name == "EMAIL"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    stock.lay_out(tmp_path)
    for name, text in STAND_INS.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    git(tmp_path, "init", "--quiet", "--initial-branch=main")
    git(tmp_path, "config", "user.name", "Test Suite")
    git(tmp_path, "config", "user.email", "tests@example.com")
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "--quiet", "--message=Upstream")
    return tmp_path


def test_the_series(checkout):
    assert upstream_pr(checkout).returncode == 0
    assert git(checkout, "status", "--porcelain") == ""
    log = git(checkout, "log", "--reverse", "--format=%s|%an <%ae>|%(trailers)", "main..")
    expected = [f"{commit.subject}|{SIGNER}|Signed-off-by: {SIGNER}" for commit in SERIES]
    assert list(filter(None, log.splitlines())) == expected
    assert "mode change" not in git(checkout, "diff", "--summary", "main")

    # The branch has the fork's code under upstream's header, and nothing for packaging.
    changed = git(checkout, "diff", "--name-only", "main").splitlines()
    assert not {edit.file for edit in packaging_only.EDITS} & set(changed)
    assert [name for name in changed if "cli" in name or "build_tools" in name] == []
    header = (checkout / BASE).read_text().partition("\n\n")[0]
    for name, content in assemble.package_files(pin.fetch_wheel()).items():
        if "pytorch" in name and "/cli/" not in name:
            text = (checkout / name).read_text()
            assert text.endswith(content.decode().removesuffix(assemble.CHANGE_NOTICE))
            assert name not in changed or text.startswith(header)
    assert "dcp_resume" in (checkout / "qa/L1_pytorch_distributed_unittest/test.sh").read_text()
    assert "TELoadPlanner" in (checkout / "docs/features/checkpointing.rst").read_text()

    description = (checkout / ".git/PULL_REQUEST.md").read_text()
    assert "Fill me in" not in description and "#1860" in description
    for line in ("- [x] Bug fix", "- [ ] Other", f"- {SERIES[0].subject}", "- [ ] Read"):
        assert line in description.splitlines()


def test_the_core_fix_passes_its_tests_alone(checkout):
    assert upstream_pr(checkout).returncode == 0
    git(checkout, "switch", "--quiet", "--detach", f"HEAD~{len(SERIES) - 1}")
    sources = "".join(path.read_text() for path in checkout.glob("transformer_engine/**/*.py"))
    assert "TELoadPlanner" not in sources and "pickle_reader" not in sources
    script = "import sys, pytest, torch, transformer_engine.pytorch as te;"
    script += "assert not hasattr(te, 'TELoadPlanner'); sys.exit(pytest.main(['-q', 'tests']))"
    # Without our packaging edits, pip's CUDA 12 libraries need this pointer.
    nvrtc = f"{sysconfig.get_path('purelib')}/nvidia/cuda_nvrtc"
    environment = {"NVRTC_HOME": nvrtc, **os.environ, "CUDA_VISIBLE_DEVICES": ""}
    # The script imports TE before conftest.py can set this.
    environment["NVTE_TORCH_COMPILE"] = "0"
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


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
    before, result = snapshot(), upstream_pr(checkout)
    assert result.returncode == 1 and message in result.stderr
    assert "Traceback" not in result.stderr
    assert snapshot() == before


def test_a_folder_that_is_no_checkout(checkout):
    assert "not the top of a git checkout" in upstream_pr(checkout / "docs").stderr
    shutil.rmtree(checkout / ".git")
    assert "not the top of a git checkout" in upstream_pr(checkout).stderr
