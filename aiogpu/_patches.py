"""Reversible changes to other libraries' classes and modules."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from aiogpu._errors import AiogpuError

Function: TypeAlias = Callable[..., Any]

_ABSENT = object()
IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)  # of tp_flags


class Patches:
    """A group of attribute changes that can be taken back together."""

    def __init__(self) -> None:
        self._replaced: list[tuple[object, str, object]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        before = vars(owner).get(name, _ABSENT)
        with _writable(owner):
            setattr(owner, name, value)
        self._replaced.append((owner, name, before))

    def wrap(self, owner: object, name: str, wrapper: Callable[[Any], Function]) -> None:
        """Replace the function `owner.name` with `wrapper(owner.name)`."""
        original = getattr(owner, name)
        self.set(owner, name, functools.wraps(original, updated=())(wrapper(original)))

    def undo(self) -> None:
        while self._replaced:
            owner, name, before = self._replaced.pop()
            with _writable(owner):
                if before is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, before)


@contextlib.contextmanager
def _writable(owner: object) -> Iterator[None]:
    """Let an extension type take attributes as a Python class does.

    A subclass would miss the instances that exist already, and those that its library makes.
    """
    if not isinstance(owner, type) or not owner.__flags__ & IMMUTABLE_TYPE:
        yield
        return
    flags = ctypes.c_ulong.from_address(id(owner) + _FLAGS_OFFSET)
    if flags.value != owner.__flags__:
        raise AiogpuError("aiogpu does not know how this Python lays out its types; use CPython")
    flags.value &= ~IMMUTABLE_TYPE
    try:
        yield
    finally:
        flags.value |= IMMUTABLE_TYPE
