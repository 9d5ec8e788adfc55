"""Keeps a function that runs in a thread from seeing changes that were made after its launch.

Its own variables are copied. The user's other objects cannot be, since the function may change them
too, so they are compared afterwards.
"""

import itertools
import operator
import zlib
from collections import UserDict
from collections.abc import Iterable
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch

from aiogpu._api import host_arrays
from aiogpu._compiler.ir import HostArray
from aiogpu._errors import KernelError
from aiogpu._integrations.pytorch.bytecode import shown_by
from aiogpu._integrations.pytorch.memory import dense_parts, region_of
from aiogpu._integrations.pytorch.reach import MOST, PLAIN, Reach, attributes_of
from aiogpu._runtime.backend import SMALL
from aiogpu._runtime.layouts import addresses

_CHANGE_CONTENTS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "move_to_end", "pop"),
    *("popitem", "popleft", "remove", "reverse", "rotate", "setdefault", "sort", "update"),
    *("heapify", "heappop", "heappush", "heappushpop", "heapreplace", "insort", "setitem"),
    *("__setitem__", "at", "copyto", "fill", "put", "putmask", "readinto", "shuffle"),
}


class Snapshot:
    """`writes` says whether the call may write its tensors or its NumPy arrays."""

    def __init__(self, fn: Any, reach: Reach, writes: bool) -> None:
        self._keys = reach.strings
        stored = reach.names if "setattr" in reach.names or not reach.complete else reach.stored
        contents = reach.has_foreign_model or any(shown_by(code).assigns for code in reach.code)
        contents = contents or not (reach.complete and reach.names.isdisjoint(_CHANGE_CONTENTS))
        self.fn, copied = _as_of_now(fn, reach.stored)
        self.places: list[tuple[Any, str | None, bool]] = []
        """Each with whether the function itself may change it."""
        for owner, name in reach.places:
            if (id(owner), name) in copied:
                copied.remove((id(owner), name))  # once, since other functions use the original
            elif name is not None:
                self.places.append((owner, name, name in stored))
            else:
                grows = hasattr(type(owner), "__missing__")
                self.places.append(
                    (owner, None, contents or grows or (writes and _is_array(owner)))
                )
        if "train" in reach.names or "eval" in reach.names:
            self.places += [(model, "training", True) for model in reach.models]
        with torch._C.DisableTorchFunction():
            # PyTorch cannot resize memory that NumPy shares, and sees no write through NumPy.
            self.places += [(t, None, writes) for t in reach.tensors if _shares_memory(t)]
        self._values: list[Any] = [None] * len(self.places)

    def take(self, which: Iterable[bool]) -> None:
        for n, (owner, name, _) in itertools.compress(enumerate(self.places), which):
            self._values[n] = self._look(owner, name)

    def check(self, function: str, has_run: bool) -> bool:
        """Raise if someone else has made a change. Returns whether the function may have."""
        changed = False
        for (owner, name, may_be_its_own), before in zip(self.places, self._values, strict=True):
            if not _same(before, self._look(owner, name)):
                changed = True
                if not (has_run and may_be_its_own):
                    what = repr(name) if name else f"a {type(owner).__name__}"
                    raise KernelError(
                        f"{what} was changed before {function} had finished in its thread, so it "
                        "may have seen either value: await the launch first, or pass it a copy. "
                        "If the function makes that change itself, give it to aiogpu.to_thread()"
                    )
        return changed

    def _look(self, owner: Any, name: str | None) -> tuple[Any, ...]:
        kind = type(owner)
        if kind is CellType:
            return () if owner == CellType() else (owner.cell_contents,)
        if name is not None:
            is_class = issubclass(kind, type)
            scope = owner if kind is dict else vars(owner) if is_class else attributes_of(owner)
            return (scope.get(name),)
        if issubclass(kind, torch.Tensor):
            with torch._C.DisableTorchFunction():
                return (_digest(addresses(*region_of(owner))),)
        if _is_array(owner):
            return (_digest(np.asarray(owner)),)
        if not issubclass(kind, dict | UserDict):
            return (len(owner), *itertools.islice(owner, MOST))
        if keys := [key for key in self._keys if key in owner]:  # other items are other people's
            return tuple([owner[key] for key in keys])
        return (len(owner), *itertools.islice(owner, MOST), *itertools.islice(owner.values(), MOST))


def _as_of_now(fn: Any, stored: set[str]) -> tuple[Any, set[tuple[int, str | None]]]:
    """A function with its own copies of the variables that are not assigned, and their places."""
    if type(fn) is not FunctionType:
        return fn, set()
    code, scope, cells = fn.__code__, fn.__globals__, list(fn.__closure__ or ())
    copied: set[tuple[int, str | None]] = set()
    for n, name in enumerate(code.co_freevars):
        if name not in stored and cells[n] != CellType():
            copied.add((id(cells[n]), name))
            cells[n] = CellType(cells[n].cell_contents)
    names = shown_by(code).names
    if "globals" not in names and names.isdisjoint(stored):
        copied |= {(id(scope), name) for name in names}
        scope = scope.copy()
    copy = FunctionType(code, scope, fn.__name__, fn.__defaults__, tuple(cells))
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy, copied


def _is_array(value: object) -> bool:
    return issubclass(type(value), np.ndarray)


def _shares_memory(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and dense_parts(tensor)
    return (
        bool(is_plain)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.untyped_storage().resizable())
    )


def _digest(array: HostArray) -> object:
    if array.nbytes > SMALL:
        return host_arrays.sample(array)
    return zlib.crc32(array.view(f"V{array.itemsize}").tobytes())


def _same(before: tuple[Any, ...], after: tuple[Any, ...]) -> bool:
    return len(before) == len(after) and (
        all(map(operator.is_, before, after))
        or all(
            a is b or (type(a) is type(b) and type(a) in PLAIN and a == b)
            for a, b in zip(before, after, strict=True)
        )
    )
