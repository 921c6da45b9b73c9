"""How upstream's methods call our files before the commit that brings their final text.

Like every edit, these are made to upstream's files. The fork itself uses none of them.
"""

from collections.abc import Iterator

from ..editing import Action, Edit
from ..edits import modules, operations
from ..edits.upstream_repository import FSDP2_TESTS

# An edit, and the commit that takes it out again.
Interim = tuple[Edit, str]

_WANTS_PICKLE = """
wants_pickle = os.getenv("NVTE_EXTRA_STATE_FORMAT") == "pickle" or is_in_onnx_export_mode()"""
_READ_BUFFERS = """
buffers = buffers_in(self.fp8_meta)
if buffers and not wants_pickle and live_recipe_name(self.fp8_meta) == "DelayedScaling":
    torch.cuda.synchronize()
    tensors = %s
    own = describe(self.fp8_meta, kind_of(type(self)), tensors, ranks_in_job())
    # All ranks cast a gathered weight alike.
    is_gathered = self.tp_size == 1 and not self.primary_weights_in_fp8
    alike = range(1, len(tensors["scale_fwd"]), 3) if is_gathered else ()
    return own.to_dict() | {"may_differ": own.may_differ or own.has_waiting_amaxes(alike)}
"""
_TAKE_SNAPSHOT = """
if not wants_pickle:
    snapshot = self._fp8_owner().snapshot()
    return snapshot.to_dict() if snapshot else torch.empty(0, dtype=torch.uint8)
"""
_WRAP_IN_TUPLE = """
def _save_to_state_dict(self, destination, prefix, keep_vars) -> None:
    super()._save_to_state_dict(destination, prefix, keep_vars)
    # DCP would flatten a dict into keys that a fresh module does not have. A tuple is one
    # item of any size, which it loads in place of whatever the module has offered.
    state = destination.get(f"{prefix}_extra_state")
    if isinstance(state, dict) and "may_differ" in state:
        destination[f"{prefix}_extra_state"] = state["version"], state

"""
_CONSTRUCT = '''
def _construct_fp8_state(self, num_gemms: int) -> None:
    """Set what a load must know before the first forward pass."""
    self.fp8_meta["num_gemms"] = num_gemms

'''
_TAKE_NATIVE = """
if isinstance(state, (dict, tuple, list)):
    self._load_fp8_state(%s)
    return
"""
_UNWRAPPED = "state if isinstance(state, dict) else state[1]"
_LOAD_UNCHECKED = """
def _load_fp8_state(self, saved: Dict[str, Any]) -> None:
    if saved["version"] > FORMAT_VERSION:
        raise ExtraStateError("This FP8 state has a newer format. Upgrade Transformer Engine.")
    state = FP8State.from_dict(saved)
    if state.may_be_another_ranks():
        message = "This FP8 state may have differed between ranks, and is one rank's copy."
        warnings.warn(message, InexactResumeWarning)
    self.fp8_meta.update(recipe=build_recipe(state.recipe), fp8_checkpoint=True)
    self.init_fp8_meta_tensors(self.fp8_meta["recipe"])
    for key, buffer in buffers_in(self.fp8_meta).items():
        buffer.copy_(state.tensors[key])

"""
_LOAD_CHECKED = """
def _load_fp8_state(self, state: FP8State) -> None:
    meta, kind, session = self.fp8_meta, kind_of(type(self)), LoadSession.join(self)
    slots = {"fwd": 3 * meta["num_gemms"], "bwd": 2 * meta["num_gemms"]}
    check_module(state, kind, slots, buffers_in(meta))
    check_ranks(state, session)
    if not (self.fp8_initialized and buffers_in(meta)):
        meta.update(recipe=session.recipe_states(state)["fwd"].recipe, fp8_checkpoint=True)
        self.init_fp8_meta_tensors(meta["recipe"])
    buffers = buffers_in(meta)
    live = describe(meta, kind, buffers, ranks_in_job()).recipe
    if check_live_recipe(state, kind, live, buffers, session):
        copy_into(buffers, state.tensors)

"""
_LOAD_BY_PHASE = """
def _load_fp8_state(self, state: FP8State) -> None:
    owner, session = self._fp8_owner(), LoadSession.join(self)
    check_module(state, owner.kind, owner.delayed_slot_counts(), owner.buffers())
    check_ranks(state, session)
    owner.apply(%s, Origin(session, ""))
"""
_KEEP_PICKLE_WORKING = '    self.fp8_meta["fp8_checkpoint"] |= "recipe" in self.fp8_meta\n'
_SET = '''
def set_extra_state(self, state: Any) -> None:
    """Check and apply a state that this release or an earlier one has saved."""
    %s
    if state is not None:
        self._load_fp8_state(state)
'''
_READ_OLD = f"""if isinstance(state, (dict, tuple, list)):
        state = validate({_UNWRAPPED})%s
    elif state is not None:
        data = state.numpy(force=True).tobytes()
        state = read_old_state(data, from_torch_save=False) if data else None"""
_READ_BYTES_IO = """
    elif isinstance(state, io.BytesIO):
        state = read_old_state(state.getvalue(), from_torch_save=True)"""
_FP8_WEIGHTS_FIRST = """
def _load_from_state_dict(self, state_dict, prefix, *args, **kwargs) -> None:
    # A cast to FP8 weights needs the scales, which PyTorch would load last.
    if self._fp8_owner().has_fp8_weights() and f"{prefix}_extra_state" in state_dict:
        self.set_extra_state(state_dict[f"{prefix}_extra_state"])
    super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
"""
_COPY_EACH = '{key: buffer.to("cpu", copy=True) for key, buffer in buffers.items()}'
_GET, _LOAD = "get_extra_state", "_load_from_state_dict"

# From which commit, until which, and what.
Method = tuple[str, str, str, Action, str]
Import = tuple[str, str, str, str]

_METHODS_OF_MODULES: list[Method] = [
    ("native-dict", "packing", _GET, "prepend", _WANTS_PICKLE + _READ_BUFFERS % _COPY_EACH),
    ("packing", "phases", _GET, "prepend", _WANTS_PICKLE + _READ_BUFFERS % "copy_to_host(buffers)"),
    ("native-dict", "phases", _GET, "before", _CONSTRUCT),
    ("native-dict", "checks", "set_extra_state", "prepend", _TAKE_NATIVE % _UNWRAPPED),
    ("native-dict", "checks", _LOAD, "before", _LOAD_UNCHECKED),
    ("checks", "phases", _LOAD, "before", _LOAD_CHECKED),
]
_IMPORTS_OF_MODULES: list[Import] = [
    ("native-dict", "phases", "modules.reading", "buffers_in, describe, kind_of, live_recipe_name"),
    ("native-dict", "checks", "recipes", "build_recipe"),
    ("native-dict", "checks", "state", "FORMAT_VERSION, ExtraStateError, InexactResumeWarning"),
    ("native-dict", "phases", "state", "FP8State, ranks_in_job"),
    ("checks", "phases", "modules.fitting", "check_live_recipe, check_module, check_ranks"),
    ("checks", "phases", "slots", "copy_into"),
    ("packing", "phases", "packing", "copy_to_host"),
]
_IMPORTS_OF_BOTH: list[Import] = [
    ("checks", "forms", "validation", "validate"),
    ("checks", "state-first", "modules.session", "LoadSession"),
    ("phases", "state-first", "modules.fitting", "check_module, check_ranks"),
    ("phases", "state-first", "modules.lifecycle", "Origin"),
    ("phases", "state-first", "state", "FP8State"),
    ("old-pickles", "forms", "forms.old_pickles", "read_old_state"),
    ("old-states", "state-first", "modules.old_states", "bring_up_to_date"),
    ("forms", "state-first", "forms.codec", "decode"),
]


def _methods_of_both(is_module: bool) -> list[Method]:
    read_old = _READ_OLD % (_READ_BYTES_IO if is_module else "")
    end = _KEEP_PICKLE_WORKING + "\n" if is_module else "\n"
    load, load_old = _LOAD_BY_PHASE % "state", _LOAD_BY_PHASE % "bring_up_to_date(state, owner)"
    take_checked = _TAKE_NATIVE % f"validate({_UNWRAPPED})"
    return [
        ("native-dict", "entries", "set_extra_state", "before", _WRAP_IN_TUPLE),
        ("phases", "forms", _GET, "prepend", _WANTS_PICKLE + _TAKE_SNAPSHOT),
        ("checks", "old-pickles", "set_extra_state", "prepend", take_checked),
        ("old-pickles", "forms", "set_extra_state", "replace", _SET % read_old),
        ("forms", "state-first", "set_extra_state", "replace", _SET % "state = decode(state)"),
        ("phases", "old-states", _LOAD, "before", load + end),
        ("old-states", "forms", _LOAD, "before", load_old + end),
        ("forms", "state-first", _LOAD, "before", load_old + "\n"),
    ]


def _edits(is_module: bool) -> Iterator[Interim]:
    methods, imports = _methods_of_both(is_module), _IMPORTS_OF_BOTH
    if is_module:
        file, hashes, cls = modules.BASE, modules.HASHES, "TransformerEngineBaseModule"
        methods, imports = _METHODS_OF_MODULES + methods, _IMPORTS_OF_MODULES + imports
    else:
        file, hashes, cls = operations.OP, operations.HASHES, "BasicOperation"
        methods.append(("operations", "state-first", _LOAD, "replace", _FP8_WEIGHTS_FIRST))

    def edit(start: str, action: Action, text: str, place: str, **target: str) -> Edit:
        # Operations are left alone until their own commit.
        if not is_module and start in ("native-dict", "checks", "phases"):
            start = "operations"
        return Edit(
            f"for now, at {place}", file, action, text, hashes=hashes[place], commit=start, **target
        )

    for start, end, method, action, text in methods:
        yield edit(start, action, text, method, scope=f"{cls}.{method}"), end
    for start, end, module, names in imports:
        text = f"from ..checkpointing.{module} import {names}"
        yield edit(start, "before", text, "import", mentions="quantization"), end
    text = "from ..export import is_in_onnx_export_mode"
    yield edit("native-dict", "before", text, "import", mentions="quantization"), "forms"
    text = "from .._extra_state import is_stateless_recipe"
    yield edit("old-pickles", "replace", text, "policy", mentions="_extra_state"), "forms"
    if not is_module:
        yield edit("operations", "before", "import os", "pickle", mentions="pickle"), "forms"


EDITS: list[Interim] = [
    *_edits(is_module=True),
    *_edits(is_module=False),
    (
        Edit(
            why="for now: ask for the pickle in the safetensors export test",
            commit="native-dict",
            file=FSDP2_TESTS,
            scope="test_safetensors_fp32_export",
            action="before",
            text='@mock.patch.dict(os.environ, NVTE_EXTRA_STATE_FORMAT="pickle")',
            hashes=("acd84dc2f25b",),
        ),
        "forms",
    ),
    (
        Edit(
            why="for now: import mock",
            commit="native-dict",
            file=FSDP2_TESTS,
            mentions="shutil",
            action="after",
            text="from unittest import mock",
            hashes=None,
        ),
        "forms",
    ),
]
