"""Our edits to upstream's files. The module that an edit stands in says where it is bound."""

from . import packaging_only

PACKAGE_EDITS = [*packaging_only.EDITS]
