"""Our edits to upstream's files."""

from . import fp8_weights, modules, operations, packaging_only, tensor_parallel, training

PACKAGE_EDITS = [
    *modules.EDITS,
    *operations.EDITS,
    *training.EDITS,
    *fp8_weights.EDITS,
    *tensor_parallel.EDITS,
    *packaging_only.EDITS,
]
