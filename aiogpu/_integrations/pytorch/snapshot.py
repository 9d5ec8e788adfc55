"""Keeps a function that runs in a thread from seeing changes that were made after its launch.

It is shown the old values where that can be done. The rest are compared afterwards.
"""

import itertools
import operator
import zlib
from collections import Counter, OrderedDict, UserDict, defaultdict, deque
from collections.abc import Iterable
from types import CellType
from typing import Any

import numpy as np
import torch

from aiogpu._api import host_arrays
from aiogpu._compiler.ir import HostArray
from aiogpu._errors import KernelError
from aiogpu._integrations.pytorch.bytecode import shown_by
from aiogpu._integrations.pytorch.handling import CHANGE_CONTENTS, ONLY_READS, Handling
from aiogpu._integrations.pytorch.memory import dense, region_of
from aiogpu._integrations.pytorch.reach import MOST, PLAIN, Reach, attributes_of
from aiogpu._integrations.pytorch.views import Key, Views
from aiogpu._runtime.backend import SMALL
from aiogpu._runtime.layouts import addresses

_COPIED = (Counter, OrderedDict, deque, dict, list, set)
_ALL_ITEMS = object()  # then come a dict's keys and values, in turn
_SCOPES = (CellType, dict)  # of variables


class Snapshot:
    """`writes` says whether the call may write its tensors or its NumPy arrays."""

    def __init__(self, reach: Reach, writes: bool) -> None:
        self._reach = reach
        sets_any = not (reach.complete and reach.names.isdisjoint(("setattr", "__setattr__")))
        stored = reach.names if sets_any else reach.stored
        contents = reach.has_foreign_model or any(shown_by(code).assigns for code in reach.code)
        contents = contents or not (reach.complete and reach.names.isdisjoint(CHANGE_CONTENTS))
        self.places: list[tuple[Any, str | None, bool]] = []
        """Each with whether the function itself may change it."""
        for owner, name in reach.places:
            if name is not None:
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
        self._kept: dict[Key, Any] = {}
        self._handling: dict[int, Handling] = defaultdict(lambda: Handling(0))  # by their ids
        for owner, name in reach.places:
            if name and (found := self._look(owner, name)) and issubclass(type(found[0]), _COPIED):
                self._handling[id(found[0])] |= reach.handling_of(name)

    def is_only_read(self, owner: object) -> bool:
        """Whether this is a container that the function can do no more than look into."""
        handling = self._handling[id(owner)]
        is_known = type(owner) in _COPIED and id(owner) not in self._reach.shared
        return is_known and self._reach.complete and bool(handling) and handling in ONLY_READS

    def take(self, which: Iterable[bool]) -> None:
        reach = self._reach
        for n, (owner, name, own) in itertools.compress(enumerate(self.places), which):
            self._values[n] = values = self._look(owner, name)
            if name is None:
                if type(owner) in _COPIED and reach.complete:
                    self._kept[id(owner), None] = owner.copy()
            elif values and not (name in reach.stored if type(owner) in _SCOPES else own):
                self._kept[id(owner), name] = values[0]

    def begin(self) -> Views:
        """Call this just before the function."""
        self._too_soon = self._changes()
        self._views = Views(self._reach, self._kept)
        return self._views

    def check(self, function: str) -> bool:
        """Raise if it may have seen another's change. Returns whether it may have made one."""
        changed = False
        for count, (n, now) in enumerate(self._too_soon + self._changes()):
            has_run = count >= len(self._too_soon)
            owner, name, may_be_its_own = self.places[n]
            if self._views.hides((id(owner), name)):
                continue
            changed = True
            if may_be_its_own and (has_run or self._is_kept_up(owner, name)):
                continue
            if not self._has_the_same_answers(owner, self._values[n], now):
                what = repr(name) if name else f"a {type(owner).__name__}"
                raise KernelError(
                    f"{what} was changed before {function} had finished in its thread, so it may "
                    "have seen either value: await the launch first, or pass it a copy. If either "
                    "value will do, or it makes that change itself, give it to aiogpu.to_thread()"
                )
        return changed

    def _changes(self) -> list[tuple[int, tuple[Any, ...]]]:
        now = (self._look(owner, name) for owner, name, _ in self.places)
        return [(n, values) for n, values in enumerate(now) if not _same(self._values[n], values)]

    def _has_the_same_answers(self, owner: Any, *looks: tuple[Any, ...]) -> bool:
        """Whether this is a dict that is only looked up, and its items have only come and gone."""
        is_walked = not self._reach.names.isdisjoint(("items", "keys", "values"))
        if is_walked or Handling.OTHER in self._handling[id(owner)]:
            return False
        if not all(look and look[0] is _ALL_ITEMS for look in looks):
            return False
        old, new = (dict(zip(look[1::2], look[2::2], strict=True)) for look in looks)
        return all(_same((old[key],), (new[key],)) for key in old.keys() & new.keys())

    def _is_kept_up(self, owner: Any, name: str | None) -> bool:
        """Whether this is like a counter, a log or a cache, to which the function adds as well."""
        if name is not None:
            return name in self._reach.stored or not self._reach.complete
        return Handling.CHANGE in self._handling[id(owner)] or not self._reach.complete

    def _look(self, owner: Any, name: str | None) -> tuple[Any, ...]:
        kind, reach = type(owner), self._reach
        if kind is CellType:
            return () if owner == CellType() else (owner.cell_contents,)
        if name is not None:
            is_class = issubclass(kind, type)
            scope = owner if kind is dict else vars(owner) if is_class else attributes_of(owner)
            return (scope.get(name, vars(kind).get(name)),)
        if issubclass(kind, torch.Tensor):
            with torch._C.DisableTorchFunction():
                return (_digest(addresses(*region_of(owner))),)
        if _is_array(owner):
            return (_digest(np.asarray(owner)),)
        if not issubclass(kind, dict | UserDict):
            return (len(owner), *itertools.islice(owner, MOST))
        if keys := [key for key in reach.strings if key in owner]:  # the others are other people's
            return tuple([owner[key] for key in keys])
        return (_ALL_ITEMS, *itertools.chain(*itertools.islice(owner.items(), MOST)))


def _is_array(value: object) -> bool:
    return issubclass(type(value), np.ndarray)


def _shares_memory(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and dense([(tensor, False)])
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
