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
    own = describe(self.fp8_meta, kind_of(type(self)), tensors, world_size())
    # All ranks cast a gathered weight alike.
    is_gathered = self.tp_size == 1 and not self.primary_weights_in_fp8
    alike = range(1, len(tensors["scale_fwd"]), 3) if is_gathered else ()
    return own.to_dict() | {"may_differ": own.may_differ or own.has_waiting_amaxes(alike)}
"""
_TAKE_SNAPSHOT = """
if not wants_pickle and (snapshot := self._fp8_owner().snapshot()):
    return snapshot.to_dict()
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
    if check_live_recipe(state, kind, describe(meta, kind, buffers, 1).recipe, buffers, session):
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


def _edits(is_module: bool) -> Iterator[Interim]:
    file, hashes = (
        (modules.BASE, modules.HASHES) if is_module else (operations.OP, operations.HASHES)
    )
    cls = "TransformerEngineBaseModule" if is_module else "BasicOperation"
    first, phases = ("native-dict", "phases") if is_module else ("operations", "operations")

    def at(method: str, action: Action, text: str, start: str, end: str) -> Interim:
        return (
            Edit(
                f"for now: {method}",
                file,
                action,
                text,
                f"{cls}.{method}",
                "",
                hashes[method],
                start,
            ),
            end,
        )

    def imports(module: str, names: str, start: str, end: str) -> Interim:
        text = f"from ..{module} import {names}"
        return (
            Edit(
                f"for now: {text}",
                file,
                "before",
                text,
                "",
                "quantization",
                hashes["import"],
                start,
            ),
            end,
        )

    def uses(module: str, names: str, start: str, end: str) -> Interim:
        return imports(f"checkpointing.{module}", names, start, end)

    def loader(text: str, start: str, end: str) -> Interim:
        return at("_load_from_state_dict", "before", text, start, end)

    if is_module:
        for copy, start, end in [
            (
                '{key: buffer.to("cpu", copy=True) for key, buffer in buffers.items()}',
                first,
                "packing",
            ),
            ("copy_to_host(buffers)", "packing", phases),
        ]:
            yield at("get_extra_state", "prepend", _WANTS_PICKLE + _READ_BUFFERS % copy, start, end)
        yield at("get_extra_state", "before", _CONSTRUCT, first, phases)
        yield at("set_extra_state", "prepend", _TAKE_NATIVE % _UNWRAPPED, first, "checks")
        yield loader(_LOAD_UNCHECKED, first, "checks")
        yield loader(_LOAD_CHECKED, "checks", phases)
        yield uses(
            "modules.reading", "buffers_in, describe, kind_of, live_recipe_name", first, phases
        )
        yield uses("packing", "copy_to_host", "packing", phases)
        yield uses("recipes", "build_recipe", first, "checks")
        yield uses(
            "state", "FORMAT_VERSION, ExtraStateError, InexactResumeWarning", first, "checks"
        )
        yield uses("state", "FP8State, world_size", first, phases)
        yield uses(
            "modules.fitting", "check_live_recipe, check_module, check_ranks", "checks", phases
        )
        yield uses("slots", "copy_into", "checks", phases)
    else:
        yield Edit(
            "for now: os", file, "before", "import os", "", "pickle", ("8195450d24bd",), first
        ), "forms"
    checks = "checks" if is_module else first
    yield imports("export", "is_in_onnx_export_mode", first, "forms")
    yield at("set_extra_state", "before", _WRAP_IN_TUPLE, first, "entries")
    yield at("get_extra_state", "prepend", _WANTS_PICKLE + _TAKE_SNAPSHOT, phases, "forms")
    yield at(
        "set_extra_state",
        "prepend",
        _TAKE_NATIVE % f"validate({_UNWRAPPED})",
        checks,
        "old-pickles",
    )
    yield at(
        "set_extra_state",
        "replace",
        _SET % (_READ_OLD % (_READ_BYTES_IO * is_module)),
        "old-pickles",
        "forms",
    )
    yield at("set_extra_state", "replace", _SET % "state = decode(state)", "forms", "state-first")
    for state, start, end in [
        ("state", phases, "old-states"),
        ("bring_up_to_date(state, owner)", "old-states", "forms"),
    ]:
        yield loader(_LOAD_BY_PHASE % state + _KEEP_PICKLE_WORKING * is_module + "\n", start, end)
    yield loader(_LOAD_BY_PHASE % "bring_up_to_date(state, owner)" + "\n", "forms", "state-first")
    yield uses("forms.codec", "decode", "forms", "state-first")
    yield uses("forms.old_pickles", "read_old_state", "old-pickles", "forms")
    yield uses("modules.fitting", "check_module, check_ranks", phases, "state-first")
    yield uses("modules.lifecycle", "Origin", phases, "state-first")
    yield uses("modules.old_states", "bring_up_to_date", "old-states", "state-first")
    yield uses("modules.session", "LoadSession", checks, "state-first")
    yield uses("state", "FP8State", phases, "state-first")
    yield uses("validation", "validate", checks, "forms")
    text, digest = "from .._extra_state import is_stateless_recipe", hashes["policy"]
    yield Edit(
        "for now: the policy", file, "replace", text, "", "_extra_state", digest, "old-pickles"
    ), "forms"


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
