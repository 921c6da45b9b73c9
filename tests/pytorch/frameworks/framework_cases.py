"""The cases: which framework saves, which one resumes, and how each is set up."""

import dataclasses
import importlib.util
import sys
from pathlib import Path

SAVE_EVERY, RESUME_STEP, LAST_STEP = 2, 4, 7
TORCHTITANS = ("torchtitan-0.2.2", "torchtitan-0.3.0", "torchtitan-0.4.0")
NEMO = "nemo_automodel-0.7.0"
INSTALLED_APART = (*TORCHTITANS, NEMO)
# For each framework: the script that drives it, and the packages that this imports.
SCRIPTS = {
    **dict.fromkeys(TORCHTITANS, ("in_torchtitan", ("torchdata", "tyro"))),
    "transformers": ("in_transformers", ("transformers", "accelerate")),
    "accelerate": ("in_accelerate", ("accelerate",)),
    "lightning": ("in_lightning", ("lightning",)),
    "megatron": ("in_megatron", ("megatron",)),
    NEMO: ("in_nemo_automodel", ("transformers", "torchdata")),
    "plain": ("in_plain_dcp", ()),
}


@dataclasses.dataclass(frozen=True)
class Setup:
    """The options go to the `train` function of the framework's script."""

    framework: str
    options: tuple
    ranks: int
    stock: bool
    environment: tuple


@dataclasses.dataclass(frozen=True)
class Case:
    saver: Setup
    loader: Setup
    expect: str


def setup(framework, ranks=2, stock=False, environment=(), **options):
    return Setup(framework, tuple(options.items()), ranks, stock, environment)


def case(saver, loader=None, expect="exact"):
    return Case(saver, loader or saver, expect)


def folder_of(framework):
    """Where qa/frameworks/install.sh has put a framework that it installs apart."""
    packages = (Path(entry, framework, framework.partition("-")[0]) for entry in sys.path)
    return next((package.parent for package in packages if package.is_dir()), None)


def missing_packages(framework):
    missing = [name for name in SCRIPTS[framework][1] if not importlib.util.find_spec(name)]
    return [framework] if framework in INSTALLED_APART and not folder_of(framework) else missing


CASES = {}

for name in TORCHTITANS:
    for mode in ("sync", "async", "pinned"):
        CASES[f"{name}-{mode}"] = case(setup(name, mode=mode))
# It stages a state dict from before training, on a thread beside the next step.
CASES["torchtitan-0.2.2-pinned"] = case(
    setup("torchtitan-0.2.2", mode="pinned"), expect="exact, or a warning at the save"
)

for name in ("transformers", "accelerate"):
    CASES[f"{name}-unsharded"] = case(setup(name, ranks=1, fsdp=None))
    CASES[f"{name}-full"] = case(setup(name, fsdp="FULL_STATE_DICT"))
    CASES[f"{name}-sharded"] = case(setup(name, fsdp="SHARDED_STATE_DICT"))

for name, ranks, fsdp, weights in (
    ("save_pretrained", 1, None, "save_pretrained"),
    ("from_pretrained", 2, "FULL_STATE_DICT", "checkpoint"),
    ("merge_fsdp_weights", 2, "SHARDED_STATE_DICT", "merge_fsdp_weights"),
):
    CASES[f"transformers-{name}"] = case(
        setup("transformers", ranks, fsdp=fsdp),
        setup("transformers", ranks, fsdp=fsdp, pretrained=weights),
    )

for name, fsdp in (("full", "FULL_STATE_DICT"), ("sharded", "SHARDED_STATE_DICT")):
    CASES[f"transformers-{name}-evaluation"] = case(
        setup("transformers", fsdp=fsdp, evaluate=True), expect="a warning at the save"
    )
CASES["transformers-sharded-evaluation-planners"] = case(
    setup(
        "transformers",
        environment=(("NVTE_USE_DCP_PLANNERS", "1"),),
        fsdp="SHARDED_STATE_DICT",
        evaluate=True,
    )
)

for api in ("trainer", "fabric"):
    full = setup("lightning", api=api, distributed=False)
    CASES[f"lightning-{api}"] = case(setup("lightning", api=api, distributed=True))
    CASES[f"lightning-{api}-full"] = case(full, expect="a warning at the resume")
    CASES[f"lightning-{api}-full-remedy"] = case(
        full, setup("lightning", api=api, distributed=False, remedy=True)
    )

CASES["nemo-torch_save"] = case(setup(NEMO, save_format="torch_save"))
CASES["nemo-safetensors"] = case(
    setup(NEMO, save_format="safetensors"), expect="a warning at the resume"
)
CASES["nemo-safetensors-remedy"] = case(setup(NEMO, save_format="safetensors", remedy=True))

MEGATRON = {
    "dense": {"ranks": 1},
    "dense-tp": {"tensor_parallel": 2},
    "dense-pp": {"stages": 2},
    "experts": {"ranks": 1, "experts": 4},
    "experts-tp": {"experts": 4, "tensor_parallel": 2},
    "experts-ep": {"experts": 4, "expert_parallel": 2},
}
OPT_IN = (("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1"),)
for name, options in MEGATRON.items():
    fork = setup("megatron", **options)
    CASES[f"megatron-{name}"] = case(fork)
    if name in ("dense-tp", "experts-ep"):
        stock = setup("megatron", stock=True, environment=OPT_IN, **options)
        CASES[f"megatron-{name}-from-stock"] = case(stock, fork)
        CASES[f"megatron-{name}-to-stock"] = case(fork, stock)

for name, layout in (
    ("torchtitan-0.2.2-sync", "torchtitan"),
    ("torchtitan-0.4.0-sync", "torchtitan"),
    ("accelerate-sharded", "accelerate"),
    ("lightning-fabric", "fabric"),
):
    plain = setup("plain", layout=layout)
    CASES[f"{name}-to-plain"] = case(CASES[name].saver, plain)
    CASES[f"{name}-from-plain"] = case(plain, CASES[name].saver)
