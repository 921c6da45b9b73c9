"""The run of TransformerEngine#1860: FSDP2, delayed scaling, and DCP with its default planners."""

from support import case_jobs, gpu_job

gpu_job.skip_without_gpu()


def test_the_losses_are_those_of_the_uninterrupted_run(tmp_path):
    stages = {"train": 0, "resume": 1, "drop": 1}
    tasks = {phase: case_jobs.Task(phase, 2, stage) for phase, stage in stages.items()}
    case_jobs.run_cases("support.round_trip", tasks.values(), tmp_path)

    def losses(phase):
        return [result["value"] for result in case_jobs.results_of(tasks[phase], tmp_path)]

    assert losses("resume") == losses("train")
    assert losses("drop") != losses("train")
