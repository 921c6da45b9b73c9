"""The pull request command, on a git repository made from the pinned wheel."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from build_tools import pin, stock
from build_tools.upstream import BASE
from build_tools.upstream_pr import PULL_REQUESTS

BRANCHES = list(PULL_REQUESTS)
SIGNER = "Test Suite <tests@example.com>"
CPU_HELPERS = pin.ROOT / "tests/pytorch/checkpointing"
L0, L1 = "qa/L0_pytorch_unittest/test.sh", "qa/L1_pytorch_distributed_unittest/test.sh"
# The wheel has no scripts or docs. These hold the names that the edits look for.
STAND_INS = {
    L0: "pytest_test_checkpoint.xml\n\npytest_test_partial_cast.xml\n",
    L1: "pytest_test_torch_fsdp2.xml\n\npytest_test_cast_master_weights_to_fp8.xml\n",
    "docs/faq.rst": "FP8 checkpoint compatibility\n\nHere is a full list\n",
    ".gitignore": "*.dist-info\n*.so\nwheel_lib\n__pycache__\n",
}


def git(clone, *arguments):
    return subprocess.check_output(["git", "-C", clone, *arguments], text=True).strip()


def export(clone):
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
    folder = stock.lay_out(tmp_path_factory.mktemp("upstream"))
    for name, text in STAND_INS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "config", "user.name", "Test Suite")
    git(folder, "config", "user.email", "tests@example.com")
    git(folder, "add", ".")
    git(folder, "commit", "--quiet", "--message=Upstream")
    result = export(folder)
    assert result.returncode == 0, result.stderr
    assert (git(folder, "branch", "--show-current"), git(folder, "status", "-s")) == ("main", "")
    return folder


@pytest.fixture
def clone(exported, tmp_path):
    """On main, with the other branches under origin/."""
    git(tmp_path, "clone", "--quiet", "--branch=main", exported, ".")
    shutil.copy(exported / ".git/config", tmp_path / ".git/config")
    return tmp_path


@pytest.mark.parametrize("branch", BRANCHES)
def test_a_branch_is_one_small_signed_commit_with_tests_and_a_description(branch, exported):
    log = git(exported, "log", "--format=%an <%ae>|%(trailers)", f"main..{branch}")
    assert log == f"{SIGNER}|Signed-off-by: {SIGNER}"
    assert "mode change" not in git(exported, "diff", "--summary", "main", branch)

    # git gives no number for a binary file, so this refuses one.
    rows = map(str.split, git(exported, "diff", "--numstat", "main", branch).splitlines())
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

    description = (exported / f".git/{branch}.md").read_text()
    assert all(f"\n## {part}\n" in description for part in ("To reproduce", "Changes", "Limits"))


def test_the_branches_merge_with_each_other(clone):
    for branch in BRANCHES:
        git(clone, "merge", "--quiet", "--no-edit", f"origin/{branch}")


def change_a_target(clone):
    text = (clone / BASE).read_text()
    (clone / BASE).write_text(text.replace("import io\n", "import io, sys\n"))
    git(clone, "commit", "--quiet", "--all", "--message=Later")


def remove_the_package(clone):
    git(clone, "rm", "--quiet", BASE)
    git(clone, "commit", "--quiet", "--message=Another project")


@pytest.mark.parametrize(
    "spoil, message",
    [
        (change_a_target, "its target has changed"),
        (remove_the_package, "not the top of a git clone"),
        (lambda clone: git(clone, "branch", BRANCHES[-1]), f"branches first: {BRANCHES[-1]}"),
        (lambda clone: git(clone, "config", "--unset", "user.email"), "needs your sign-off"),
    ],
)
def test_a_refusal_makes_no_branch(spoil, message, clone):
    spoil(clone)
    before = git(clone, "for-each-ref")
    result = export(clone)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
    assert git(clone, "for-each-ref") == before


BUILD = """torch.nn.Sequential(
    te.Linear(16, 16),
    te.LayerNormMLP(16, 16),
    te.GroupedLinear(4, 16, 16),
    te.DotProductAttention(2, 16),
)"""
WRITE = f"""
import os, sys, torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling
from support.without_gpu import without_gpu

assert os.path.samefile(os.path.dirname(te.__file__), "transformer_engine/pytorch")
with without_gpu():
    model, buffers = {BUILD}, []
    for module, num_gemms in zip(model, (1, 2, 4, 3)):
        with te.autocast(recipe=DelayedScaling(margin=2, amax_history_len=5)):
            module.init_fp8_metadata(num_gemms)
        buffers.append({{
            f"{{name}}_{{way}}": getattr(module.fp8_meta[f"scaling_{{way}}"], name).uniform_(1, 2)
            for name in ("scale", "amax_history")
            for way in ("fwd", "bwd")
        }})
    dicts = {{f"{{n}}._extra_state": module.get_extra_state() for n, module in enumerate(model)}}
    torch.save((buffers, model.state_dict(), dicts), f"{{sys.argv[1]}}/saved.pt")
    dcp.save(model.state_dict(), checkpoint_id=f"{{sys.argv[1]}}/dcp")
"""


def test_the_fork_loads_what_the_first_writes(exported, tmp_path, monkeypatch):
    git(exported, "switch", "--quiet", BRANCHES[0])
    monkeypatch.setenv("NVTE_TORCH_COMPILE", "0")  # Importing the compiler is slow.
    # Without our packaging edits, pip's CUDA 12 libraries need this pointer.
    environment = {"NVRTC_HOME": f"{sysconfig.get_path('purelib')}/nvidia/cuda_nvrtc", **os.environ}
    environment["PYTHONPATH"] = os.pathsep.join([str(CPU_HELPERS), os.getenv("PYTHONPATH", "")])
    command = [sys.executable, "-c", WRITE, tmp_path]
    monkeypatch.syspath_prepend(CPU_HELPERS)
    monkeypatch.delenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", raising=False)
    # The two slow imports run side by side.
    with subprocess.Popen(command, cwd=exported, env=environment) as writer:
        import torch
        import torch.distributed.checkpoint as dcp
        import transformer_engine.pytorch as te

        from support.without_gpu import without_gpu
    git(exported, "switch", "--quiet", "main")
    assert writer.returncode == 0

    buffers, state_dict, dicts = torch.load(tmp_path / "saved.pt", weights_only=True)
    assert all(isinstance(state, dict) for state in dicts.values())
    with without_gpu():
        models = [eval(BUILD, {"torch": torch, "te": te}) for _ in range(3)]
        from_dcp = models[2].state_dict()
        dcp.load(from_dcp, checkpoint_id=tmp_path / "dcp")
        for model, saved in zip(models, (state_dict, {**state_dict, **dicts}, from_dcp)):
            model.load_state_dict(saved)
            for module, expected in zip(model, buffers):
                state = module.get_extra_state()
                assert all(torch.equal(state[key], value) for key, value in expected.items())
                assert state["recipe"]["margin"] == 2
