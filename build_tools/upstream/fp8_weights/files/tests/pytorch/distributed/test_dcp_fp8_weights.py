"""Launch the tests that load FP8 weights with another sharding on two ranks."""

import subprocess
import sys
from pathlib import Path


def test_dcp_fp8_weights() -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    tests = Path(__file__).with_name("run_dcp_fp8_weights.py")
    command = [*torchrun, "--local-ranks-filter=0", "-m", "pytest", "-v", "--tb=short", str(tests)]
    subprocess.run(command, check=True, timeout=600)
