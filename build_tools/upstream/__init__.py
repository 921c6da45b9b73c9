"""The pull requests for upstream. Each has a folder, which shares no code with the fork's package.

In that folder, `edits.py` changes upstream's files, `files/` holds new ones, and `description.md`
is the text.
"""

from ..editing import Edit

PYTORCH = "transformer_engine/pytorch"
BASE = f"{PYTORCH}/module/base.py"


def run_in_qa(suite: str, after: str, test: str) -> Edit:
    """Have the script of a qa suite run the file `test`, after the line that holds `after`."""
    name = test.rpartition("/")[2]
    report = f"$XML_LOG_DIR/pytest_{name.removesuffix('.py')}.xml"
    text = f'python3 -m pytest -v --junitxml={report} $TE_PATH/{test} || test_fail "{name}"'
    return Edit(f"run {name}", f"qa/{suite}/test.sh", "after", text, mentions=after, hashes=None)
