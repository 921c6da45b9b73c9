"""What the modules in one call of `load_state_dict` have in common."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from typing import Any

import torch

from ....common.recipe import DelayedScaling
from ...quantization import DelayedScalingRecipeState, FP8GlobalStateManager
from .. import activity
from ..packing import pack
from ..state import (
    MODES,
    PER_RANK_ADVICE,
    TENSOR_KEYS,
    InexactResumeWarning,
    State,
    build_recipe,
    has_waiting_amaxes,
    history_length,
    may_be_another_ranks,
    slot_counts,
    tensors_of,
)
from .missed_updates import Clock, idle_updates_matter


class Load:
    """One load of a model."""

    # Whether any module has been given FP8 state, and whether any has been given weights alone.
    has_state = False
    has_weights_without_key = False

    def __init__(self, call: object = None, previous: Load | None = None) -> None:
        self._warned: set[Hashable] = set()
        self._templates: dict[Hashable, dict[str, DelayedScalingRecipeState]] = {}
        self._call, self._moment, self._modules = call, activity.moment(), set[int]()
        # Loads with no step between them resume one run: a student and its teacher, say.
        follows = previous is not None and previous._moment[:2] == self._moment[:2]
        self.clock: Clock = previous.clock if previous and follows else Clock()
        self._warned_in_run: set[Hashable] = (
            previous._warned_in_run if previous and follows else set()
        )
        # If another model is training already, its updates are not ours until ours runs too.
        if not FP8GlobalStateManager.quantization_state.global_amax_buffer:
            self.start_clock()

    @classmethod
    def of(cls, module: Any, error_msgs: list[str] | None = None) -> Load:
        """The load under way. PyTorch passes all of its modules the same list for errors.

        Modules that are loaded one by one belong together until one of them comes again.
        """
        roster = FP8GlobalStateManager.quantization_state.roster
        load = roster.latest_load
        if (
            load is None
            or load._call is not error_msgs
            or load._moment != activity.moment()
            or (error_msgs is None and id(module) in load._modules)
        ):
            load = roster.latest_load = cls(error_msgs, load)
        load._modules.add(id(module))
        return load

    def start_clock(self) -> None:
        """From now on, every update is one that the loaded modules would have had."""
        FP8GlobalStateManager.quantization_state.roster.admit(self.clock)

    def warn_once(self, cause: Hashable, message: str) -> None:
        """Warn for the first module that has this cause, and not for the thousand after it."""
        if cause not in self._warned:
            warnings.warn(message, InexactResumeWarning, stacklevel=2)
            self._warned.add(cause)

    def warn_of_lacking_state(self, module: str) -> None:
        """Warn once, even if a framework has loaded the model in many calls."""
        self._warned = self._warned | self._warned_in_run
        self.warn_once(
            "lacking",
            f"The weights of {module} were loaded without FP8 state, and it now runs under delayed"
            " scaling. It goes on from the scales that it has, so this is not an exact resume. To"
            " resume exactly, keep the _extra_state keys when saving and loading, and call"
            " load_state_dict or set_state_dict with them. If this run only starts from those"
            " weights, nothing is wrong.",
        )
        self._warned_in_run.add("lacking")

    def warn_if_ranks_differed(self, state: State) -> None:
        """Warn about a state that may be another rank's."""
        if may_be_another_ranks(state):
            self.warn_once(
                "ranks",
                "This FP8 state may have differed between the ranks that saved it (amaxes were not"
                " reduced over all ranks, or were waiting for the next reduction). A full state"
                " dict or a default DCP checkpoint holds one rank's copy, so the resume may not be"
                " exact. "
                + PER_RANK_ADVICE,
            )

    def warn_of_early_cast(self) -> None:
        """Warn about FP8 weights that were cast with the scales from before this load."""
        self.warn_once(
            "early cast",
            "This load casts FP8 weights before their scales are known, as broadcast_from_rank0"
            " does, which rounds them. Now that the scales are loaded, repeat the call with a fresh"
            " copy of the state dict, or use a sharded checkpoint and call load_state_dict.",
        )

    def warn_of_changed_weights(self, module: str) -> None:
        """Warn about FP8 weights that were cast again after they were loaded."""
        self.warn_once(
            "changed weights",
            f"The FP8 weights of {module} have changed since they were loaded, so the resume is not"
            " exact. PyTorch initialises an optimizer with a step, which casts them again: take the"
            " optimizer's state dict before you load the model's.",
        )

    def warn_of_early_step(self, module: str) -> None:
        """Warn about FP8 weights that were cast with scales that had missed updates."""
        self.warn_once(
            "early step",
            f"The optimizer has updated the FP8 weights of {module}, which had not run in FP8 since"
            " the resume and had missed scale updates, so the resume is not exact. Run every module"
            " in FP8 in the first step, or set unused gradients to None.",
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
