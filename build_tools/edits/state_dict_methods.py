"""The methods that PyTorch calls for a state dict, which modules and operations have alike."""

from ..editing import Action, Edit


def edits_for(file: str, cls: str, hashes: dict[str, tuple[str, ...]]) -> list[Edit]:
    """`hashes` are by method, and for "import", those of the import that ours go before."""

    def in_class(why: str, commit: str, method: str, text: str, action: Action) -> Edit:
        return Edit(why, file, action, text, f"{cls}.{method}", "", hashes[method], commit)

    def imports(commit: str, module: str, names: str) -> Edit:
        text = f"from ..checkpointing.{module} import {names}"
        return Edit(
            f"import {names}", file, "before", text, "", "quantization", hashes["import"], commit
        )

    return [
        imports("entries", "entries.making", "make_entry"),
        imports("cached-saves", "in_place.loads", "receive"),
        imports("lacking", "modules.lacking", "warn_if_state_is_needed"),
        imports("state-first", "modules.loading", "load_state_first, set_extra_state"),
        imports("forms", "modules.saving", "get_extra_state"),
        in_class(
            "note a load that gave no state",
            "lacking",
            "get_extra_state",
            """
            # Set by a load that gave no FP8 state, until a recipe needs some.
            _fp8_lack = None

            """,
            "before",
        ),
        in_class(
            "save the state as a dict",
            "forms",
            "get_extra_state",
            '''
            def get_extra_state(self) -> dict | torch.Tensor:
                """A CPU snapshot of the delayed-scaling state, or an empty tensor if there is none.

                It is a dict of tensors and plain values, unless `extra_state_format` chooses
                another form.
                """
                return get_extra_state(self._fp8_owner())
            ''',
            "replace",
        ),
        in_class(
            "put the state into a state dict so that DCP can load it",
            "entries",
            "set_extra_state",
            """
            def _save_to_state_dict(self, destination, prefix, keep_vars) -> None:
                super()._save_to_state_dict(destination, prefix, keep_vars)
                make_entry(self._fp8_owner(), destination, prefix)

            """,
            "before",
        ),
        in_class(
            "give a copy the state that was loaded in place",
            "cached-saves",
            "set_extra_state",
            """
            def __getstate__(self) -> dict:
                # A copy gets the weights that DCP has loaded in place, so it needs their state too.
                receive(self._fp8_owner())
                return super().__getstate__()

            """,
            "before",
        ),
        in_class(
            "load the state",
            "state-first",
            "set_extra_state",
            '''
            def set_extra_state(self, state: Any) -> None:
                """Check and apply a state that this release or an earlier one has saved."""
                set_extra_state(self._fp8_owner(), state)
            ''',
            "replace",
        ),
        in_class(
            "load the state before the parameters",
            "state-first",
            "_load_from_state_dict",
            """
            def _load_from_state_dict(self, *args, **kwargs) -> None:
                load_weights = super()._load_from_state_dict
                load_state_first(self._fp8_owner(), lambda: load_weights(*args, **kwargs))
            """,
            "replace",
        ),
    ]
