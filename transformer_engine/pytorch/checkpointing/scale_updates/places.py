"""The entries of upstream's global buffers, which decide what an update reaches and reduces.

Upstream keeps three lists for each direction, recipe and amax group: of the newest amaxes, of the
histories and of the scales. A layer registers by appending its tensors to them. The ranks of a
group reduce a whole list as one vector, so its length and order must be the same on all of them.

An autocast key names a recipe and a group. A buffer key is a direction and an autocast key.
"""

from __future__ import annotations

import dataclasses
from typing import TypeAlias

import torch
import torch.distributed as dist

from ....common.recipe import DelayedScaling
from ...quantization import FP8GlobalStateManager as manager
from ..format.state import MODES, TENSOR_KEYS, FP8State, Tensors, describe_recipe, ranks_in_job
from ..job import current_job
from .buffers import Meta, buffers_in

Group: TypeAlias = "dist.ProcessGroup | None"

# Upstream's key in the ``fp8_meta`` of a registered layer. Its value is a list with an index and a
# buffer key for each direction.
POSITIONS = manager.get_buffer_info()


@dataclasses.dataclass(eq=False)
class Place:
    """One entry of the global buffers."""

    buffer_key: str
    index: int
    # The list of positions of the layer that is registered here, if there is one.
    positions: list[int | str] | None = None
    # Whether it is kept free for whichever of several layers runs first, and then the waiting
    # amaxes of the one whose values it was given.
    is_shared: bool = False
    loaded_amaxes: torch.Tensor | None = None

    @classmethod
    def append(cls, buffer_key: str, scale: torch.Tensor, history: torch.Tensor) -> Place:
        """Add an entry for these tensors at the end of the global buffers."""
        for buffers, tensor in zip(_global_buffers(), (history[0], history, scale)):
            buffers.setdefault(buffer_key, []).append(tensor)
        place = cls(buffer_key, len(_scales(buffer_key)) - 1)
        current_job().places[id(scale)] = place
        return place

    @property
    def direction(self) -> str:
        """Either "fwd" or "bwd"."""
        return direction_of(self.buffer_key)

    def is_current(self) -> bool:
        """Whether the entry is still there, which it is not after a reset of the global state."""
        return _place_at(self.buffer_key, self.index) is self

    def tensors(self) -> Tensors:
        """Return the scale and the history that the updates go to."""
        _, histories, scales = _global_buffers()
        scale_key, history_key = TENSOR_KEYS[self.direction]
        return {
            scale_key: scales[self.buffer_key][self.index],
            history_key: histories[self.buffer_key][self.index],
        }

    def fits(self, tensors: Tensors) -> bool:
        """Whether the entry is current, and has as many slots as a layer with these tensors."""
        scale = tensors.get(TENSOR_KEYS[self.direction][0])
        if scale is None or not self.is_current():
            return False
        return len(scale) == len(_scales(self.buffer_key)[self.index])

    def put(self, scale: torch.Tensor, history: torch.Tensor) -> None:
        """Have the updates go to other tensors."""
        places = current_job().places
        del places[id(_scales(self.buffer_key)[self.index])]
        places[id(scale)] = self
        for buffers, tensor in zip(_global_buffers(), (history[0], history, scale)):
            buffers[self.buffer_key][self.index] = tensor

    def give_to(self, positions: list[int | str]) -> None:
        """Note which layer is registered here, and write the entry's index into its positions."""
        self.positions = positions
        self.is_shared = False
        self.loaded_amaxes = None
        positions[positions.index(self.buffer_key) - 1] = self.index

    def vacate(self) -> None:
        """Keep the updates from the layer that is registered here, and keep the entry itself."""
        scale, history = self.tensors().values()
        with torch.inference_mode(False):
            self.put(scale.clone(), torch.zeros_like(history))
        self.positions = None


def _global_buffers() -> tuple[dict[str, list[torch.Tensor]], ...]:
    state = manager.quantization_state
    return state.global_amax_buffer, state.global_amax_history_buffer, state.global_scale_buffer


def _scales(buffer_key: str) -> list[torch.Tensor]:
    return manager.quantization_state.global_scale_buffer.get(buffer_key, [])


def _place_at(buffer_key: str, index: int) -> Place | None:
    scales = _scales(buffer_key)
    return current_job().places.get(id(scales[index])) if index < len(scales) else None


def remove_last(buffer_key: str) -> None:
    """Take back the entry that upstream has just appended, as it may belong in another place."""
    for buffers in _global_buffers():
        buffers[buffer_key].pop()


def rearrange(places: list[Place]) -> None:
    """Move entries that have one buffer key among their own indices, into the order of the list."""
    indices = sorted(place.index for place in places)
    for buffers in _global_buffers():
        entries = [buffers[place.buffer_key][place.index] for place in places]
        for place, index, entry in zip(places, indices, entries):
            buffers[place.buffer_key][index] = entry
    for place, index in zip(places, indices):
        place.index = index
        if place.positions is not None:
            place.give_to(place.positions)


def places_of(meta: Meta) -> list[Place]:
    """Return the entries in which an ``fp8_meta`` is registered.

    A copy of a layer has none, as its positions are the original's.
    """
    positions = meta.get(POSITIONS, ())
    places = map(_place_at, positions[1::2], positions[::2])
    return [place for place in places if place is not None and place.positions is positions]


def is_updated(meta: Meta) -> bool:
    """Whether updates reach the scales that a layer has now. A new recipe may give it others."""
    places = places_of(meta)
    if not places:
        return False
    recipe_state = meta.get(f"scaling_{places[0].direction}")
    return getattr(recipe_state, "scale", None) is _scales(places[0].buffer_key)[places[0].index]


def buffers_for(meta: Meta, buffer_key: str) -> Tensors:
    """Return a layer's scale and history in the direction of a buffer key."""
    buffers = buffers_in(meta)
    return {key: buffers[key] for key in TENSOR_KEYS[direction_of(buffer_key)]}


def direction_of(buffer_key: str) -> str:
    """Return "fwd" or "bwd"."""
    return "fwd" if buffer_key.startswith(MODES["fwd"]) else "bwd"


def buffer_key_for(direction: str, key: str) -> str:
    """Return the buffer key for a direction and an autocast key."""
    return f"{MODES[direction]}_{key}"


def autocast_key_of(buffer_key: str) -> str:
    """Return the part of a buffer key that names the recipe and the group."""
    return buffer_key.partition("_")[2]


def recipe_and_group(key: str) -> tuple[DelayedScaling, Group]:
    """Return what an autocast key stands for."""
    return manager.quantization_state.autocast_arguments[key]


def registered_with(meta: Meta) -> tuple[DelayedScaling, Group] | None:
    """Return the recipe and the amax group with which a layer has registered, if it has."""
    positions = meta.get(POSITIONS)
    if not positions:
        return None
    return manager.quantization_state.autocast_arguments.get(autocast_key_of(positions[1]))


def keys_of_recipe(state: FP8State) -> list[str]:
    """Return the keys of the autocasts so far whose recipe has the settings of a saved state."""
    return [
        key
        for key, (recipe, _) in manager.quantization_state.autocast_arguments.items()
        if recipe.delayed() and describe_recipe(recipe).items() <= state.recipe.items()
    ]


def size_of(group: Group) -> int:
    """Return the number of ranks in an amax group. None stands for the whole job."""
    return dist.get_world_size(group) if ranks_in_job() > 1 else 1


def is_reduced(reduce_amax: bool, group: Group) -> bool:
    """Whether an update starts a collective, given the recipe's setting and the amax group."""
    return reduce_amax and size_of(group) > 1
