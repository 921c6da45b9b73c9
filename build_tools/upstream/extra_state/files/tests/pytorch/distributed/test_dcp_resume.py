"""Launch the tests that resume FP8 training under FSDP2 on two ranks."""

import subprocess
import sys
from pathlib import Path


def test_dcp_resume() -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    tests = Path(__file__).with_name("run_dcp_resume.py")
    command = [*torchrun, "--local-ranks-filter=0", "-m", "pytest", "-v", "--tb=short", str(tests)]
    subprocess.run(command, check=True, timeout=600)
