"""Host memory for snapshots, cut from huge pages: small pages' faults take a fifth of a save."""

from __future__ import annotations

import contextlib
import mmap

import numpy as np

_HUGE_PAGE_BYTES = 2 * 2**20
_pages: dict[str, memoryview[float]] = {}


def new_floats(count: int) -> memoryview[float]:
    """Memory that is never handed out again. A page is freed with the last of its parts."""
    # Taking the page out keeps other threads and signal handlers from cutting the same part.
    page = _pages.pop("unused", None)
    if page is None or len(page) < count:
        page = _new_page(max(4 * count, _HUGE_PAGE_BYTES))
    _pages["unused"] = page[count:]
    return page[:count]


def _new_page(size: int) -> memoryview[float]:
    # A huge page must be aligned. What is mapped around it is never touched, and costs nothing.
    block = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    # Kernels and builds of Python may lack huge pages.
    with contextlib.suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    start = -np.frombuffer(block, np.uint8).ctypes.data % _HUGE_PAGE_BYTES
    return memoryview(block)[start : start + size].cast("f")
