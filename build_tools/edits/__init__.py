"""Our edits to upstream's files."""

from . import modules, operations, packaging_only, training

PACKAGE_EDITS = [*modules.EDITS, *operations.EDITS, *training.EDITS, *packaging_only.EDITS]
