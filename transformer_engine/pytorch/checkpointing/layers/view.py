"""What the other modules here need of a layer, whether it is a module or an operation."""

from __future__ import annotations

import abc
import contextlib
import weakref
from collections.abc import Callable, Container, Iterator
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import torch

from ...quantization import RecipeState
from ..format.state import FP8State, Tensors, Values, describe_recipe, history_length, recipe_name
from ..scale_updates import places
from ..scale_updates.buffers import Meta, buffers_in
from .records import Records

if TYPE_CHECKING:
    from ....common.recipe import DelayedScaling
    from ...module.base import TransformerEngineBaseModule
    from ...ops import BasicOperation

Layer: TypeAlias = "TransformerEngineBaseModule | BasicOperation"
Answer = TypeVar("Answer")

ATTENTION = "DotProductAttention"
_NO_CONTEXT = contextlib.nullcontext()

# Every living layer, in the order of construction.
_layers: weakref.WeakKeyDictionary[Layer, None] = weakref.WeakKeyDictionary()


class LayerView(abc.ABC):
    """A view of one layer's FP8 state. It is made for each use: what must last is in `records`."""

    def __init__(self, module: Layer) -> None:
        self.module = module
        self.kind = _kind_of(module.__class__)
        self.records: Records = module._fp8_records

    @abc.abstractmethod
    def metas(self) -> list[Meta]:
        """Return each ``fp8_meta`` that has a recipe state, the forward one first."""

    @abc.abstractmethod
    def delayed_slot_counts(self) -> dict[str, int] | None:
        """Return the slots that the layer has in each direction under DelayedScaling, if known."""

    @abc.abstractmethod
    def has_fp8_weights(self) -> bool:
        """Whether the layer was built to store its parameters in FP8."""

    @abc.abstractmethod
    def has_run(self) -> bool:
        """Whether an FP8 pass has set the layer up."""

    @abc.abstractmethod
    def is_provisional(self) -> bool:
        """Whether it has recipe states that no quantizer uses."""

    @abc.abstractmethod
    def set_provisional(self, recipe_states: dict[str, RecipeState]) -> None:
        """Put each direction's recipe state where the layer keeps it. With none, remove them."""

    @abc.abstractmethod
    def set_up(self) -> None:
        """Build the buffers of the open autocast's recipe, and put any waiting values into them."""

    def gathered_weight_slots(self) -> Container[int]:
        """Return the forward slots in which an amax may wait, and be the same on every rank."""
        return ()

    def has_use_for(self, state: FP8State) -> bool:
        """Whether a checked state is any more to this layer than an empty one."""
        return True

    def receiving(self, state: FP8State | None) -> contextlib.AbstractContextManager[None]:
        """Around the writing of a state into the layer."""
        return _NO_CONTEXT

    def setting_up_early(self) -> contextlib.AbstractContextManager[None]:
        """Around a set-up that is not part of a pass."""
        return _NO_CONTEXT

    def restore_parked(self, plain: Values) -> None:  # noqa: B027
        """Give a copy the recipe states that its original had parked."""

    def buffers(self) -> Tensors:
        """Return the layer's scales and amax histories, which the kernels use."""
        buffers: Tensors = {}
        for meta in self.metas():
            buffers |= buffers_in(meta)
        return buffers

    def is_waiting(self) -> bool:
        """Whether a state waits for the next FP8 pass."""
        return self.records.lifecycle.waiting is not None

    def is_running(self) -> bool:
        """Whether the buffers are those of the live recipe."""
        return self.records.lifecycle.waiting is None and self.has_run()

    def has_frozen_weights(self) -> bool:
        """Whether none of the layer's own parameters trains."""
        return not any(p is not None and p.requires_grad for p in self.module._parameters.values())

    def title(self) -> str:
        """Return how a message names the layer."""
        kind = type(self.module).__name__
        name = self.records.last_load.name
        return f"{kind} {name!r}" if name else kind

    def recipe_name(self) -> str:
        """Return the name of the user's recipe. Attention keeps one of its own making beside it."""
        meta = self.metas()[0]
        recipe = meta.get("recipe") or meta["scaling_fwd"].recipe
        return recipe_name(recipe if recipe.custom() else meta.get("global_recipe", recipe))

    def recipe_and_group(self) -> tuple[DelayedScaling, places.Group]:
        """Return the recipe by which a layer's buffers are updated, and their amax group."""
        meta = self.metas()[0]
        registered = places.registered_with(meta)
        if registered is not None:
            return registered
        recipe_state = meta.get("scaling_fwd") or meta["scaling_bwd"]
        inner_recipe = getattr(recipe_state, "_inner_delayed_scaling_recipe", None)
        return inner_recipe or meta.get("recipe") or recipe_state.recipe, meta.get("fp8_group")

    def describe(self, recipe: DelayedScaling, buffers: Tensors) -> Values:
        """Return the `recipe` of a saved state, for what `recipe_and_group` has returned."""
        settings = describe_recipe(recipe)
        settings.update(amax_history_len=history_length(buffers), name=self.recipe_name())
        return settings


def add_layer(module: Layer) -> None:
    """Called for each layer that is constructed or copied."""
    _layers[module] = None


def is_layer(module: torch.nn.Module) -> bool:
    """Whether a module is one of Transformer Engine's that can have FP8 state."""
    return module in _layers


def living_layers() -> list[Layer]:
    """Return every layer of this process. It is safe on another thread, as of an `async_save`."""
    return [module for reference in _layers.keyrefs() if (module := reference()) is not None]


def outside_inference_mode() -> contextlib.AbstractContextManager[None]:
    """Make tensors that can be written to later. The gradient mode stays as it is."""
    return _leaving_inference_mode() if torch.is_inference_mode_enabled() else _NO_CONTEXT


@contextlib.contextmanager
def _leaving_inference_mode() -> Iterator[None]:
    with_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        yield


def cached_by_class(function: Callable[[type], Answer]) -> Callable[[type], Answer]:
    """Cache a function of a class, without keeping the class alive as `functools.cache` would.

    A parametrized module has a class of its own, which refers to the module.
    """
    answers: weakref.WeakKeyDictionary[type, Answer] = weakref.WeakKeyDictionary()

    def cached(cls: type) -> Answer:
        answer = answers.get(cls)
        return answers.setdefault(cls, function(cls)) if answer is None else answer

    return cached


@cached_by_class
def _kind_of(cls: type) -> str:
    """The Transformer Engine class that a layer extends, such as "Linear" or "ops.BasicLinear"."""
    base = next(c for c in cls.__mro__ if c.__module__.startswith("transformer_engine."))
    return f"ops.{base.__name__}" if ".ops." in base.__module__ else base.__name__
