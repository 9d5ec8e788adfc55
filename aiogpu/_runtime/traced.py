"""Numbers that a graph is given, and that may differ at each replay."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aiogpu._compiler.ir import NUMBERS


class Traced:
    """Stands for a number during a capture.

    A kernel reads it from device memory, so each replay can give another. Any other use gets the
    number itself, and notes that the capture holds for that value only.
    """

    __slots__ = ("value", "compute", "_sources", "_frozen")
    __array_ufunc__ = None  # so that `array * traced` comes to us

    def __init__(
        self,
        value: Any,
        compute: Callable[[Sequence[Any]], Any],
        sources: frozenset[int],
        frozen: set[int],
    ) -> None:
        self.value = value
        self.compute = compute  # from the leaves of a call's arguments
        self._sources = sources
        self._frozen = frozen

    def freeze(self) -> Any:
        self._frozen |= self._sources
        return self.value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.freeze())  # whoever asks is about to treat it as a number

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # libraries probe for protocols
            raise AttributeError(name)
        return getattr(self.freeze(), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.freeze(), dtype)

    def __neg__(self) -> Any:
        return self._combine(lambda number, _: -number, 0)

    def _combine(self, op: Callable[[Any, Any], Any], other: Any) -> Any:
        if type(other) is not Traced:
            if not isinstance(other, NUMBERS):
                return op(self.freeze(), other)
            constant = other
            other = Traced(constant, lambda _: constant, frozenset(), self._frozen)
        return Traced(
            op(self.value, other.value),
            lambda leaves: op(self.compute(leaves), other.compute(leaves)),
            self._sources | other._sources,
            self._frozen,
        )


def _plain(value: Any) -> Any:
    return value.freeze() if type(value) is Traced else value


def _define(name: str, op: Callable[..., Any], follows: bool = False) -> None:
    def method(self: Traced, *others: Any) -> Any:
        return self._combine(op, *others) if follows else op(self.freeze(), *map(_plain, others))

    setattr(Traced, f"__{name}__", method)


_FOLLOWED = ["add", "sub", "mul", "truediv"]  # their result's type does not depend on the values
_CONVERSIONS: list[Any] = [bool, int, float, complex, str, repr, format, hash, round]
for _name in [*_FOLLOWED, "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"]:
    _op = getattr(operator, f"__{_name}__")
    _define(_name, _op, _name in _FOLLOWED)
    _define(f"r{_name}", lambda a, b, op=_op: op(b, a), _name in _FOLLOWED)
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "pos", "abs", "invert", "index"):
    _define(_name, getattr(operator, f"__{_name}__"))
for _op in (*_CONVERSIONS, math.floor, math.ceil, math.trunc):
    _define(_op.__name__, _op)
