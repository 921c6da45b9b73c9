"""Tell by its first bytes what kind of checkpoint a file is, and open it."""

from __future__ import annotations

from ..content.checkpoint import Checkpoint
from ..errors import CommandError, DamageError
from ..locations import Location, read_range, size_of
from .safetensors_files import SafetensorsReader
from .torch_files import ZIP_MAGIC, open_torch_file

# What torch.save wrote first, before it wrote zip files.
_OLD_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_START_BYTES = 32


def first_bytes(path: Location) -> bytes:
    """Enough of a file to tell its kind."""
    return read_range(path, 0, min(_START_BYTES, size_of(path))).numpy().tobytes()


def check_was_written(path: Location, start: bytes) -> None:
    """Refuse a file that is empty or starts with zeros, which is what a lost write leaves."""
    if not any(start):
        raise DamageError(f"{path} is empty, or starts with zeros: use another copy.")


def open_file(path: Location) -> Checkpoint:
    """Open a `torch.save` or safetensors file."""
    unknown = CommandError(f"{path} is not a DCP folder, a torch.save file or a safetensors file.")
    if not path.is_file():
        raise unknown
    start = first_bytes(path)
    check_was_written(path, start)
    if start.startswith(ZIP_MAGIC):
        return open_torch_file(path)
    if start[8:9] == b"{":
        return _open_safetensors(path)
    if _OLD_TORCH_MAGIC in start:
        raise CommandError(
            f"{path} has torch.save's format from before 1.6: load it, and save it again."
        )
    if start.startswith(b"version https://git-lfs"):
        raise CommandError(f"{path} is only a Git LFS pointer: run git lfs pull.")
    raise unknown


def _open_safetensors(path: Location) -> Checkpoint:
    reader = SafetensorsReader()
    reader.add(path)
    # By itself, a rank's part of a tensor is a whole one.
    content = {key: tensor.part(tensor.chunks[0]) for key, tensor in reader.tensors.items()}
    return Checkpoint("safetensors", path, content, [path], metadata=reader.metadata)
