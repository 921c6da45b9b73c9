#!/usr/bin/env bash
# The tests that train on a GPU, against the Transformer Engine that python3 imports.
# Arguments go to pytest. One GPU is enough, as the NCCL ranks can share it.
# The tests of a framework skip unless it is installed: qa/frameworks/install.sh installs them all.
# NVTE_TEST_EMULATE_GPU=1 runs most of the tests without a GPU, slowly.
set -euo pipefail
: "${TE_PATH:=$(cd "$(dirname "$0")/../.." && pwd)}"

[[ ${NVTE_TEST_EMULATE_GPU:-} == 1 ]] || python3 - <<'PY'
import sys

import torch

if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (9, 0):
    sys.exit("FAILED: these tests need an H100 or a newer GPU, and PyTorch finds none.")
PY

scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
logs="${XML_LOG_DIR:-$scratch}"
mkdir -p "$logs"

# The slowest files come first.
test_files() {
    local name
    for name in frameworks dcp_resume against_stock emulation export convert tools '*'; do
        find "$TE_PATH"/tests/pytorch/{distributed,frameworks,checkpointing_gpu} \
            -name "test_$name.py" | sort -r
    done | awk '!seen[$0]++'
}

# The files mostly wait for the jobs that they start, so each gets a pytest of its own. A file may
# start twenty processes, so only a few fit into one GPU's memory at a time.
declare -A processes
while read -r file; do
    while (($(jobs -rp | wc -l) >= ${NVTE_TEST_FILES_AT_ONCE:-6})); do sleep 0.5; done
    name="$(basename "$file" .py)"
    python3 -m pytest -v -p no:cacheprovider --basetemp="$scratch/$name" \
        --junitxml="$logs/pytest_$name.xml" "$file" "$@" >"$logs/$name.log" 2>&1 </dev/null &
    processes[$name]=$!
done < <(test_files)

status=0
has_run_tests=false
for name in "${!processes[@]}"; do
    code=0
    wait "${processes[$name]}" || code=$?
    cat "$logs/$name.log"
    case $code in
        0) has_run_tests=true ;;
        5) ;; # The arguments select none of this file's tests.
        *) status=1 ;;
    esac
done

echo
for name in "${!processes[@]}"; do
    echo "$name: $(grep -a '^=.* in [0-9.]*s' "$logs/$name.log" | tail -n 1 | tr -d =)"
done | sort
if [[ $status == 0 && $has_run_tests == false ]]; then
    echo "FAILED: no test has run." >&2
    status=1
fi
exit $status
