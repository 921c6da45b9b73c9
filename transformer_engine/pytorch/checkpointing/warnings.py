"""Every warning's text, and the one way to give it."""

import warnings
from collections.abc import Hashable

from .job import current_job, moment


class InexactResumeWarning(UserWarning):
    """A run that is resumed from this checkpoint may differ from the uninterrupted one.

    To make every such warning fatal:

    .. code-block:: python

        warnings.simplefilter("error", te.InexactResumeWarning)
    """


NO_STATE = (
    "The weights of {} were loaded without FP8 state, and it now runs under delayed scaling. It"
    " goes on from the scales that it has, so this is not an exact resume. To resume exactly, keep"
    " the _extra_state keys when saving and loading, or use te.save_fp8_state and"
    " te.load_fp8_state. If this run only starts from those weights, nothing is wrong."
)
OPTIMIZER_ALONE = (
    "The optimizer continues an earlier run, but the FP8 state of {} was not loaded with it, so the"
    " resume is not exact. Keep the _extra_state keys when saving and loading. If a framework drops"
    " them, give Transformers' Trainer callbacks=[te.trainer_callback()] when it saves and when it"
    " resumes. Elsewhere, call te.save_fp8_state(model, folder) after the save and"
    " te.load_fp8_state(model, folder) after the load."
)
OTHER_RECIPE = (
    "The FP8 recipe is not the one that the checkpoint was saved with: {}. The live recipe wins,"
    " and the saved scales are kept where it has a place for them."
)
LOST_RANKS = (
    "The FP8 state of {} may have differed between the ranks that saved it, and this checkpoint"
    " does not hold this rank's, so the resume may not be exact. Save a sharded state dict with DCP"
    " on every rank, or reduce amaxes over all ranks."
)
ONLY_RANK_0 = (
    "Other ranks have loaded rank 0's FP8 state of {}, from which their own may have differed, so"
    " the resume may not be exact. Save a sharded state dict with DCP on every rank, or reduce"
    " amaxes over all ranks."
)
OTHER_STEPS = (
    "The files {} and {} were written at different steps, so the resume is not exact. A save may"
    " have been interrupted. Resume from an earlier checkpoint."
)
UNREDUCED = (
    "A loaded {} has amaxes that the ranks had yet to reduce, and has missed the update that would"
    " have done so. Each rank goes on with its own, so the resume is not exact. Save outside"
    " te.autocast, and right after a training step."
)
SAFETENSORS = (
    "Values such as {!r} may differ between ranks, and safetensors keep one rank's, so this"
    " checkpoint may not resume exactly. To resume from it, save it with DCP's default writer."
)
OTHER_RANKS = (
    "Values such as {!r} differed between the {} ranks that saved them, and this job has {}, so the"
    " resume is not exact. FP8 state is merged by taking the largest amax and the smallest scale,"
    " and other values are the first rank's. Resume on the ranks that saved."
)
OTHER_SPLIT = (
    "Values such as {!r} differed between ranks when they were saved with a tensor-parallel size of"
    " {}, and this model is split another way, so the resume is not exact. FP8 state is merged by"
    " taking the largest amax and the smallest scale. Check that each rank has the experts and the"
    " other values that it should."
)
OLD_PLAN = (
    "This saver uses a plan from an earlier save, in which {!r} had another size, so this"
    " checkpoint loses that FP8 state. Turn the saver's cache of plans off, or make its first save"
    " after the first FP8 step."
)
OTHER_MODULES = (
    "The ranks of an amax group have loaded FP8 state for different modules, or different state for"
    " one, so the resume may not be exact. {}"
)
OLD_STATE_DICT = (
    "This state dict was taken before the last training step. Its weights have followed the model,"
    " but its FP8 state (such as that of {!r}) cannot here, so it will not resume exactly. Take a"
    " new state dict."
)
EVALUATED = (
    "The resumed {} was evaluated in FP8 and stayed in eval() mode, so that evaluation went into"
    " its scales, and now it trains. The resume is not exact. Call train() after an evaluation."
)
COPY_ROLLED_BACK = (
    "{} is a copy of another model, and was rolled back to a checkpoint from before its first FP8"
    " pass. On several ranks, the scales of a copy stand still until it trains, so the resume is"
    " not exact. Build that model anew before the load."
)
EARLY_STEP = (
    "The optimizer has updated the FP8 weights of {}, which has not run in FP8 since the resume and"
    " has missed scale updates, so the resume is not exact. Run every module in FP8 in the first"
    " step, or set unused gradients to None."
)
LATE_GROUP = (
    "{} has FP8 weights, and its te.autocast was not entered in the first step after the resume. A"
    " checkpoint does not name that amax group, so its scales were updated in a smaller one, and"
    " the resume may not be exact. Enter every te.autocast in that step, even if its layers are"
    " idle."
)
ROUNDED_WEIGHTS = (
    "FP8 weights such as {!r} are rounded anew, so the resume is not exact: {}. Save a sharded"
    " state dict, and load it into the model's own on as many ranks."
)


def warn_once(
    text: str,
    *fields: object,
    at: Hashable = None,
    category: type[Warning] = InexactResumeWarning,
) -> None:
    """Warn for the first module of a load or a save, and not for the thousand after it.

    Args:
        text: One of the texts in this module. docs/messages.md has a row for each.
        fields: The values for its braces.
        at: What stands for that load or save. By default it is the present moment, as a framework
            may load one model in many calls.
        category: A plain `UserWarning` is for what may not be a resume at all.
    """
    given = current_job().warnings_given
    key = (text, at or moment())
    if key not in given:
        warnings.warn(text.format(*fields), category, stacklevel=2)
        given.add(key)


def has_warned(text: str, at: Hashable) -> bool:
    """Whether `warn_once` has given a warning for the load or the save that `at` stands for."""
    return (text, at) in current_job().warnings_given
