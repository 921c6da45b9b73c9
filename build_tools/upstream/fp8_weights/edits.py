"""Load quantized weights from a DCP checkpoint that has another sharding."""

from ...editing import Edit
from .. import BASE, PYTORCH, run_in_qa


def _keep_slicing(file: str, cls: str, why: str, hashes: tuple[str, ...]) -> Edit:
    return Edit(
        why=f"leave {cls} as it is",
        file=f"{PYTORCH}/tensor/{file}",
        scope=f"{cls}.dequantize",
        action="after",
        text=f'''

            def __get_tensor_shard__(self, index):
                """{why}"""
                return self
        ''',
        hashes=hashes,
    )


EDITS = [
    Edit(
        why="have DCP load a quantized tensor whole",
        file=f"{PYTORCH}/quantized_tensor.py",
        scope="QuantizedTensor.untyped_storage",
        action="after",
        text='''

            def __get_tensor_shard__(self, index: Any) -> QuantizedTensor:
                """Tensor that ``torch.distributed.checkpoint`` saves, or loads into."""
                # pylint: disable=unused-argument
                from .tensor._dcp import get_tensor_shard

                return get_tensor_shard(self)
        ''',
        hashes=("c895853c864a",),
    ),
    _keep_slicing(
        "hybrid_tensor.py",
        "HybridQuantizedTensor",
        "Let DCP slice the sub-storages, since one cannot be restored from the other.",
        ("31a81ced8777",),
    ),
    _keep_slicing(
        "identity_tensor.py",
        "IdentityTensor",
        "Let DCP write to slices, which are views.",
        ("35e32596f4ad",),
    ),
    Edit(
        why="import the unifying of scales",
        file=BASE,
        mentions="Float8CurrentScalingQuantizer",
        action="before",
        text="from ..tensor._dcp import unify_current_scale",
        hashes=("cf7a18cb7d6c",),
    ),
    Edit(
        why="give loaded shards one scale",
        file=BASE,
        scope="TransformerEngineBaseModule._load_from_state_dict",
        action="append",
        text="""
            if self.primary_weights_in_fp8 and self.tp_size == 1:
                for param in self.parameters(recurse=False):
                    if isinstance(param, DTensor) and self.is_fsdp2:
                        unify_current_scale(param)
        """,
        hashes=("a257e5a62d51",),
    ),
    run_in_qa(
        "L1_pytorch_distributed_unittest",
        "pytest_test_cast_master_weights_to_fp8.xml",
        "tests/pytorch/distributed/test_dcp_fp8_weights.py",
    ),
]
