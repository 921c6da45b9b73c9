"""Our edits to upstream's files. The module that an edit stands in says where it is bound."""

from . import core, earlier_releases, packaging_only, planners

CORE_EDITS = [
    *core.MODULE_EDITS,
    *core.CONSTRUCTION_EDITS,
    *core.OPERATION_EDITS,
    *core.OTHER_EDITS,
]
PACKAGE_EDITS = [*CORE_EDITS, *planners.EDITS, *earlier_releases.EDITS, *packaging_only.EDITS]
