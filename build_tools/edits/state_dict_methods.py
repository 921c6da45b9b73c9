"""The methods that save, load and copy a layer, which modules and operations have alike."""

from ..editing import Action, Edit


def edits_for(file: str, cls: str, view: str, hashes: dict[str, tuple[str, ...]]) -> list[Edit]:
    """`view` is the class of `checkpointing` that handles the state. `hashes` are by method."""

    def in_class(why: str, method: str, action: Action, text: str) -> Edit:
        return Edit(why, file, action, text, f"{cls}.{method}", hashes=hashes[method])

    return [
        in_class("remember what loads have left", "__init__", "append", "hooks.add_records(self)"),
        in_class(
            "save the state as a dict",
            "get_extra_state",
            "replace",
            f'''
            def _fp8_state(self) -> {view}:
                return {view}(self)

            def get_extra_state(self) -> dict | torch.Tensor:
                """A CPU snapshot of the delayed-scaling state, or an empty tensor if there is none.

                It is a dict of tensors and plain values, unless `extra_state_format` chooses
                another form.
                """
                return hooks.get_extra_state(self._fp8_state())
            ''',
        ),
        in_class(
            "load the state in any form",
            "set_extra_state",
            "replace",
            '''
            def set_extra_state(self, state: Any) -> None:
                """Check and apply a state that this release or an earlier one has saved."""
                hooks.set_extra_state(self._fp8_state(), state)

            def train(self, mode: bool = True):
                """Set the training mode, as `torch.nn.Module.train` does."""
                if mode and not torch.compiler.is_compiling():
                    hooks.note_train_mode(self)
                return super().train(mode)

            def __getstate__(self) -> dict:
                return hooks.attributes_for_copy(self, super().__getstate__())

            def __setstate__(self, state: dict) -> None:
                super().__setstate__(state)
                hooks.restore_copy(self)

            _fp8_records = hooks.records_on_first_use()
            ''',
        ),
        in_class(
            "make the state an entry of the state dict, and load it before the parameters",
            "_load_from_state_dict",
            "replace",
            """
            # PyTorch looks each key up as an attribute where a layer is a unit of FSDP1.
            _extra_state = None

            def _save_to_state_dict(self, destination, prefix, keep_vars) -> None:
                hooks.settle_shards(self)
                super()._save_to_state_dict(destination, prefix, keep_vars)
                hooks.add_entry(self._fp8_state(), destination, prefix)

            def _load_from_state_dict(
                self, state_dict, prefix, local_metadata, strict, missing_keys, *args, **kwargs
            ) -> None:
                with hooks.state_first(self._fp8_state(), state_dict, prefix, missing_keys):
                    super()._load_from_state_dict(
                        state_dict, prefix, local_metadata, strict, missing_keys, *args, **kwargs
                    )
            """,
        ),
    ]
