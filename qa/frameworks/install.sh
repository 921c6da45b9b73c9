#!/usr/bin/env bash
# Install the pinned frameworks for the active python3, and leave its PyTorch as it is.
set -euo pipefail
cd "$(dirname "$0")"

torch="$(python3 -c 'from importlib.metadata import version; print(version("torch"))')"
python3 -m pip install -r requirements.txt "torch==$torch"

# These conflict with each other or with the above, so each gets a folder of its own, which the tests
# put on their path. Their checkpoint code needs few of the packages that they ask for.
packages="$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
cd apart
for pins in *.txt; do
    rm -rf "${packages:?}/${pins%.txt}"
    python3 -m pip install --no-deps --target "$packages/${pins%.txt}" -r "$pins"
done
