#!/usr/bin/env bash
# Set up what is missing, and run every test that this machine can.
# Arguments go to pytest, and leave the GPU tests out.
set -euo pipefail
. "$(dirname "$0")/../build_tools/venv.sh"
cd "$te_root"

te_frameworks() {
    echo "Installing the training frameworks that the tests resume with, into $te_venv."
    qa/frameworks/install.sh
}

# The requirements are an input, as the frameworks' dependencies were chosen for that PyTorch.
te_step frameworks "build_tools/requirements.txt qa/frameworks" te_frameworks
# A file stays in one process, as its tests may share the runs of a fixture.
# These tests fork their ranks, which a process that has used a GPU cannot do.
CUDA_VISIBLE_DEVICES= python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile "$@"

has_h100='import torch; assert torch.cuda.get_device_capability() >= (9, 0)'
if [[ $# == 0 ]] && python -c "$has_h100" 2>/dev/null; then
    qa/L1_pytorch_distributed_unittest/test.sh
fi
