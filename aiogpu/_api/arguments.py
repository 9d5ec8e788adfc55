"""Finds the values that a call of a user's function was given, directly or not."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from aiogpu._api.assignments import assigned_in, value_of

_DEPTH = 3  # of containers and objects


def possible_outputs(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], list[Any]]:
    """The values that a call was plainly meant to write, and all that it may have been."""
    if named := [kwargs[name] for name in ("out", "output") if kwargs.get(name) is not None]:
        return list(_reachable(named, _DEPTH)), []
    if isinstance(inputs := getattr(fn, "nin", None), int):  # a ufunc or an elementwise kernel
        return list(args[inputs:]), []
    given = _reachable([fn, *args, *kwargs.values()], _DEPTH)
    return list(_reachable(_written_by(fn, args, kwargs), _DEPTH)), list(given)


def _written_by(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The values that its source assigns to, or calls `out`."""
    if isinstance(fn, functools.partial):
        yield from _written_by(fn.func, fn.args + args, fn.keywords | kwargs)
    elif inspect.ismethod(fn):
        yield from _written_by(fn.__func__, (fn.__self__, *args), kwargs)
    elif inspect.isfunction(fn):
        with contextlib.suppress(TypeError, ValueError):  # the call was wrong, or a cell is empty
            given = inspect.signature(fn).bind_partial(*args, **kwargs).arguments
            outer = inspect.getclosurevars(fn)
            variables = {**outer.globals, **outer.nonlocals, **given}
            for name in ("out", *assigned_in(fn.__code__)):
                yield value_of(name, variables)


def _reachable(values: Any, depth: int) -> Iterator[Any]:
    for value in values:
        yield value
        if depth:
            yield from _reachable(_contents(value), depth - 1)


def _contents(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif callable(value):
        owner = getattr(value, "__self__", None)
        yield owner
        if not callable(owner) and type(owner).__module__ != "builtins":
            yield from getattr(owner, "__dict__", {}).values()
        for cell in getattr(value, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                yield cell.cell_contents
