"""Whatever works on stock works on the fork, with the same weights, gradients and memory."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformer_engine.pytorch as te

from build_tools import stock

if not (torch.cuda.is_available() and te.is_fp8_available()):
    pytest.skip("training in FP8 needs a GPU that supports it", allow_module_level=True)

# The script's settings are not for the other tests in this process.
with mock.patch.dict(os.environ):
    from programs import NAMES


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Those of stock, and those of the fork."""
    folder, script = tmp_path_factory.mktemp("programs"), Path(__file__).with_name("programs.py")
    own = os.getenv("PYTHONPATH", "")
    paths = {"stock.pt": f"{stock.lay_out(folder / 'stock')}{os.pathsep}{own}", "fork.pt": own}
    jobs = [
        subprocess.Popen(
            [sys.executable, script, folder / name], env={**os.environ, "PYTHONPATH": path}
        )
        for name, path in paths.items()
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    is_fork, both = zip(*(torch.load(folder / name) for name in paths))
    assert is_fork == (False, True)
    return both


@pytest.mark.parametrize("name", NAMES)
def test_program(name, results):
    on_stock, on_fork = (side[name] for side in results)
    assert "error" not in on_fork, on_fork["error"]
    assert on_fork["left"] < max(on_stock["left"], 0) + 2**20
    if "error" not in on_stock:
        assert len(on_stock["values"]) > 0
        torch.testing.assert_close(on_fork["values"], on_stock["values"], rtol=0, atol=0)


def test_stock_runs_most_of_them(results):
    works = sum("error" not in result for result in results[0].values())
    print(f"Stock runs {works} of {len(NAMES)} programs.")
    assert works > len(NAMES) / 2
