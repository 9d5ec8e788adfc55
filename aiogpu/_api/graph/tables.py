"""A stand-in for what is too large or changeable to check whole. Only what is used is checked."""

import operator
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from aiogpu._errors import Unreplayable
from aiogpu._runtime.script import Script
from aiogpu._runtime.traced import TRACEABLE, Traced, follow, frozen, is_traced, trace

KINDS = (list, deque, dict, np.ndarray, str)
Visit = Callable[[Any, str, str, bool], Any]

_FEW = 64  # items of a host array that are traced one by one, when it is iterated over
_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
OPERATORS = [f"__{side}{name}__" for name in _BINARY.split() for side in ("", "r", "i")]
_OTHERS = """
    delitem reversed contains bool hash eq ne lt le gt ge neg pos abs invert
    int float complex index str repr format bytes fspath array_ufunc array_function reduce_ex
"""


class Table:
    """Stands for a list, a deque, a dict, a host array or a string.

    An item that is looked up in it is checked, and what is added is noted. Any other use ends
    the attempt, and the next one gets the real thing.
    """

    __slots__ = ("_value", "_script", "_source", "_subject", "_origin", "_visit", "_added")

    def __init__(
        self, value: Any, script: Script, source: str, subject: str, origin: int, visit: Visit
    ) -> None:
        self._value = value
        self._script = script
        self._source = source
        self._subject = subject
        self._origin = origin
        self._visit = visit
        self._added: list[Any] = []  # a dict's are pairs

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __getitem__(self, key: Any) -> Any:
        if not self._script.is_being_written():
            return self._value[key]
        parts = key if type(key) is tuple else (key,)
        if type(self._value) is list and type(key) is int and -len(self._added) <= key < 0:
            return self._added[key]
        if (
            self._added
            or type(self._value) is dict
            or not {int, Traced}.issuperset(map(type, parts))
        ):
            self._give_up()
        values = tuple(part.value if type(part) is Traced else part for part in parts)
        sources = "".join(f"{part.source if is_traced(part) else frozen(part)}, " for part in parts)
        try:
            value = self._value[values if type(key) is tuple else values[0]]
        except Exception:
            self._give_up()
        index = f"({sources})" if type(key) is tuple else sources[:-2]
        source = f"{self._source}[{index}]"
        if type(value) is type(self._value) is np.ndarray:  # a row, as in `a[i][j]`
            script = self._script
            row = script.assign(source, self._subject)
            script.require(f"type({row}) is {script.constant(np.ndarray)}", self._subject)
            return Table(value, script, row, self._subject, self._origin, self._visit)
        return self._traced(value, source)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self._script.is_being_written():
            self._value[key] = value
        elif type(self._value) is dict:
            self._added.append((key, value))
        else:
            self._give_up()

    def __iadd__(self, items: Any) -> Any:
        if type(self._value) not in (list, deque):
            return _any_other_use("__iadd__")(self, items)
        self.extend(items)
        return self

    def __iter__(self) -> Iterator[Any]:
        if not self._script.is_being_written():
            return iter(self._value)  # type: ignore[no-any-return]
        if type(self._value) is not np.ndarray or not self._value.ndim or len(self) > _FEW:
            self._give_up()
        return map(self.__getitem__, range(len(self)))

    def __len__(self) -> int:
        return self._checked(len)  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if not (self._script.is_being_written() and hasattr(self._value, name)):
            return getattr(self._value, name)
        if name in ("append", "extend"):
            return getattr(self._added, name)
        if name == "item":
            return self._item
        if name in ("dtype", "ndim", "shape", "size"):
            return self._checked(operator.attrgetter(name))
        self._give_up()

    def _item(self, *index: Any) -> Any:
        if len(index) != self.ndim:
            self._give_up()
        return follow(_as_pythons, self[index])

    def _traced(self, value: Any, source: str) -> Any:
        name = self._script.assign(source, self._subject)
        if type(value) not in TRACEABLE:
            if type(self._value) not in (list, deque):
                self._give_up()
            return self._visit(value, name, f"{self._subject}[...]", True)
        return trace(value, self._script, name, self._subject, self._origin + 1)

    def _checked(self, read: Callable[[Any], Any]) -> Any:
        script = self._script
        if not script.is_being_written():
            return read(self._value)
        if type(self._value) in (list, deque, dict):  # whose length may keep changing
            self._give_up()
        source = script.assign(f"{script.constant(read)}({self._source})", self._subject)
        script.require_value(source, value := read(self._value), self._subject)
        return value

    def _give_up(self) -> NoReturn:
        self._script.frozen.add(self._origin)
        raise Unreplayable(f"it uses all of {self._subject}")


_as_pythons = operator.methodcaller("item")


def _any_other_use(name: str) -> Callable[..., Any]:
    def method(table: Table, *args: Any, **kwargs: Any) -> Any:
        if table._script.is_being_written():
            table._give_up()
        if name == "__bool__":
            return bool(table._value)
        use = getattr(table._value, name, None)  # another thread has come across it
        return NotImplemented if use is None else use(*args, **kwargs)

    return method


for _name in (*OPERATORS, *(f"__{name}__" for name in _OTHERS.split())):
    if _name != "__iadd__":
        setattr(Table, _name, _any_other_use(_name))


def as_a_number(value: Any) -> Any:
    """A stand-in for a 0-d host array, as the number in it. Anything else as it is."""
    is_0d = type(value) is Table and isinstance(value, np.ndarray) and not value.ndim
    return value[()] if is_0d else value
