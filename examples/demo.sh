#!/usr/bin/env bash
# Set up what is missing, and run the demo.
set -euo pipefail
. "$(dirname "$0")/../build_tools/venv.sh"
python "$te_root/examples/demo.py"
