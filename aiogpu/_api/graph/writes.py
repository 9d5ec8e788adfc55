"""Writes the lines that make a function's result again, and redo what it changed."""

import types
from collections import defaultdict, deque
from typing import Any

import numpy as np

from aiogpu._api.graph import libraries
from aiogpu._api.graph.addresses import OF_A_NEW_OBJECT, NewId
from aiogpu._api.graph.holders import ABSENT, CONTAINERS, Dict, Holder, Items
from aiogpu._api.graph.inputs import Input
from aiogpu._api.graph.kinds import VALUES
from aiogpu._api.graph.reads import Reads
from aiogpu._api.graph.tables import Table
from aiogpu._errors import Unreplayable
from aiogpu._runtime.blocks import Block
from aiogpu._runtime.capture import Capture
from aiogpu._runtime.layouts import bounds
from aiogpu._runtime.traced import Traced, is_traced


class Writes:
    """The lines of `finish(new)`, where `new` has a replay's own copy of each of `outputs`."""

    def __init__(self, reads: Reads, capture: Capture) -> None:
        assert capture.recording
        self.lines: list[str] = []
        self.outputs: list[Any] = []
        self._reads = reads
        self._constant = reads.script.constant
        self._capture = capture
        self._recording = capture.recording
        self._made: dict[int, tuple[Any, str]] = {}
        self._inputs: dict[Block, list[Input]] = defaultdict(list)
        for given in reads.inputs.arrays:
            self._inputs[given.stand_in_block or given.block].append(given)

    def redo(self, holder: Holder) -> None:
        changes, target = holder.changes(), holder.source
        for key in changes:
            if not holder.is_the_functions(key):
                raise Unreplayable(f"{holder.subject_of(key)} was changed during the capture")
        if type(holder) is Items and changes:
            left, joined = holder.difference()
            if not holder.whole:
                if left:
                    raise Unreplayable(f"{holder.subject} was changed during the capture")
                self.lines.append(f"{target}.extend({self._all(joined)})")
                return
            if holder.base is not list or len(left) != len(joined):
                gone = self._all(left) if holder.base is set else str(len(left))
                self._call(Items.shift, target, gone, self._all(joined))
                return
        if type(holder) is Dict and holder.is_reordered():
            self._call(Dict.refill, target, self._all(holder.entries().items()))
            return
        for key, value in changes.items():
            name = self.make(key) if holder.whole else self._constant(key)
            new, guard = self.make(value), ""
            if (old := holder.variables.get(key)) and value is not ABSENT:
                # Another thread, or a signal's handler, may have changed it since the check.
                now = holder.getting(key)
                if formula := is_traced(value) and self._reads.script.formula(new, old):
                    new = f"{new} if {now} is {old} else {formula}({now})"
                else:
                    guard = f"if {now} is {old}: "
            if type(holder.target) in (dict, list) and value is not ABSENT:
                self.lines.append(f"{guard}{target}[{name}] = {new}")
            else:
                self.lines.append(f"{guard}{self._constant(holder.put)}({target}, {name}, {new})")

    def append(self, table: Table) -> None:
        if table._added:
            method = "update" if type(table._value) is dict else "extend"
            self.lines.append(f"{table._source}.{method}({self._all(table._added)})")

    def make(self, value: Any) -> str:
        """The source of an expression for a value that the function has left somewhere."""
        kind = type(value)
        if kind is Traced:
            source: str = value.source if is_traced(value) else self._constant(value.value)
            return source
        if kind in VALUES or value is ABSENT or issubclass(kind, np.dtype):
            return self._constant(value)
        if id(value) in self._reads.sources:
            return self._reads.sources[id(value)]
        if id(value) in self._made:
            return self._made[id(value)][1]
        if kind is NewId:
            raise Unreplayable(OF_A_NEW_OBJECT)
        if kind is tuple:
            return self._all(value)
        if kind is slice:
            return f"slice(*{self._all((value.start, value.stop, value.step))})"
        if issubclass(kind, self._reads.inputs.ndarray):
            return self._name(value, self._array(value))
        if kind is np.ndarray and value.base is None and not value.dtype.hasobject:
            return self._name(value, f"{self._constant(value)}.copy('K')")
        if id(value) in self._reads.holders or _is_librarys_own(value):
            return self._constant(value)
        if not libraries.is_transparent(kind) or hasattr(kind, "__del__"):
            raise Unreplayable(f"it makes a {kind.__name__}, which a replay could not make again")
        return self._object(value)

    def _object(self, value: Any) -> str:
        kind = type(value)
        base: Any = next(
            b for b in kind.__mro__ if b in (*CONTAINERS, types.SimpleNamespace, object)
        )
        if base is types.MappingProxyType or hasattr(kind, "_member_map_"):
            raise Unreplayable(f"it makes a {kind.__name__}, which a replay could not make again")
        new = f"{self._constant(base.__new__)}({self._constant(kind)}"
        if base in (tuple, frozenset):
            name = self._name(value, f"{new}, {self._all(base.__iter__(value))})")
        else:
            name = self._name(value, f"{new})")
        if base is deque:
            self._call(deque.__init__, name, "()", self.make(value.maxlen))
        elif base is defaultdict:
            self.lines.append(f"{name}.default_factory = {self.make(value.default_factory)}")
        if kind is list:
            self.lines.append(f"{name} += {self._all(value)}")
        elif kind is dict:
            self.lines += [f"{name}[{self.make(k)}] = {self.make(v)}" for k, v in value.items()]
        elif issubclass(base, dict):
            self._call(Dict.refill, name, self._all(base.items(value)))
        elif base in (list, deque, set):
            self._call(Items.refill, name, self._all(base.__iter__(value)))
        if kind.__dictoffset__ and vars(value):
            self.lines.append(f"{name}.__dict__.update({self._all(vars(value).items())})")
        for its_class in filter(libraries.is_python_class, kind.__mro__):
            for key, member in vars(its_class).items():
                if type(member) is types.MemberDescriptorType and hasattr(value, key):
                    self._call(member.__set__, name, self.make(member.__get__(value)))
        return name

    def _array(self, array: Any) -> str:
        inputs = self._reads.inputs
        (layout,), (address,), (block,) = inputs.describe((array,))
        if type(array) is not inputs.ndarray:
            raise Unreplayable(f"it makes an array of the subclass {type(array).__name__}")
        self._capture.needs_a_view(block)
        for given in self._inputs[block] if array.size else ():
            start = given.address
            if given.stand_in is not None:
                (start,) = inputs.describe((given.stand_in,))[1]
            dtype, shape, strides, _ = given.layout
            low, high = bounds((start, shape, strides, dtype.itemsize))
            if low <= address < high:
                view, where = self._constant(self._recording.view), self._constant(layout[:3])
                return f"{view}({given.source}, {address - start}, *{where})"
        if array.size and not self._recording.owns(block):
            raise Unreplayable("it returns or stores an array that a library has kept")
        self.outputs.append(array)
        return f"new[{len(self.outputs) - 1}]"

    def _all(self, values: Any) -> str:
        return f"({''.join([f'{self.make(value)}, ' for value in list(values)])})"

    def _name(self, value: Any, source: str) -> str:
        name = f"w{len(self._made)}"
        self._made[id(value)] = value, name
        self.lines.append(f"{name} = {source}")
        return name

    def _call(self, function: Any, *sources: str) -> None:
        self.lines.append(f"{self._constant(function)}({', '.join(sources)})")


def _is_librarys_own(value: Any) -> bool:
    """Such as `np.float32`, as opposed to something that the function has made."""
    if libraries.is_library_module(value) or isinstance(value, np.ufunc):
        return True
    if type(value) is types.BuiltinFunctionType:
        return isinstance(value.__self__, types.ModuleType)
    return isinstance(value, type) and libraries.is_library(value.__module__)
