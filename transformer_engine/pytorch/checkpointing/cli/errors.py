"""The errors that the command prints as one line, and how to tell whose fault an error is."""

from __future__ import annotations

import errno

# PyTorch's allocator and Python's threads report a lack of memory as a RuntimeError.
_OUT_OF_MEMORY_TEXTS = ("can't allocate memory", "bad_alloc", "can't start new thread")


class CommandError(Exception):
    """The command cannot go on. The message names the file, the cause and the fix."""


class DamageError(CommandError):
    """A checkpoint is there, but some of it is lost, cut short or changed."""


class StorageError(CommandError):
    """Remote storage did not answer, or refused. It says nothing about the checkpoint.

    It is no OSError, because zipfile would take that for a broken archive.
    """


def damaged_file(file: object, cause: str) -> DamageError:
    """The error for a file whose bytes have changed."""
    return DamageError(f"{file} is damaged, as {cause}: use another copy of the checkpoint.")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error, or one that led to it, says that the memory has run out."""
    if isinstance(error, MemoryError):
        return True
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    if isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS):
        return True
    earlier = error.__cause__ or error.__context__
    return earlier is not None and is_out_of_memory(earlier)


def is_from_the_system(error: Exception) -> bool:
    """Whether the machine or the storage has failed, so that the checkpoint is not to blame."""
    # bz2 reports bad data as an OSError without a number.
    is_system_call = isinstance(error, OSError) and bool(error.errno)
    return is_system_call or isinstance(error, StorageError) or is_out_of_memory(error)
