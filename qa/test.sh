#!/usr/bin/env bash
# Set up what is missing, and run every test that this machine can. Arguments go to pytest.
set -euo pipefail
. "$(dirname "$0")/../build_tools/venv.sh"
cd "$te_root"
python -m pytest "$@"
