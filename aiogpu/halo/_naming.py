"""Finds the arrays that a step's function names, before it is called."""

import contextlib
import functools
from collections.abc import Sequence
from types import FunctionType, MethodType
from typing import Any

import aiogpu


def named_arrays(fn: Any, args: Sequence[Any]) -> dict[object, Any]:
    """Its arguments and variables, and the attributes and keys of those that its code spells out.

    Each has a key that is the same on every rank. Of lists, only arguments count: others may hold
    the fields of other tasks, which are at other steps on other ranks.
    """
    values: dict[object, Any] = {}
    if isinstance(fn, functools.partial):
        values.update(fn.keywords)
        fn, args = fn.func, (*fn.args, *args)
    if isinstance(fn, MethodType):
        fn, args = fn.__func__, (fn.__self__, *args)
    words: Sequence[Any] = ()
    if isinstance(fn, FunctionType):
        code, names = fn.__code__, fn.__globals__
        words, args = code.co_names + code.co_consts, (*args, *(fn.__defaults__ or ()))
        for name in code.co_names:
            if name in names:
                values[name] = names[name]
        for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                values[name] = cell.cell_contents
    for position, arg in enumerate(args):
        values[position] = arg
        if type(arg) in (list, tuple):
            values.update({(position, n): item for n, item in enumerate(arg)})

    arrays, array_type = {}, aiogpu.xp.ndarray
    for key, value in values.items():
        if isinstance(value, array_type):
            arrays[key] = value
        elif members := _members(value):
            for word in words:
                if type(word) is str and isinstance(members.get(word), array_type):
                    arrays[key, word] = members[word]
    return arrays


def _members(value: Any) -> Any:
    if type(value) is dict:
        return value
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", ()), value, strict=False))
    return getattr(value, "__dict__", None)
