"""The package is what its `__init__.py` says."""

import ast
import cProfile
import graphlib
import importlib.util
import pstats
from pathlib import Path

import transformer_engine.pytorch as te
from cpu_training import build, new_process, step, train
from transformer_engine.pytorch import checkpointing

FOLDER = Path(checkpointing.__file__).parent


def imports_of(path):
    package = ".".join([checkpointing.__name__, *path.parent.relative_to(FOLDER).parts])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def test_no_import_cycle_not_even_for_type_checking():
    paths = [path for path in FOLDER.rglob("*.py") if path.name != "__init__.py"]
    graph = {
        ".".join([checkpointing.__name__, *path.relative_to(FOLDER).with_suffix("").parts]): {
            *imports_of(path)
        }
        for path in paths
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    state, frameworks = (f"{checkpointing.__name__}.{name}" for name in ("state", "frameworks"))
    assert order.index(state) < order.index(frameworks)


def test_the_public_names_are_exported_and_documented():
    for name in checkpointing.__all__:
        public = getattr(checkpointing, name)
        assert getattr(te, name) is public
        assert issubclass(public, Exception) if "Error" in name else "te." in public.__doc__


def test_a_step_makes_no_call_for_each_module():
    def calls_in_a_step(modules):
        new_process()
        model = build(*["LayerNormMLP", "ops.BasicLinear"] * modules)
        model.load_state_dict(train(model).state_dict())
        train(model)
        with cProfile.Profile() as profile:
            step(model)
        rows = pstats.Stats(profile).stats.items()
        return sum(row[0] for (file, *_), row in rows if file.startswith(str(FOLDER)))

    assert 0 < calls_in_a_step(1) == calls_in_a_step(5)
