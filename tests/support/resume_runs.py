"""The runs of each case in `resume_cases`, for `case_jobs`. A name is RUN:CASE."""

from support.resume_cases import CASES
from support.resume_training import LAST_STEP, SAVE_STEP, Run, scales_of, weights_of


def finish(run):
    at_save = {"saved_weights": weights_of(run.model), "saved_scales": scales_of(run.model)}
    losses = run.train(range(SAVE_STEP, LAST_STEP))
    return {
        **at_save,
        "losses": losses,
        "weights": weights_of(run.model),
        "scales": scales_of(run.model),
    }


def uninterrupted(case, folder):
    run = Run(case, seed=0)
    if case.graphs:
        run.capture_graphs()
    run.train(range(SAVE_STEP))
    if case.validation:
        run.validate()
    saving = run.save(folder / "checkpoint")
    result = finish(run)
    if saving:
        saving.result()
    return result


def resumed(case, folder, drop_extra_state=False):
    checkpoint = folder / "checkpoint"
    if case.save_again and not drop_extra_state:
        between = Run(case, seed=2)
        between.load(checkpoint)
        checkpoint = folder / "saved-again"
        between.save(checkpoint)
    run = Run(case, seed=1)
    if case.graphs == "before load":
        run.capture_graphs()
    if case.rollback:
        run.train(range(20, 22))
    run.load(checkpoint, drop_extra_state)
    if case.graphs == "after load":
        run.capture_graphs()
    return finish(run)


RUNS = {
    "uninterrupted": uninterrupted,
    "resumed": resumed,
    "control": lambda case, folder: resumed(case, folder, drop_extra_state=True),
}


def run_case(name, folder):
    run, case = name.split(":")
    (folder / case).mkdir(parents=True, exist_ok=True)
    return RUNS[run](CASES[case], folder / case)
