"""Run the Python blocks of the docs."""

import re
from pathlib import Path

import transformer_engine.pytorch as te

ROOT = Path(__file__).parents[2]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_snippet(page, text, **names):
    """Run the block that holds a text, and return the names that it leaves."""
    (code,) = [code for code in snippets(page) if text in code]
    exec(code, names := {"te": te, **names})
    return names
