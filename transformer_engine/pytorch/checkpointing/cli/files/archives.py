"""The zip archive that `torch.save` writes, in a file or in a part of one."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib

import numpy as np
import torch

from ...format.unpickling import Archive
from ..content.stored import FileRange, Source
from ..errors import damaged_file, is_from_the_system
from ..locations import Location, block_bytes, read_range

# What a member starts with: a signature, and the lengths of its name and of its padding.
_MEMBER_HEADER = struct.Struct("<4s22xHH")
_MEMBER_SIGNATURE = b"PK\x03\x04"
_ENCRYPTED = 1


class _Window(io.RawIOBase):
    """A part of a file, as a stream.

    zipfile makes many small reads at both ends of an archive, and in remote storage each would be a
    request. So the two ends are read once, and kept.
    """

    def __init__(self, file: Location, start: int, length: int) -> None:
        self.file = file
        self.start = start
        self.length = length
        self.position = 0
        end_bytes = block_bytes(file) // 128
        if length <= 2 * end_bytes:
            self.kept = {0: self._read_file(0, length)}
        else:
            offsets = (0, length - end_bytes)
            self.kept = {offset: self._read_file(offset, end_bytes) for offset in offsets}

    def _read_file(self, offset: int, count: int) -> bytes:
        return read_range(self.file, self.start + offset, count).numpy().tobytes()

    def read_at(self, offset: int, count: int) -> bytes:
        """Read without moving, which several threads may do at once."""
        count = max(0, min(count, self.length - offset))
        for start, data in self.kept.items():
            if start <= offset and offset + count <= start + len(data):
                return data[offset - start : offset - start + count]
        return self._read_file(offset, count)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.length}
        self.position = max(0, origins[whence] + offset)
        return self.position

    def read(self, size: int = -1) -> bytes:
        data = self.read_at(self.position, self.length if size < 0 else size)
        self.position += len(data)
        return data


class TorchArchive(Archive):
    """An archive whose tensors are read from the file directly, and only when they are needed."""

    def __init__(self, file: Location, start: int, length: int) -> None:
        self.window = _Window(file, start, length)
        super().__init__(self.window)  # type: ignore[arg-type]
        # Many tensors may be views of one buffer, so the last such member is kept.
        self.kept: dict[str, torch.Tensor] = {}

    def place_of(self, name: str) -> FileRange | None:
        """Where a member lies in the file, unless it has to be unpacked."""
        info = self.members[name]
        # torch.save compresses nothing, but torch.load reads a file that was zipped anew.
        if info.compress_type != zipfile.ZIP_STORED or info.flag_bits & _ENCRYPTED:
            return None
        window = self.window
        header = window.read_at(info.header_offset, _MEMBER_HEADER.size)
        if len(header) < _MEMBER_HEADER.size or not header.startswith(_MEMBER_SIGNATURE):
            raise damaged_file(window.file, "the header of a member is gone")
        _, name_length, padding = _MEMBER_HEADER.unpack(header)
        offset = info.header_offset + _MEMBER_HEADER.size + name_length + padding
        if offset + info.file_size > window.length or info.compress_size != info.file_size:
            raise damaged_file(window.file, "the size of a member is wrong")
        # torch.save leaves the checksum 0 if it was told not to compute one.
        checksum = getattr(info, "CRC", 0) or None
        return FileRange(window.file, window.start + offset, info.file_size, checksum)

    def read(self, name: str) -> bytes:
        """The content of a member. zipfile takes several times as long, for each of DCP's items."""
        place = self.place_of(name)
        if place is None:
            return super().read(name)
        data = self.window.read_at(place.start - self.window.start, place.nbytes)
        if place.checksum not in (None, zlib.crc32(data)):
            raise zipfile.BadZipFile(f"{name} fails its checksum")
        return data

    def check_version_members(self) -> None:
        """Compare with their checksums the members that torch.load needs and this reader skips."""
        for name in ("version", "byteorder"):
            if name in self.members:
                self.read(name)


class Member(Source):
    """The member of an archive that holds one storage."""

    def __init__(self, archive: TorchArchive, name: str) -> None:
        self.archive = archive
        self.name = name
        self.nbytes = archive.members[name].file_size

    def file_range(self) -> FileRange | None:
        return self.archive.place_of(self.name)

    def read(self, keep: bool = False) -> torch.Tensor:
        data = self.archive.kept.get(self.name)
        if data is None:
            place = self.file_range()
            data = place.read_all() if place else self._decompressed()
        if keep:
            self.archive.kept = {self.name: data}
        return data

    def _decompressed(self) -> torch.Tensor:
        try:
            content = self.archive.read(self.name)
        # A changed header has zipfile try a decompressor or a password, each with its own errors.
        except Exception as error:
            if is_from_the_system(error):
                raise
            cause = "a tensor's bytes cannot be unpacked"
            raise damaged_file(self.archive.window.file, cause) from error
        return torch.from_numpy(np.frombuffer(content, np.uint8).copy())
