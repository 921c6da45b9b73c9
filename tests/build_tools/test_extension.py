"""Our build of the extension gives the compiler what upstream's build does."""

import dataclasses
import email
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch.utils.cpp_extension  # noqa: F401

from build_tools import dependencies, extension, pin, switches
from build_tools.errors import BuildError
from build_tools.stack import Stack
from support import recording_compiler

FLIPPED = {
    **{name: str(1 - int(default)) for name, default in switches.DEFAULTS.items()},
    **{home: f"/opt/{home}" for home in switches.HOMES.values()},
}


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    program = recording_compiler.install(tmp_path / "compiler")
    for name in [*FLIPPED, "CFLAGS", "CXXFLAGS", "LDFLAGS", "NVTE_BUILD_MAX_JOBS", "MAX_JOBS"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CXX", str(program))
    monkeypatch.setattr(extension, "BUILDS", tmp_path / "builds")
    return program


def summarize(calls):
    """All that decides the binary, without the paths that differ between two builds."""
    *compiles, link = calls

    def flags(call):
        bookkeeping = re.compile(r"-[co]$|-M|-I|-Wl,--dependency-file|-fPIC$")
        return [
            word for word in call["arguments"] if word[0] == "-" and not bookkeeping.match(word)
        ]

    def in_sdist(path):
        return re.sub(r".*transformer_engine_torch-[^/]*/", "", path)

    # CUDA's headers differ on purpose, and setuptools adds the environment's own folders.
    includes = [in_sdist(word[2:]) for word in compiles[0]["arguments"] if word[:2] == "-I"]
    compared = re.compile("^[^/]|/torch/include|_HOME/|/include/python")
    return {
        "sources": sorted(in_sdist(source) for call in compiles for source in call["sources"]),
        "flags": {tuple(sorted(set(flags(call)))) for call in compiles},
        "position independent": all("-fPIC" in call["arguments"] for call in compiles),
        "last to win": [
            [flag for flag in flags(compiles[0]) if re.match(kind, flag)][-1:]
            for kind in ("-O", "-g", "-[DU]NDEBUG")
        ],
        "includes": set(filter(compared.search, includes)),
        "link": {flag for flag in flags(link) if re.match("-Wl|-l|-shared|-m|-L.*_HOME", flag)},
    }


def run_upstreams_setup(sources):
    """For a forked process, which need not import torch again."""
    os.chdir(sources)
    sys.path.insert(0, str(sources))
    # Upstream has a build_tools of its own.
    for name in [name for name in sys.modules if name.startswith("build_tools")]:
        del sys.modules[name]
    sys.argv = ["setup.py", "build_ext"]
    runpy.run_path(str(sources / "setup.py"), run_name="__main__")


@pytest.mark.parametrize("variables", [{}, FLIPPED], ids=["defaults", "flipped"])
def test_the_flags_are_upstreams(variables, compiler, tmp_path, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    sources = extension.unpack_sources(tmp_path)
    forking = multiprocessing.get_context("fork")
    process = forking.Process(target=run_upstreams_setup, args=[sources])
    process.start()
    process.join()
    assert process.exitcode == 0
    upstreams = summarize(recording_compiler.take_calls(compiler))
    assert "csrc/extensions/pybind.cpp" in upstreams["sources"]

    extension.build(Stack.installed())
    assert summarize(recording_compiler.take_calls(compiler)) == upstreams


def test_upstreams_build_reads_no_new_variable(tmp_path):
    text = (extension.unpack_sources(tmp_path) / "build_tools/pytorch.py").read_text()
    found = set(re.findall(r'(?:getenv|environ\S*?)[(\[]"(\w+)"', text))
    assert found and found <= set(FLIPPED)


def test_the_dependencies_are_upstreams():
    with tarfile.open(pin.fetch_extension_sdist()) as sdist:
        metadata = sdist.extractfile(min(n for n in sdist.getnames() if n.endswith("/PKG-INFO")))
        requirements = email.message_from_binary_file(metadata).get_all("Requires-Dist")
    others = [line for line in requirements if not re.match("torch>|.*_engine_cu", line)]
    assert others == dependencies.OF_UPSTREAM


@pytest.mark.parametrize("jobs", [1, 3])
def test_max_jobs(jobs, compiler, monkeypatch, capsys):
    monkeypatch.setenv("MAX_JOBS", str(jobs))
    extension.build(Stack.installed())
    calls = recording_compiler.take_calls(compiler)
    running = [sum(c["start"] <= call["start"] < c["end"] for c in calls) for call in calls]
    assert min(jobs, 2) <= max(running) <= jobs
    assert f"finished step {len(calls)} of {len(calls)}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name, value, advice",
    [
        ("MAX_JOBS", "all", "MAX_JOBS is 'all'. Set it to the number"),
        ("NVTE_WITH_NCCL_EP", "off", "Set it to 0 or 1"),
        ("NVTE_UB_WITH_MPI", "1", "needs MPI_HOME"),
        ("CXX", "false", "false does not work"),
        ("CXXFLAGS", "--no-such-flag", "did not compile"),
    ],
)
def test_a_bad_variable(name, value, advice, compiler, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(BuildError, match=advice):
        extension.build(Stack.installed())


def test_another_torch_or_switch_gives_another_name(compiler, monkeypatch):
    stack = Stack.installed()
    name = extension.file_name(stack)
    monkeypatch.setenv("MAX_JOBS", "1")
    assert extension.file_name(stack) == name
    assert extension.file_name(dataclasses.replace(stack, torch_version="9.0")) != name
    monkeypatch.setenv("NVTE_WITH_NCCL_EP", "0")
    assert extension.file_name(stack) != name


@pytest.mark.parametrize("classic", [True, False], ids=["torch 2.15", "torch 2.16"])
def test_the_classic_nccl_backend_is_used_where_torch_has_it(classic, tmp_path):
    source = extension.unpack_sources(tmp_path) / "csrc/extensions/comm.cpp"
    for header in re.findall(r'#include [<"](.*)[>"]', source.read_text()):
        if classic or not header.endswith("c10d/ProcessGroupNCCL.hpp"):
            empty = Path(os.path.normpath(source.parent / header))
            empty.parent.mkdir(parents=True, exist_ok=True)
            empty.write_text("")
    command = ["c++", "-E", "-nostdinc", f"-I{source.parent}", source]
    code = subprocess.check_output(command, text=True)
    assert ("c10d::ProcessGroupNCCL" in code) == classic
    assert "c10d::nccl2::ProcessGroupNCCL" in code
