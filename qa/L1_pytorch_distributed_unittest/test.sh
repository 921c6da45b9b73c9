#!/usr/bin/env bash
# The tests that train on a GPU, against the Transformer Engine that python3 imports.
# Arguments go to pytest. One GPU is enough, as the NCCL ranks can share it.
# The tests of a framework skip unless it is installed: qa/frameworks/install.sh installs them all.
set -euo pipefail
: "${TE_PATH:=$(cd "$(dirname "$0")/../.." && pwd)}"

python3 - <<'PY'
import sys

import torch

if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (9, 0):
    sys.exit("FAILED: these tests need an H100 or a newer GPU, and PyTorch finds none.")
PY

python3 -m pytest -v ${XML_LOG_DIR:+--junitxml="$XML_LOG_DIR/pytest_dcp_resume.xml"} \
    "$TE_PATH/tests/pytorch/distributed" "$TE_PATH/tests/pytorch/checkpointing_gpu" \
    "$TE_PATH/tests/pytorch/frameworks" "$@"
