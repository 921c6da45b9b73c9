"""Have the load planner of the first pull request write each FP8 weight as a whole."""

from ...editing import Edit
from .. import PYTORCH, run_in_qa
from ..line_edits import LineEdit

_PLANNER = f"{PYTORCH}/fp8_checkpoint.py"

EDITS: list[Edit | LineEdit] = [
    Edit(
        why="import the planner for FP8 weights",
        file=_PLANNER,
        mentions="BasicOperation",
        action="after",
        text="from .tensor._dcp import FP8WeightLoadPlanner",
        hashes=None,
    ),
    Edit(
        why="drop the import of the default planner",
        file=_PLANNER,
        mentions="DefaultLoadPlanner",
        action="replace",
        text="from torch.distributed.checkpoint import LoadPlan, ReadItem",
        hashes=None,
    ),
    LineEdit(
        why="extend the planner for FP8 weights",
        file=_PLANNER,
        lines=2,
        digest="50c68962f2b3",
        text='''\
class TELoadPlanner(FP8WeightLoadPlanner):
    """Load planner for ``torch.distributed.checkpoint`` that takes FP8 state of any size.

    It also loads FP8 weights (per-tensor or block scaling) that were saved with another sharding.
''',
    ),
    run_in_qa(
        "L1_pytorch_distributed_unittest",
        "pytest_test_cast_master_weights_to_fp8.xml",
        "tests/pytorch/distributed/test_dcp_fp8_weights.py",
    ),
]
