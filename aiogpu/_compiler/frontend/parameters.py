"""Gives a kernel's parameters their values, from the types of a launch's arguments."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from aiogpu._compiler import ir, source
from aiogpu._compiler.frontend import outside
from aiogpu._compiler.frontend.builder import Builder
from aiogpu._compiler.frontend.values import (
    PYTHON,
    Function,
    Partial,
    Scalar,
    Struct,
    Unusable,
    Value,
    View,
    supported,
)
from aiogpu._compiler.ir import DOUBLE, UINT, Array, DType, Expr, Query, Var, integer
from aiogpu._compiler.source import Refusal


class Unsigned(int):
    """The type of a Python int of 2**63 or more."""


class ArrayType(NamedTuple):
    dtype: DType
    ndim: int
    dense: bool  # whether neighbours on the last axis are adjacent in memory
    aligned: bool
    holds: type | None  # the type of the number that it stands for, in a graph


class BadArgument(Exception):
    pass


class Parameters:
    """Uses up `leaves`, the types of the arrays and numbers, as it goes through the trees."""

    def __init__(self, k: Builder, leaves: tuple[ArrayType | type, ...]) -> None:
        self._k = k
        self._leaves: Iterator[Any] = iter(leaves)
        self.inputs: list[Array | Var] = []
        self.names: list[str] = []

    def argument(self, name: str, tree: Any) -> Value:
        if tree and (tree[0] == "unusable" or tree[:2] == ("constant", str)):
            raise BadArgument(_unsupported(tree[1], name))
        return self.value(name, tree)

    def value(self, name: str, tree: Any) -> Value:
        match tree:
            case None:
                try:
                    return self._leaf(name, next(self._leaves))
                except Refusal as refusal:
                    raise BadArgument(f"argument {name}: {refusal}") from None
            case "constant", _, constant:
                return constant
            case "object", identity:
                return outside.capture(self._k, (identity, name), lambda: identity.value)
            case "tuple", items:
                return tuple(self.value(f"{name}[{n}]", item) for n, item in enumerate(items))
            case "struct", cls, fields, items:
                return Struct(cls, self._named(f"{name}.", fields, items))
            case "partial", keywords, items:
                function, *args = (
                    self.value(name, item) for item in items[: len(items) - len(keywords)]
                )
                return Partial(
                    function, tuple(args), self._named("", keywords, items[len(args) + 1 :])
                )
            case "function", code, module, optional, items:
                held = self._named("", code.co_freevars, items[: len(code.co_freevars)])
                cells: Any = {cell: functools.partial(held.get, cell) for cell in held}
                defaults = self._named("", optional, items[len(held) :])
                found = source.find(code, module.value)
                return Function(found, code.co_filename, module.value, defaults, cells)
        return Unusable(_unsupported(tree[1], name))

    def _named(self, prefix: str, names: tuple[str, ...], items: Any) -> dict[str, Value]:
        return {n: self.value(prefix + n, item) for n, item in zip(names, items, strict=True)}

    def _leaf(self, label: str, kind: ArrayType | type) -> Value:
        k, name = self._k, f"a{len(self.inputs)}"
        self.names.append(label)
        if not isinstance(kind, ArrayType):
            self.inputs.append(
                given := Var(name, UINT if kind is Unsigned else ir.full_width(kind))
            )
            if given.dtype.kind != "c":
                return self._number(given, kind)
            parts = (Var(f"{name}_{part}", DOUBLE) for part in ("real", "imag"))
            return self._number(k.op("complex", given.dtype, *parts), kind)
        dtype = kind.dtype if kind.dtype.names else supported(kind.dtype)
        shape = tuple(Query("size", axis, name) for axis in range(kind.ndim))
        strides: list[Expr] = [Query("stride", axis, name) for axis in range(kind.ndim)]
        if kind.dense and strides:
            strides[-1] = integer(dtype.itemsize)
        array = Array(name, dtype, "argument", shape, tuple(strides), aligned=kind.aligned)
        self.inputs.append(array)
        k.labels[name] = label
        if kind.holds is None:
            return View.of(array)
        k.emit(ir.Load(loaded := k.variable(dtype), ir.Element(array, ())))
        return self._number(loaded, kind.holds)

    def _number(self, wide: Expr, kind: type) -> Scalar:
        if issubclass(kind, np.generic):
            dtype = supported(np.dtype(kind))
            return Scalar(self._k.cast(wide, dtype), dtype.type)
        plain = next(python for python in PYTHON if issubclass(kind, python))
        return Scalar(self._k.cast(wide, ir.BOOL) if plain is bool else wide, plain)


def _unsupported(kind: type, name: str) -> str:
    hint = ": upload it first" if issubclass(kind, np.ndarray) else ""
    hint = ": upload it first, or make it a tuple" if issubclass(kind, list) else hint
    return (
        f"Unsupported type {kind} for argument {name}. A kernel takes device arrays, numbers, "
        f"functions and None, and tuples, named tuples and dataclasses of those{hint}"
    )
