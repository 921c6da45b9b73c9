"""Take part in one save or one load of any planner that extends PyTorch's default ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

_ATTRIBUTE = "_te_extension"
Self = TypeVar("Self", bound="Extension")


class Extension:
    """Stands between DCP and a planner, from `set_up_planner` until `detach`.

    A framework's planner may override a method without calling the default one. So the methods
    that `EXTENDS` names are set on the planner object itself, where DCP finds them first. Each
    calls the planner's own method, which it has in `self.inner`. The planner keeps its class.
    """

    EXTENDS: ClassVar[tuple[str, ...]]

    def __init__(self, planner: Any) -> None:
        Extension.remove_from(planner)
        self.planner = planner
        self.inner: dict[str, Callable[..., Any]] = {
            name: getattr(planner, name) for name in self.EXTENDS
        }
        attributes = vars(planner)
        self._hidden = {name: attributes[name] for name in self.EXTENDS if name in attributes}
        attributes.update({name: getattr(self, name) for name in self.EXTENDS})
        attributes[_ATTRIBUTE] = self

    @classmethod
    def of(cls: type[Self], planner: object) -> Self | None:
        """The extension that a planner has at the moment."""
        return vars(planner).get(_ATTRIBUTE)

    @staticmethod
    def remove_from(planner: object) -> None:
        """Detach whatever a save or a load that has failed may have left on a planner."""
        if extension := Extension.of(planner):
            extension.detach()

    def detach(self) -> None:
        """Leave the planner as it was, so that nothing of ours keeps it or its tensors alive."""
        attributes = vars(self.planner)
        if attributes.get(_ATTRIBUTE) is self:
            for name in (*self.EXTENDS, _ATTRIBUTE):
                del attributes[name]
            attributes.update(self._hidden)
