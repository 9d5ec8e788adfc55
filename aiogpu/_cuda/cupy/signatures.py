"""Finds a call's arguments by name, also for compiled functions."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from aiogpu._patches import Function

Argument: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""From a call's arguments to one of them, or None if it was left out."""


@functools.cache
def parameters_of(function: Function) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # Cython leaves the signature on the first line of the docstring
        declared = re.search(r"\((.+)\)", (function.__doc__ or "").partition("\n")[0])
        parts = declared[1].split(",") if declared else []  # an operator has none
        return [re.split(r"[=:]", part)[0].split()[-1] for part in parts]


def argument(function: Function, name: str) -> Argument:
    parameters = parameters_of(function)
    if name not in parameters:
        raise AttributeError(f"{function.__qualname__} has no parameter {name!r}")
    position = parameters.index(name)
    return lambda args, kwargs: args[position] if position < len(args) else kwargs.get(name)
