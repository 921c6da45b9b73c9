"""Load pickled delayed-scaling state without running the pickle."""

from ...editing import Edit
from .. import BASE, ONE_LINE, PYTORCH, run_in_qa

_OP = f"{PYTORCH}/ops/op.py"
_MODULE_LOAD = "TransformerEngineBaseModule.set_extra_state"
_OP_LOAD = "BasicOperation.set_extra_state"

_IMPORTS = """
    from .._extra_state import is_stateless_recipe
    from .._extra_state_pickle import load_pickled_extra_state
"""
_LOAD = "state = load_pickled_extra_state(state, context)"
_FAQ = """
    Pickled FP8 metadata is read as data, without running code from the checkpoint. Metadata that refers to other code, such as a function in a `DelayedScaling` recipe, needs `NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE=1`. Set that only for checkpoints that you trust.

"""  # noqa: E501


def _replace(why: str, file: str, scope: str, mentions: str, text: str, digest: str) -> Edit:
    return Edit(why, file, "replace", text, scope, mentions, (digest,))


EDITS = [
    _replace("import the reader", BASE, "", "_extra_state", _IMPORTS, "ea2ace1d152f"),
    _replace("drop an unused import", BASE, "", "io", "", "62cd3ae40297"),
    _replace("read a module's pickle", BASE, _MODULE_LOAD, "BytesIO", _LOAD, "1012693dfc3e"),
    _replace("import the reader", _OP, "", "_extra_state", _IMPORTS, "d268a87cd4f8"),
    _replace("leave the bytes to the reader", _OP, _OP_LOAD, "tobytes", "", "3f6e7de57680"),
    _replace(
        "leave the policy to it",
        _OP,
        _OP_LOAD,
        "should_load_extra_state_pickle",
        "",
        "9becfe072ef8",
    ),
    _replace("read an operation's pickle", _OP, _OP_LOAD, "loads", _LOAD, "fd165bc4023b"),
    _replace(
        "correct a comment",
        _OP + ONE_LINE,
        "",
        "unsafe loading",
        "# Deserialize state",
        "4107577bcc51",
    ),
    Edit(
        why="say when the flag is needed",
        file="docs/faq.rst",
        mentions="Here is a full list",
        action="before",
        text=_FAQ,
        hashes=None,
    ),
    run_in_qa(
        "L0_pytorch_unittest",
        "pytest_test_partial_cast.xml",
        "tests/pytorch/test_extra_state_pickle.py",
    ),
]
