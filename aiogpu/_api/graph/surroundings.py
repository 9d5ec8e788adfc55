"""What a function reads by name, and so a capture of it depends on."""

import contextlib
import dis
from collections.abc import Iterator
from operator import is_
from types import CodeType, FunctionType
from typing import Any


class Surroundings:
    def __init__(self, function: FunctionType) -> None:
        self._function = function
        self._globals = set(_names(function.__code__, "LOAD_GLOBAL"))
        self._attributes = set(_names(function.__code__, "LOAD_ATTR", "LOAD_METHOD"))

    def look(self, objects: list[Any]) -> list[Any]:
        """Its globals and its closure's variables, and their attributes and those of `objects`."""
        found = [*map(self._function.__globals__.get, self._globals)]
        for cell in self._function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                found.append(cell.cell_contents)
        for owner in (*found, *objects):
            if not type(owner).__dictoffset__:
                continue
            with contextlib.suppress(AttributeError):  # an extension type may hide its dict
                # Past `__getattribute__`, for which reading a new array's attribute is a use.
                found += map(object.__getattribute__(owner, "__dict__").get, self._attributes)
        return found


def same(before: list[Any], now: list[Any]) -> bool:
    return len(before) == len(now) and all(map(is_, before, now))


def _names(code: CodeType, *opnames: str) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in opnames:
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _names(instruction.argval, *opnames)
