"""The tests of each pull request for upstream fail before it and pass after it.

The first one's tests pass on the fork too, and each loads what the other writes. Without a GPU all
this runs on the emulated kernels, which have no block scaling.
"""

import fnmatch
import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import support
from build_tools.upstream.pull_requests import PULL_REQUESTS
from support.upstream_branches import lay_out

FIRST, SECOND = PULL_REQUESTS
REPRODUCE = FIRST.folder / "reproduce.py"
EXCHANGE = Path(support.__file__).with_name("exchange_states.py")
# The file of each suite, and its number of ranks.
SUITES = {
    "state": (FIRST.new_files()["tests/pytorch/test_extra_state.py"], 1),
    "resume": (FIRST.new_files()["tests/pytorch/distributed/run_dcp_resume.py"], 2),
    "weights": (SECOND.new_files()["tests/pytorch/distributed/run_dcp_fp8_weights.py"], 2),
}
# For each package under test: how many pull requests lie over stock, and its suites.
PACKAGES = {
    "stock": (0, ["state", "resume"]),
    "first": (1, ["state", "resume", "weights"]),
    "second": (2, ["state", "weights"]),
    "fork": (None, ["state", "resume"]),
}
OTHER = {"first": "fork", "fork": "first"}


class Jobs:
    """Runs all jobs side by side, with one import for each package, and reads their results."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "pytest.ini").touch()
        processes = [self._start(package) for package in PACKAGES]
        assert [process.wait() for process in processes] == [0] * len(PACKAGES)

    def _start(self, package):
        count, suites = PACKAGES[package]
        lists = [[self._suite(package, suite)] for suite in suites]
        if package != "second":
            lists.append(self._saves_and_resumes(package, REPRODUCE, ranks=2))
        if package in OTHER:
            lists.append(self._saves_and_resumes(package, EXCHANGE, ranks=1))
        jobs = self.folder / f"{package}.json"
        jobs.write_text(json.dumps(lists, default=str))
        paths = [] if count is None else [str(lay_out(self.folder / package, count))]
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([*paths, os.environ["PYTHONPATH"]]),
        }
        environment.pop("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", None)
        command = [sys.executable, "-m", "support.forked_jobs", jobs]
        return subprocess.Popen(command, cwd=self.folder, env=environment)

    def _job(self, package, name, ranks, *command):
        return {"command": command, "ranks": ranks, "log": self.folder / f"{package}-{name}"}

    def _suite(self, package, suite):
        file, ranks = SUITES[suite]
        options = [
            "-c",
            self.folder / "pytest.ini",
            "--noconftest",
            "--tb=short",
            "--show-capture=no",
        ]
        if not torch.cuda.is_available():
            options += ["-k", "not Float8BlockScaling"]
        return self._job(package, suite, ranks, "pytest", file, *options)

    def _saves_and_resumes(self, package, script, ranks):
        """Save, resume from that, and resume from what the other package has saved."""
        saved = self.folder / f"{package}-{script.stem}"
        saved.mkdir()
        jobs = [
            self._job(package, f"{script.stem}-save", ranks, script, "save", saved),
            self._job(package, f"{script.stem}-resume", ranks, script, "resume", saved),
        ]
        if package in OTHER:
            saved = self.folder / f"{OTHER[package]}-{script.stem}"
            job = self._job(package, f"{script.stem}-other", ranks, script, "resume", saved)
            jobs.append({**job, "after": f"{saved}-save.{ranks - 1}.status"})
        return jobs

    def output(self, package, name):
        return "".join(path.read_text() for path in self.folder.glob(f"{package}-{name}.*.txt"))

    def has_passed(self, package, name):
        return {path.read_text() for path in self.folder.glob(f"{package}-{name}.*.status")} == {
            "0"
        }

    def tests(self, package, suite):
        """The names of all tests, and of those that failed on any rank. None may be skipped."""
        reports = [ElementTree.parse(p) for p in self.folder.glob(f"{package}-{suite}.*.xml")]
        assert len(reports) == SUITES[suite][1], self.output(package, suite)
        cases = [case for report in reports for case in report.iter("testcase")]
        for outcome in ("skipped", "error"):
            assert all(case.find(outcome) is None for case in cases), self.output(package, suite)
        names = {case.get("name") for case in cases}
        failed = {case.get("name") for case in cases if case.find("failure") is not None}
        print(f"{suite} on {package}: {len(names - failed)} passed, {len(failed)} failed.")
        return names, failed


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return Jobs(tmp_path_factory.mktemp("upstream"))


@pytest.mark.parametrize(
    "package, suite",
    [
        *((package, suite) for package in ("first", "fork") for suite in ("state", "resume")),
        ("second", "state"),
        ("second", "weights"),
    ],
)
def test_the_tests_pass_after(package, suite, jobs):
    names, failed = jobs.tests(package, suite)
    assert names and not failed and jobs.has_passed(package, suite), jobs.output(package, suite)


@pytest.mark.parametrize(
    "package, suite, pattern",
    [
        ("stock", "state", "test_resume_is_exact*"),
        ("stock", "state", "test_rollback_to_step_0*"),
        ("stock", "resume", "test_resume_is_exact*"),
        ("first", "weights", "test_bf16_shards_into_whole_weight*CurrentScaling*"),
        ("first", "weights", "test_incomplete_checkpoint*piece*"),
    ],
)
def test_the_tests_fail_before(package, suite, pattern, jobs):
    names, failed = jobs.tests(package, suite)
    of_the_fix = set(fnmatch.filter(names, pattern))
    assert of_the_fix and of_the_fix <= failed, jobs.output(package, suite)


def test_the_steps_of_the_issue_fail_on_stock(jobs):
    assert jobs.has_passed("stock", "reproduce-save"), jobs.output("stock", "reproduce-save")
    assert not jobs.has_passed("stock", "reproduce-resume")
    assert "Size mismatch" in jobs.output("stock", "reproduce-resume")


@pytest.mark.parametrize("package", OTHER)
@pytest.mark.parametrize("script", [REPRODUCE.stem, EXCHANGE.stem])
@pytest.mark.parametrize("job", ["save", "resume", "other"])
def test_each_resumes_bit_for_bit_from_its_own_files_and_the_others(package, script, job, jobs):
    assert jobs.has_passed(package, f"{script}-{job}"), jobs.output(package, f"{script}-{job}")
