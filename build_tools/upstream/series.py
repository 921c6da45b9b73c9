"""The commits for upstream: which of our files each one adds, and which commits it needs.

A file lands whole, and no later commit changes it. Only the package's `__init__.py` grows, by the
import of each new layer. Each edit to upstream's files names its commit itself.
"""

from dataclasses import dataclass

SOURCE = "transformer_engine/pytorch/checkpointing"
_TESTS = "tests/pytorch"


@dataclass(frozen=True)
class Commit:
    name: str
    # Words: commits; modules of the package; modules in tests/pytorch/checkpointing.
    needs: str
    source: str
    tests: str
    # In tests/pytorch.
    gpu_tests: str = ""

    def source_files(self) -> list[str]:
        return [f"{SOURCE}/{name}.py" for name in self.source.split()]

    def test_files(self) -> list[str]:
        on_cpu = [f"checkpointing/{name}" for name in self.tests.split()]
        return [f"{_TESTS}/{name}.py" for name in [*on_cpu, *self.gpu_tests.split()]]


def _in_dcp_resume(names: str) -> str:
    return " ".join(f"distributed/dcp_resume/{name}" for name in names.split())


SERIES = [
    Commit(
        "native-dict",
        needs="",
        source="state recipes modules/__init__ modules/reading",
        tests="conftest without_gpu cpu_training test_dict_form",
        gpu_tests=_in_dcp_resume("gpu_job test_round_trip"),
    ),
    Commit(
        "checks",
        needs="native-dict",
        source="validation slots hooks activity modules/session modules/fitting",
        tests="test_checks",
    ),
    Commit("packing", "checks", "packing modules/packed_buffers", "test_packing"),
    Commit(
        "phases", "packing", "modules/lifecycle modules/owner modules/module_owner", "test_phases"
    ),
    Commit("graphs", "phases", "modules/graphs", "test_graphs"),
    Commit(
        "operations",
        needs="phases",
        source="modules/operation_owner save_warning weights/__init__ weights/tensors",
        tests="test_resume",
    ),
    Commit(
        "old-pickles",
        needs="operations",
        source="forms/__init__ forms/pickle_reader forms/old_pickles",
        tests="test_old_releases",
    ),
    Commit("old-states", "old-pickles", "modules/old_states", "test_old_states"),
    Commit(
        "forms",
        needs="old-states",
        source=(
            "forms/tensor_form forms/pickle_form forms/codec forms/switch callers modules/saving"
        ),
        tests="test_formats",
    ),
    Commit("state-first", "forms", "modules/loading", "test_state_first"),
    Commit(
        "registration",
        needs="operations",
        source="modules/registration modules/stopped_scales",
        tests="test_registration",
    ),
    Commit(
        "missed-updates",
        "state-first registration",
        "modules/missed_updates",
        "test_missed_updates",
    ),
    Commit("roster", "missed-updates", "modules/roster", "test_roster"),
    Commit("lacking", "missed-updates", "modules/visits modules/lacking", "test_lacking"),
    Commit(
        "entries",
        needs="state-first",
        source="entries/__init__ entries/dict_entry entries/tensor_entry entries/making",
        tests="ways_to_save test_entries",
    ),
    Commit(
        "load-planner",
        needs="entries lacking",
        source="planners/__init__ planners/ranks planners/load",
        tests="test_load_planner",
    ),
    Commit(
        "save-planner",
        "load-planner",
        "planners/unmarked_shards planners/save",
        "test_save_planner",
    ),
    Commit(
        "loads-in-place",
        needs="entries lacking",
        source="in_place/__init__ in_place/transfers in_place/link in_place/search in_place/loads",
        tests="test_loads_in_place",
    ),
    Commit("cached-saves", "loads-in-place save-planner", "in_place/saves", "test_cached_saves"),
    Commit("default-planners", "cached-saves", "planners/defaults", "test_default_planners"),
    Commit(
        "weight-warnings",
        needs="loads-in-place",
        source="weights/transposes weights/dequantizing",
        tests="test_weight_warnings",
    ),
    Commit(
        "fp8-weights",
        needs="weight-warnings cached-saves roster graphs",
        source="weights/pieces weights/recasting weights/early_steps",
        tests="test_fp8_weights",
        gpu_tests=_in_dcp_resume(
            "resume_cases resume_training run_resume test_dcp_resume scenarios test_scenarios"
            " random_runs test_random_runs"
        ),
    ),
    Commit(
        "frameworks",
        needs="fp8-weights default-planners",
        source="frameworks",
        tests="test_callers test_layers",
        gpu_tests="checkpointing_gpu/test_on_gpu",
    ),
]
