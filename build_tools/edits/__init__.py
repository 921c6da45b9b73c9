"""Our edits to upstream's files. Those that name a `commit` go upstream with it."""

from . import earlier_releases, exports, modules, operations, packaging_only, training

UPSTREAM_EDITS = [*modules.EDITS, *operations.EDITS, *training.EDITS, *exports.EDITS]
PACKAGE_EDITS = [*UPSTREAM_EDITS, *earlier_releases.EDITS, *packaging_only.EDITS]
