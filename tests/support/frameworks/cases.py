"""The cases: which framework saves, which one resumes, and how each is set up."""

import dataclasses
import importlib.util
import sys
from pathlib import Path

SAVE_EVERY = 2
RESUME_STEP = 4
LAST_STEP = 7
TORCHTITANS = ("torchtitan-0.2.2", "torchtitan-0.3.0", "torchtitan-0.4.0")
NEMO = "nemo_automodel-0.7.0"
DEEPSPEED = "deepspeed-0.20.4"
RESILIENCY = "nvidia_resiliency_ext-0.4.1"
TORCHFT = "torchft-0.2.0"
MODELOPT = "modelopt-0.49.0"
INSTALLED_APART = (*TORCHTITANS, NEMO, DEEPSPEED, RESILIENCY, TORCHFT, MODELOPT)
# For each framework: the script that drives it, and the packages that this imports.
SCRIPTS = {
    **dict.fromkeys(TORCHTITANS, ("in_torchtitan", ("torchdata", "tyro"))),
    "transformers": ("in_transformers", ("transformers", "accelerate", "peft")),
    "accelerate": ("in_accelerate", ("accelerate",)),
    "lightning": ("in_lightning", ("lightning",)),
    "megatron": ("in_megatron", ("megatron",)),
    NEMO: ("in_nemo_automodel", ("transformers", "torchdata")),
    DEEPSPEED: ("in_deepspeed", ()),
    "megatron-fsdp": ("in_megatron_fsdp", ("megatron",)),
    RESILIENCY: ("in_resiliency_ext", ("psutil",)),
    TORCHFT: ("in_torchft", ()),
    MODELOPT: ("in_modelopt", ("megatron",)),
    "fsdp1": ("in_fsdp1", ()),
    "pipelining": ("in_pipelining", ()),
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
    """A case that is not exact must warn when it resumes."""

    saver: Setup
    loader: Setup
    is_exact: bool


def setup(framework, ranks=2, stock=False, environment=(), **options):
    return Setup(framework, tuple(options.items()), ranks, stock, environment)


def case(saver, loader=None, is_exact=True):
    return Case(saver, loader or saver, is_exact)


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

backend = setup("torchtitan-0.4.0", mode="torch_checkpointing")
CASES["torchtitan-0.4.0-torch_checkpointing"] = case(backend)

CASES["resiliency-ext"] = case(setup(RESILIENCY, caches_plans=False))
CASES["resiliency-ext-cached-plans"] = case(setup(RESILIENCY, caches_plans=True))
CASES["torchft"] = case(setup(TORCHFT))
CASES["modelopt"] = case(setup(MODELOPT, ranks=1))
for name in ("sharded", "full"):
    CASES[f"fsdp1-{name}"] = case(setup("fsdp1", files=name))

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
    CASES[f"transformers-{name}-evaluation"] = case(setup("transformers", fsdp=fsdp, evaluate=True))

CASES["accelerate-fp8"] = case(setup("accelerate", 1, fsdp=None, switch=True))
switched = setup("transformers", 1, switch=True)
CASES["transformers-fp8"] = case(switched, is_exact=False)
# The file has the state, so the callback mends a checkpoint that was saved without it.
CASES["transformers-fp8-callback"] = case(
    switched, setup("transformers", 1, switch=True, callback=True)
)
CASES["transformers-fp8-callback-ddp"] = case(setup("transformers", switch=True, callback=True))
CASES["transformers-fp8-converted-first"] = case(setup("transformers", 1, switch="converted first"))
CASES["transformers-eval_on_start"] = case(setup("transformers", 1, evaluate="on start"))
CASES["transformers-evaluation-after-a-save"] = case(
    setup("transformers", 1, evaluate="after saves")
)
CASES["transformers-evaluation-after-a-save-callback"] = case(
    setup("transformers", 1, callback=True, evaluate="after saves")
)

lora = setup("transformers", 1, adapter="lora", callback=True)
CASES["peft-lora-callback"] = case(lora)
CASES["peft-lora"] = case(lora, setup("transformers", 1, adapter="lora"), is_exact=False)
CASES["peft-lora-on-a-base-with-state"] = case(
    lora, setup("transformers", 1, adapter="lora on a base with state"), is_exact=False
)
CASES["peft-lora-callback-ddp"] = case(setup("transformers", adapter="lora", callback=True))
CASES["peft-modules_to_save"] = case(setup("transformers", 1, adapter="modules_to_save"))
for name, adapter in (("save_pretrained", "modules_to_save"), ("save_fp8_state", "lora")):
    CASES[f"peft-{name}"] = case(setup("transformers", 1, adapter=adapter, own_loop=True))

for name, ranks, options in (
    ("fp8", 1, {"switch": "convert"}),
    ("fp8-not-strict", 1, {"switch": "convert", "strict": False}),
    ("fp8-configure_model", 1, {"switch": "convert", "build_late": True}),
    ("fp8-replace_layers", 1, {"switch": "replace", "build_late": True}),
    ("fp8-pytorch_lightning", 1, {"switch": "convert", "package": "pytorch_lightning"}),
    ("sanity-check", 1, {"switch": "convert", "validate_every": 100}),
    ("validation-after-a-save", 1, {"switch": "convert", "validate_every": 1, "saves_first": True}),
    ("ddp-validation", 2, {"switch": "convert", "strategy": "ddp", "validate_every": 1}),
    ("fsdp-sharded", 2, {"strategy": "fsdp sharded"}),
    ("fsdp-full", 2, {"strategy": "fsdp full"}),
    ("model-parallel-sharded", 2, {"strategy": "parallel sharded"}),
    ("model-parallel-full", 2, {"strategy": "parallel full"}),
):
    CASES[f"lightning-{name}"] = case(setup("lightning", ranks, **options))
CASES["fabric-sharded"] = case(setup("lightning", fabric="sharded"))
full = setup("lightning", fabric="full")
CASES["fabric-full"] = case(full, is_exact=False)
CASES["fabric-full-remedy"] = case(full, setup("lightning", fabric="full", remedy=True))
CASES["fabric-full-remedy-fp8-weights"] = case(
    setup("lightning", fabric="full", remedy=True, fp8_weights=True)
)

for stage in (1, 2, 3):
    CASES[f"deepspeed-zero{stage}"] = case(setup(DEEPSPEED, stage=stage))

CASES["pipelining-gpipe"] = case(setup("pipelining"))
CASES["pipelining-static-shapes"] = case(setup("pipelining", static=True))
CASES["pipelining-interleaved"] = case(setup("pipelining", interleaved=True))

CASES["nemo-torch_save"] = case(setup(NEMO, save_format="torch_save"))
remedied = setup(NEMO, save_format="safetensors", remedy=True)
CASES["nemo-safetensors"] = case(remedied, setup(NEMO, save_format="safetensors"), is_exact=False)
CASES["nemo-safetensors-remedy"] = case(remedied)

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
    if name in ("dense", "experts-ep"):
        stripped = setup("megatron", saves_state=False, **options)
        CASES[f"megatron-{name}-without-state"] = case(stripped, fork, is_exact=False)

remedied = setup("megatron-fsdp", remedy=True)
CASES["megatron-fsdp"] = case(remedied, setup("megatron-fsdp"), is_exact=False)
CASES["megatron-fsdp-remedy"] = case(remedied)

for name, layout in (
    ("torchtitan-0.2.2-sync", "torchtitan"),
    ("torchtitan-0.4.0-sync", "torchtitan"),
    ("accelerate-sharded", "accelerate"),
    ("fabric-sharded", "fabric"),
):
    plain = setup("plain", layout=layout)
    CASES[f"{name}-to-plain"] = case(CASES[name].saver, plain)
    CASES[f"{name}-from-plain"] = case(plain, CASES[name].saver)

# One case of each kind runs without a GPU too, where there may be only two cores.
ON_THE_CPU = {
    "torchtitan-0.2.2-pinned",
    "transformers-from_pretrained",
    "transformers-sharded-evaluation",
    "accelerate-fp8",
    "transformers-fp8",
    "transformers-fp8-callback",
    "transformers-eval_on_start",
    "peft-lora",
    "peft-lora-callback",
    "peft-lora-on-a-base-with-state",
    "peft-save_pretrained",
    "peft-save_fp8_state",
    "lightning-sanity-check",
    "lightning-validation-after-a-save",
    "transformers-evaluation-after-a-save",
    "lightning-ddp-validation",
    "lightning-model-parallel-full",
    "fabric-full-remedy",
    "deepspeed-zero3",
    "pipelining-gpipe",
    "pipelining-interleaved",
    "nemo-safetensors",
    "nemo-safetensors-remedy",
    "megatron-experts-ep",
    "megatron-experts-ep-without-state",
    "megatron-fsdp",
    "megatron-fsdp-remedy",
    "torchtitan-0.4.0-torch_checkpointing",
    "resiliency-ext-cached-plans",
    "torchft",
    "modelopt",
    "fsdp1-sharded",
    "fsdp1-full",
}
# A GPU adds the kinds that need one, or that take other paths on it. Each case starts CUDA in up to
# four processes, which is most of its time.
ON_A_GPU = {name for name in ON_THE_CPU if not name.startswith(("peft", "transformers"))} | {
    "torchtitan-0.3.0-sync",
    "torchtitan-0.4.0-async",
    "transformers-fp8-callback",
    "transformers-sharded-evaluation",
    "peft-lora-callback",
    "accelerate-sharded",
    "lightning-fsdp-sharded",
    "megatron-dense-tp",
}
assert ON_THE_CPU | ON_A_GPU <= CASES.keys()
