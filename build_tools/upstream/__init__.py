"""The pull requests for upstream: one folder each, which shares no code with the fork's package.

`edits.py` changes upstream's files, `files/` holds new ones, and `description.md` is the text.
"""

from ..editing import Edit

PYTORCH = "transformer_engine/pytorch"
BASE = f"{PYTORCH}/module/base.py"
# Ends the file name of an edit whose target is one line of Python, such as a signature.
ONE_LINE = ":line"


def run_in_qa(suite: str, after: str, test: str) -> Edit:
    """Have a qa script run a test file. Each takes another anchor, so the branches merge."""
    name = test.rpartition("/")[2]
    report = f"$XML_LOG_DIR/pytest_{name.removesuffix('.py')}.xml"
    text = f'python3 -m pytest -v --junitxml={report} $TE_PATH/{test} || test_fail "{name}"'
    return Edit(f"run {name}", f"qa/{suite}/test.sh", "after", text, mentions=after, hashes=None)
