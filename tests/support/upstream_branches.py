"""Lay the pull requests for upstream over the pinned wheel, which has no tests, scripts or docs."""

import dataclasses

from build_tools import stock
from build_tools.upstream.pull_requests import PULL_REQUESTS


def lay_out(folder, count):
    """Fill a folder with stock and the first `count` pull requests, their new tests included."""
    stock.lay_out(folder)
    for pull_request in PULL_REQUESTS[:count]:
        edits = [edit for edit in pull_request.edits if (folder / edit.file).exists()]
        in_wheel = dataclasses.replace(pull_request, edits=edits)
        for name, text in in_wheel.changed_files(lambda name: (folder / name).read_text()).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    return folder
