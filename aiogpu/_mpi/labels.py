"""The bytes at the end of a message that say what its dtype is, which MPI does not check."""

import functools
import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

SIZE = 64
_START = b"\x93aiogpu dtype\x00\xfe\x01"
_DIGEST = 8  # bytes. They tell records apart whose names are too long for the rest


@functools.lru_cache(256)
def label(dtype: np.dtype[Any]) -> NDArray[np.uint8]:
    name = _name(dtype).encode()
    digest = hashlib.blake2b(name, digest_size=_DIGEST).digest()
    return np.frombuffer((_START + digest + name).ljust(SIZE)[:SIZE], np.uint8)


def check(end: NDArray[np.uint8], dtype: np.dtype[Any]) -> bool:
    """Whether a message ends in a label, as one from plain MPI does not. Another dtype's raises."""
    found = end.tobytes()
    if len(found) < SIZE or not found.startswith(_START):
        return False
    if found != label(dtype).tobytes():
        theirs = found[len(_START) + _DIGEST :].decode(errors="ignore").rstrip()
        raise mismatch(_name(dtype), theirs)
    return True


def mismatch(expected: object, arrived: object) -> ValueError:
    return ValueError(
        f"a receive expected {expected}, and {arrived} arrived: "
        "the arrays on both ranks need the same size and dtype"
    )


def _name(dtype: np.dtype[Any]) -> str:
    """The same for equal dtypes, which `str` is not for records."""
    if dtype.shape:
        return f"{_name(dtype.base)}{list(dtype.shape)}"
    if dtype.fields is None:
        return str(dtype)
    fields = (f"{name}: {_name(field[0])} at {field[1]}" for name, field in dtype.fields.items())
    return f"({', '.join(fields)}; {dtype.itemsize} bytes)"
