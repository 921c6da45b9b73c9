"""The docs' snippets run, their links lead somewhere, and they quote the real messages.

The snippets of docs/frameworks.md run in tests/pytorch/frameworks.
"""

import ast
import copy
import pickle
import re
import warnings
from pathlib import Path

import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.pytorch.checkpointing import warnings as texts

from support.cpu_training import assert_same, build, dcp_load, live_values, new_process, train
from support.doc_snippets import ROOT, run_snippet, snippets

PAGES = [path.relative_to(ROOT) for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))]


def test_every_snippet_has_a_test():
    counts = {page.stem: len(snippets(page)) for page in PAGES if snippets(page)}
    assert counts == {"README": 1, "resuming": 4, "compatibility": 1, "format": 1, "frameworks": 6}


def test_save_and_resume(tmp_path):
    model = train(build("Linear", "LayerNormMLP"))
    names = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "path": tmp_path}
    names = run_snippet("docs/resuming.md", "dcp.save", **names)
    expected = live_values(train(model))
    new_process()
    model = build("Linear", "LayerNormMLP")
    names.update(model=model, optimizer=torch.optim.AdamW(model.parameters()))
    run_snippet("docs/resuming.md", "dcp.load", **names)
    assert_same(live_values(train(model)), expected)


def test_the_readmes_save_and_resume(tmp_path):
    model = train(build("Linear", "LayerNormMLP"))
    expected = live_values(model)
    optimizer = torch.optim.AdamW(model.parameters())
    run_snippet("README.md", "dcp.save", model=model, optimizer=optimizer, path=tmp_path)
    assert_same(live_values(model), expected)
    assert_same(live_values(dcp_load(build("Linear", "LayerNormMLP"), tmp_path)), expected)


def test_the_guide_names_files_that_exist():
    package = "transformer_engine/pytorch/checkpointing"
    names = re.findall(r"`([\w/]+(?:\.py|\.txt|/))`", (ROOT / "docs/fork.md").read_text())
    upstreams = {"quantization.py", "module/base.py", "ops/op.py"}
    folders = ROOT, ROOT / package
    missing = {name for name in names if not any((folder / name).exists() for folder in folders)}
    assert missing == upstreams


def test_the_filter_stops_an_inexact_resume():
    model = train(build("Linear"))
    model.load_state_dict(torch.nn.Sequential(torch.nn.Linear(16, 16)).state_dict())
    with warnings.catch_warnings(), pytest.raises(te.InexactResumeWarning):
        run_snippet("docs/resuming.md", "simplefilter", warnings=warnings)
        train(model)


def test_keep_one_moment():
    expected = live_values(model := train(build()))
    run_snippet("docs/resuming.md", "best", copy=copy, model=model, train=train)
    assert_same(live_values(model), expected)


def test_back_to_stock(tmp_path):
    model, path = train(build("Linear")), tmp_path / "file"
    run_snippet("docs/compatibility.md", "pickle", torch=torch, model=model, path=path)
    state = pickle.loads(torch.load(path)["0._extra_state"].numpy().tobytes())
    assert_same(state["scale_fwd"], live_values(model)["0.scale_fwd"])


def test_read_a_scale(capsys):
    run_snippet("docs/format.md", "print", model=(model := train(build("Linear"))))
    assert capsys.readouterr().out.strip() == str(live_values(model)["0.scale_fwd"])


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links(page):
    for link in re.findall(r"\]\((?!https:)(.+?)\)", (ROOT / page).read_text()):
        name, _, anchor = link.partition("#")
        target = ROOT / page.parent / name if name else ROOT / page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], link


def quotes_in(section):
    table = (ROOT / "docs/messages.md").read_text().split(f"## {section}")[1].split("##")[0]
    cells = re.findall(r"^\| (`.+?`) \|", table, re.MULTILINE)
    return [quote for cell in cells for quote in re.findall("`(.+?)`", cell)]


def test_each_warning_has_one_row():
    given = [text for name, text in vars(texts).items() if name.isupper()]
    rows = [[text for text in given if quote in text] for quote in quotes_in("Warnings")]
    assert sorted(rows) == sorted([text] for text in given)


def test_the_errors_are_quoted_right():
    folder = Path(texts.__file__).parent
    files = [*folder.rglob("*.py"), folder.parent / "_extra_state.py"]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    assert (quotes := quotes_in("Errors")) and [q for q in quotes if q not in strings] == []
