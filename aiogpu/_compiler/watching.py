"""Notes what a kernel has read from outside itself, to tell when Python would see a change."""

from collections.abc import Callable, Hashable
from datetime import timedelta
from fractions import Fraction
from operator import is_
from typing import Any, TypeAlias

import numpy as np

from aiogpu._compiler.ir import NUMBERS

Reader: TypeAlias = Callable[[], Any]
Path: TypeAlias = tuple[Hashable, ...]
"""How a value is reached, as `config.time.dt` is: it stays the same when `time` is replaced."""

_INEXACT = (float, complex, np.inexact)
_COMPARABLE = (*NUMBERS, str, bytes, range, Fraction, timedelta, np.dtype)


class Watches:
    def __init__(self) -> None:
        self._seen: dict[Path, list[Any]] = {}  # a reader, and what it gave
        self.numbers: dict[Path, Reader] = {}  # those that could be passed as arguments instead
        self.objects: dict[Path, Reader] = {}  # that it has looked inside

    def anew(self) -> "Watches":
        """Watches over the same values, as they are now."""
        watches = Watches()
        for path, (reader, _) in self._seen.items():
            watches.read(path, reader)
        return watches

    def read(self, path: Path, reader: Reader) -> Any:
        value = reader()
        self._seen[path] = [reader, value]
        return value

    def hold(self) -> bool:
        """Whether everything is as it was."""
        try:
            for entry in self._seen.values():
                if (now := entry[0]()) is not entry[1]:
                    if not same(now, entry[1]):
                        return False
                    entry[1] = now
        except Exception:  # compiling again will report it
            return False
        return True

    def pairs(self) -> list[list[Any]]:
        """Each reader, and the very object that it last gave."""
        return list(self._seen.values())

    def changed_numbers(self) -> dict[Path, Reader]:
        changed = {}
        for path, reader in self.numbers.items():
            try:
                if not same(reader(), self._seen[path][1]):
                    changed[path] = reader
            except Exception:
                continue
        return changed


def same(a: Any, b: Any) -> bool:
    """Whether no program could tell two values apart. `2` is not `2.0`, nor `0.0` `-0.0`."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and (all(map(is_, a, b)) or all(map(same, a, b)))
    if isinstance(a, _INEXACT) and not (a == b and a.real and (a.imag or type(a) is float)):
        return np.array(a).tobytes() == np.array(b).tobytes()
    return isinstance(a, _COMPARABLE) and bool(a == b)


def snapshot(value: Any) -> Any:
    """What `same` can compare of a container, even if it is changed in place."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, list | tuple | set | frozenset):
        return type(value), *map(snapshot, value)
    return value
