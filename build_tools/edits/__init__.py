"""Our edits to upstream's files."""

from . import fp8_weights, modules, operations, packaging_only, training

PACKAGE_EDITS = [
    *modules.EDITS,
    *operations.EDITS,
    *training.EDITS,
    *fp8_weights.EDITS,
    *packaging_only.EDITS,
]
