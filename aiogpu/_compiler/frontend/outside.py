"""Takes in what a kernel reads from modules, closures and objects, and has it watched."""

import dataclasses
import enum
import functools
import sys
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from aiogpu._compiler import source
from aiogpu._compiler.frontend import arrays
from aiogpu._compiler.frontend.builder import Builder
from aiogpu._compiler.frontend.values import (
    Function,
    List,
    Outside,
    Partial,
    Struct,
    Unusable,
    Value,
    is_constant,
)
from aiogpu._compiler.ir import NUMBERS
from aiogpu._compiler.source import Refusal
from aiogpu._compiler.watching import Path, Reader, snapshot
from aiogpu._origins import is_standard

_AS_THEY_ARE = (
    *(str, range, slice, type, enum.Enum, type(None), type(...), np.dtype, np.ufunc),
    *(ModuleType, FunctionType, BuiltinFunctionType, type(np.sum)),
)


def capture(k: Builder, path: Path, read: Reader) -> Value:
    """Only what the kernel uses of a value is watched, so an object may be replaced by its like."""
    if path in k.passed:
        return k.passed[path]
    value = read()

    def watch(reader: Reader) -> Any:
        return k.watches.read(path, reader)

    def inner(step: Any, function: Any = getattr) -> Value:
        return capture(k, (*path, step), lambda: function(read(), step))

    if _is_xp(value):
        watch(lambda: _is_xp(read()))
        return np
    if isinstance(value, _AS_THEY_ARE) or (type(value) is tuple and _is_frozen(value)):
        return watch(read)
    if isinstance(value, NUMBERS):
        if type(value) in (int, float, complex) or isinstance(value, np.number):
            k.watches.numbers[path] = read
        return watch(read)
    if type(value) is np.ndarray:
        table = arrays.table(k, value, str(path[-1]))
        watch(lambda: snapshot(read()))
        return table
    if isinstance(value, set | frozenset) and is_constant(tuple(value)):
        watch(lambda: snapshot(read()))
        return tuple(value)
    k.watches.objects[path] = read
    watch(lambda: (type(now := read()), isinstance(now, tuple | list) and len(now)))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Struct(type(value), {name: inner(name) for name in value._fields})
    if type(value) in (tuple, list):
        if _is_frozen(tuple(value)):
            return List(watch(lambda: (type(now := read()), *now))[1:])
        items = (inner(n, lambda sequence, n: sequence[n]) for n in range(len(value)))
        return List(items) if type(value) is list else tuple(items)
    if isinstance(value, MethodType):
        return Partial(inner("__func__"), (inner("__self__"),))
    if isinstance(value, functools.partial):
        keywords = {name: inner(name, lambda p, name: p.keywords[name]) for name in value.keywords}
        return Partial(inner("func"), inner("args"), keywords)
    if hasattr(type(value), "__dlpack__"):
        return Unusable(f"a kernel cannot capture the array {path[-1]}: pass it as an argument")
    return Outside(type(value), path, read)


def _is_xp(value: Any) -> bool:
    """Whether it is either backend's `xp`, which is NumPy to a kernel."""
    return (
        value is sys.modules.get("cupy", _is_xp)
        or type(value).__module__ == "aiogpu._cpu.namespace"
    )


def _is_frozen(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_frozen, value))
    return isinstance(value, (*NUMBERS, *_AS_THEY_ARE))


def attribute(k: Builder, owner: Any, name: str) -> Value:
    """Of a module, a class, an enum's member or an `Outside`."""
    path, read = (
        (owner.path, owner.read) if isinstance(owner, Outside) else ((owner,), lambda: owner)
    )
    if not hasattr(read(), name):
        shown = getattr(read(), "__name__", type(read()).__name__)
        raise Refusal(f"{shown} has no attribute {name}")
    if isinstance(owner, ModuleType) and is_library(owner.__name__):
        if isinstance(value := getattr(owner, name), (*NUMBERS, *_AS_THEY_ARE)):
            return np if _is_xp(value) else value
    elif isinstance(owner, Outside):
        return capture(k, (*path, name), lambda: getattr(read(), name))
    return capture(k, (*path, name), functools.partial(getattr, owner, name))


def is_library(module: str | None) -> bool:
    """Whether a module is one whose names do not change."""
    package = str(module).partition(".")[0]
    return package in ("aiogpu", "numpy") or is_standard(package)


def global_name(k: Builder, names: dict[str, Any], name: str) -> Value:
    """Raises KeyError if there is none."""
    if is_library(names.get("__name__")):
        return names[name]
    path = (id(names), name)
    if name not in names:
        k.watches.read(path, functools.partial(names.__contains__, name))
        raise KeyError(name)
    return capture(k, path, functools.partial(names.__getitem__, name))


def function(k: Builder, given: FunctionType, with_defaults: bool = True) -> Function:
    """`%autoreload` replaces a function's code and defaults, and keeps the function."""
    code, ours = given.__code__, is_library(given.__module__)

    def take(path: Path, read: Reader) -> Value:
        try:
            return read() if ours else capture(k, (given, *path), read)
        except ValueError:
            raise Refusal(f"{path[-1]} has no value here") from None

    def default(name: str) -> Any:
        return defaults_of(given)[name]

    if not ours:
        k.watches.read((given, "__code__"), functools.partial(getattr, given, "__code__"))
    cells = {
        name: functools.partial(take, (name,), functools.partial(getattr, cell, "cell_contents"))
        for name, cell in zip(code.co_freevars, given.__closure__ or (), strict=True)
    }
    defaults = {
        name: take(("default", name), functools.partial(default, name))
        for name in defaults_of(given)
        if with_defaults
    }
    found = source.find(code, given.__globals__)
    return Function(found, code.co_filename, given.__globals__, defaults, cells)


def defaults_of(given: FunctionType) -> dict[str, Any]:
    names = given.__code__.co_varnames[: given.__code__.co_argcount]
    positional = zip(names[::-1], (given.__defaults__ or ())[::-1], strict=False)
    return dict(positional) | (given.__kwdefaults__ or {})


def fields_of(cls: type) -> tuple[str, ...] | None:
    """Of a named tuple or a dataclass."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return getattr(cls, "_fields", None) if issubclass(cls, tuple) else None
