"""`te-checkpoint doctor` finds what is wrong with an installation, and names the fix."""

import base64
import functools
import hashlib
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import transformer_engine.pytorch  # noqa: F401
import transformer_engine_torch as tex
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from build_tools import assemble, pin, stock
from support.emulated_kernels import emulated_kernels
from support.shared_libraries import compile_library
from te_doctor import resume, runtime
from te_doctor.findings import Status

EDITED_FILE = "transformer_engine/pytorch/module/base.py"


@pytest.fixture(scope="module")
def stock_site(tmp_path_factory):
    return stock.lay_out(tmp_path_factory.mktemp("stock"))


@pytest.fixture(scope="module")
def files():
    return assemble.package_files(pin.fetch_wheel())


@pytest.fixture
def site(files, stock_site, tmp_path):
    """A copy of the fork to spoil, with pip's record of it and the installed binaries."""
    info = tmp_path / "transformer_engine-0.dist-info"
    info.mkdir()
    record = f"{info.name}/WHEEL,,\n"
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
        record += f"{name},sha256={digest},{len(content)}\n"
    (info / "RECORD").write_text(record)
    for name in ("METADATA", "WHEEL"):
        (info / name).write_text(importlib.metadata.distribution(assemble.PACKAGE).read_text(name))
    for binary in (stock_site / assemble.PACKAGE).iterdir():
        if binary.is_symlink():
            (tmp_path / assemble.PACKAGE / binary.name).symlink_to(binary)
    return tmp_path


def doctor(*path, **variables):
    """Return the exit status, and the report."""
    pythonpath = os.pathsep.join(map(str, path))
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": pythonpath, **variables}
    command = [sys.executable, "-m", "te_checkpoint", "doctor"]
    result = subprocess.run(command, cwd="/", env=environment, capture_output=True, text=True)
    assert "Traceback" not in result.stderr, result.stderr
    return result.returncode, result.stdout


def problem(*path, **variables):
    status, report = doctor(*path, **variables)
    assert status == 1 and report.count("PROBLEM") == 1 and "Fix: " in report, report
    return " ".join(report.partition("PROBLEM")[2].split())


def test_a_good_installation_passes_and_says_what_was_skipped(site):
    status, report = doctor(site)
    assert status == 0, report
    for subject in ("PyTorch", "Fork", "Files", "Core library", "cuDNN", "cuBLAS", "Import"):
        assert re.search(rf"^ok +{subject} ", report, re.MULTILINE), report
    assert re.search("^skipped +Resume", report, re.MULTILINE)
    assert "not every check could run" in report


def test_stocks_file_over_the_forks(site, stock_site):
    shutil.copy(stock_site / EDITED_FILE, site / EDITED_FILE)
    assert re.match(rf"Files 1 of \d+ .* {EDITED_FILE}.* --force-reinstall", problem(site))


def test_a_missing_file_that_the_fix_comes_from(site):
    (site / "transformer_engine/_installation.py").unlink()
    assert re.match("Files 1 of .*_installation.py.* pip install", problem(site))


def test_stock_earlier_on_the_path(site, stock_site):
    assert f"Take {stock_site} out of PYTHONPATH" in problem(stock_site, site)


def test_a_torch_that_does_not_import(site):
    (site / "torch.py").write_text("raise OSError('libcudart is gone')")
    assert problem(site).startswith("PyTorch OSError: libcudart is gone")


def test_a_build_for_another_torch(site):
    built_for = json.dumps({"torch": "2.1.0", "cuda": "12.1"})
    (site / "transformer_engine/BUILT_FOR.json").write_text(built_for)
    assert re.match("Import .* was built for torch 2.1.0 .* Fix: Run that command", problem(site))


def test_a_second_core_package(site):
    for name in ("transformer_engine_cu12", "transformer_engine_cu13"):
        (site / f"{name}-2.21.0.dist-info").mkdir()
        (site / f"{name}-2.21.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 2.21.0\n")
    assert re.match("Core library .* uninstall .*_cu12 .*_cu13 &&", problem(site))


def test_an_old_cudnn(site):
    code = 'extern "C" long cudnnGetVersion() { return 91002; }'
    found = problem(site, LD_PRELOAD=str(compile_library(site / "libold.so", code)))
    assert re.match(r"Import .* 9\.10\.2\..* pip install 'nvidia-cudnn-cu\d+>=9\.12'", found)


def test_a_second_cudnn(site):
    part = compile_library(site / "other/libcudnn_other.so.9")
    assert f"{site}/other" in problem(site, LD_PRELOAD=str(part))


def test_the_resume_is_exact_on_the_emulated_kernels():
    with emulated_kernels():
        assert runtime._check_resume().status is Status.OK


@pytest.mark.filterwarnings("ignore:.*without FP8 state")
def test_a_resume_that_loses_the_fp8_state_is_a_problem(monkeypatch):
    def get_without_fp8_state(model, optimizer):
        weights, moments = get_state_dict(model, optimizer)
        return {key: value for key, value in weights.items() if "_extra_state" not in key}, moments

    lenient = functools.partial(set_state_dict, options=StateDictOptions(strict=False))
    monkeypatch.setattr(resume, "get_state_dict", get_without_fp8_state)
    monkeypatch.setattr(resume, "set_state_dict", lenient)
    with emulated_kernels():
        assert runtime._check_resume().status is Status.PROBLEM


def test_unfused_attention_is_a_problem():
    with emulated_kernels():
        # The emulation has no fused kernels, and has switched them off.
        assert runtime._check_fused_attention().status is Status.SKIPPED
        del os.environ["NVTE_FUSED_ATTN"]
        with mock.patch.object(
            tex,
            "get_fused_attn_backend",
            return_value=(tex.NVTE_Fused_Attn_Backend.NVTE_No_Backend, "None."),
        ):
            assert runtime._check_fused_attention().status is Status.PROBLEM
