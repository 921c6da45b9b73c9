"""What the modules in one call of `load_state_dict` have in common."""

from __future__ import annotations

import warnings
from collections.abc import Hashable

import torch

from ...common.recipe import DelayedScaling
from ..quantization import DelayedScalingRecipeState, FP8GlobalStateManager
from .missed_updates import Clock, idle_updates_matter
from .packing import pack
from .state import (
    MODES,
    TENSOR_KEYS,
    State,
    build_recipe,
    has_waiting_amaxes,
    history_length,
    slot_counts,
    tensors_of,
)

_PER_RANK_ADVICE = "Save with te.TESavePlanner() and load with te.TELoadPlanner()."


class Load:
    """One load of a model."""

    _latest: tuple[object, Load] | None = None

    def __init__(self) -> None:
        self._warned: set[Hashable] = set()
        self._templates: dict[Hashable, dict[str, DelayedScalingRecipeState]] = {}
        self.clock = Clock()
        # If another model is training already, its updates are not ours until ours runs too.
        if not FP8GlobalStateManager.quantization_state.global_amax_buffer:
            self.clock.start()

    @classmethod
    def of(cls, error_msgs: list[str]) -> Load:
        """The load under way. PyTorch passes all of its modules the same list for errors."""
        latest = cls._latest
        if latest is None or latest[0] is not error_msgs:
            latest = cls._latest = (error_msgs, cls())
        return latest[1]

    def warn_once(self, cause: Hashable, message: str) -> None:
        """Warn for the first module that has this cause, and not for the thousand after it."""
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(message, stacklevel=2)

    def warn_if_ranks_differed(self, state: State) -> None:
        """Warn about a state that may be another rank's."""
        if state["may_differ"] and state["world_size"] > 1 and not state["per_rank"]:
            self.warn_once(
                "ranks",
                "This FP8 state may have differed between the ranks that saved it (amaxes were not"
                " reduced over all ranks, or were waiting for the next reduction). A full state"
                " dict or a default DCP checkpoint holds one rank's copy, so the resume may not be"
                " exact. "
                + _PER_RANK_ADVICE,
            )

    def warn_of_early_cast(self) -> None:
        """Warn about FP8 weights that were cast with the scales from before this load."""
        self.warn_once(
            "early cast",
            "broadcast_from_rank0 casts FP8 weights before their scales are loaded, which rounds"
            " them. Now that the scales are loaded, repeat the call with a fresh copy of the state"
            " dict, or use a sharded checkpoint.",
        )

    def warn_if_updates_are_lost(self, state: State, recipe: DelayedScaling) -> None:
        """Warn about missed updates that a module cannot replay, as it is registered already."""
        if idle_updates_matter(recipe) or has_waiting_amaxes(state):
            self.warn_once(
                "missed updates",
                "This FP8 state was saved by a module that had not run since its own resume. To"
                " resume from it exactly, load it into a newly built model.",
            )

    def build_recipe_states(self, state: State) -> dict[str, DelayedScalingRecipeState]:
        """Put a state on the GPU, with one allocation and one copy."""
        key = (*state["recipe"].items(), *slot_counts(state).items())
        if key not in self._templates:
            recipe = build_recipe({**state["recipe"], "amax_history_len": history_length(state)})
            self._templates[key] = {
                way: DelayedScalingRecipeState(
                    recipe, mode=MODES[way], num_quantizers=slots, device=torch.device("meta")
                )
                for way, slots in slot_counts(state).items()
            }
        tensors, recipe_states = pack(tensors_of(state), "cuda"), {}
        for way, template in self._templates[key].items():
            scale_key, history_key = TENSOR_KEYS[way]
            built = recipe_states[way] = object.__new__(DelayedScalingRecipeState)
            vars(built).update(
                vars(template), scale=tensors[scale_key], amax_history=tensors[history_key]
            )
        return recipe_states
