#!/usr/bin/env bash
# Set up what is missing, and run every test that this machine can. Arguments go to pytest.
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
python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile "$@"
