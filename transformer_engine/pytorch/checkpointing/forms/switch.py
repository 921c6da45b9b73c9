"""Choose the form in which a state is saved."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...export import is_in_onnx_export_mode
from ..callers import DCP, frames

FORMAT_ENV = "NVTE_EXTRA_STATE_FORMAT"
FORMATS = ("dict", "tensor", "pickle")

# Each may name the form that the present caller needs.
callers_needs: list[Callable[[], str | None]] = []
# The switches that are open, oldest first: each one's thread and form.
_open: dict[object, tuple[int, str]] = {}


@contextmanager
def extra_state_format(name: str) -> Iterator[None]:
    """Choose the form of FP8 state in ``get_extra_state()`` and ``state_dict()``.

    The choice holds on this thread, and on the thread of a ``dcp.async_save`` that runs meanwhile.
    Outside this context, ``NVTE_EXTRA_STATE_FORMAT`` chooses. With neither, the form is the dict,
    unless the caller is known to need another. Loading recognises every form.

    .. code-block:: python

        with te.extra_state_format("tensor"):
            safetensors.torch.save_file(model.state_dict(), path)

    Parameters
    ----------
    name : {"dict", "tensor", "pickle"}
        ``"dict"`` holds CPU tensors and plain values. ``"tensor"`` is a ``uint8`` tensor with no
        pickle, for tools that accept only tensors. ``"pickle"`` is the form of earlier releases.
    """
    switch = object()
    _open[switch] = threading.get_ident(), _checked(name, "extra_state_format")
    try:
        yield
    finally:
        del _open[switch]


def chosen_format() -> str | None:
    """The form that the user has chosen or the caller needs. With none, the dict will do."""
    name = _switched_format() or os.environ.get(FORMAT_ENV)
    if name and name != "dict":
        return _checked(name, FORMAT_ENV)
    # The exporter treats every value in a state dict as a tensor.
    if is_in_onnx_export_mode():
        return "tensor"
    for need in callers_needs:
        name = name or need()
    return name or None


def _switched_format() -> str | None:
    switches = list(_open.values())
    own = [switch for switch in switches if switch[0] == threading.get_ident()]
    if switches and not own and _works_for_dcp():
        own = switches
    return own[-1][1] if own else None


def _works_for_dcp() -> bool:
    """Whether a pool runs one of DCP's functions on this thread, as it does for `async_save`."""
    calls = itertools.pairwise(module for module, _ in frames())
    return any(
        callee.startswith(DCP) and caller == "concurrent.futures.thread" for callee, caller in calls
    )


def _checked(name: str, source: str) -> str:
    if name not in FORMATS:
        raise ValueError(f"{source} must be one of {', '.join(FORMATS)}, but is {name!r}.")
    return name
