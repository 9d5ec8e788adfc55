"""Finds the values that a call of a user's function was given, directly or not."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

_DEPTH = 3  # of containers and objects


def possible_outputs(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Any]:
    """The values that a call may have been meant to write, where it does not say which."""
    if named := [kwargs[name] for name in ("out", "output") if kwargs.get(name) is not None]:
        return list(_reachable(named, _DEPTH))
    if isinstance(inputs := getattr(fn, "nin", None), int):  # a ufunc or an elementwise kernel
        return list(args[inputs:])
    return list(_reachable([fn, *args, *kwargs.values()], _DEPTH))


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
