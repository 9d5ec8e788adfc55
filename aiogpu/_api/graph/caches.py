"""Lets a graph call a function of `functools.cache`'s, once the result is in its cache."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from aiogpu._api.graph.kinds import VALUES, is_constant
from aiogpu._errors import NotYet, Unreplayable
from aiogpu._runtime.script import Script
from aiogpu._runtime.traced import frozen


def asking(
    cached: Callable[..., Any],
    source: str,
    subject: str,
    script: Script,
    sources: dict[int, str],
    visit: Callable[[Any, str, str], Any],
) -> Callable[..., Any]:
    """A stand-in. The script asks the cache at each call, and `visit` checks the answer."""

    def argument(value: Any) -> str:
        if type(value) is tuple:
            return f"({''.join(f'{argument(item)}, ' for item in value)})"
        if type(value) in VALUES or is_constant(value) or isinstance(value, np.dtype):
            return script.constant(value)
        if id(value) not in sources:
            raise Unreplayable(f"it passes a new {type(value).__name__} to {subject}")
        return sources[id(value)]

    def stop(*_: object) -> NoReturn:
        """Nothing runs during a capture, so the cache would keep arrays that were never filled."""
        raise NotYet(f"{subject} does not have the result in its cache")

    def call(*args: Any, **kwargs: Any) -> Any:
        if not script.is_being_written():
            return cached(*args, **kwargs)
        args, kwargs = tuple(map(frozen, args)), {k: frozen(v) for k, v in kwargs.items()}
        given = [*map(argument, args), *(f"{k}={argument(v)}" for k, v in kwargs.items())]
        watcher = sys.gettrace()
        sys.settrace(stop)
        try:
            result = cached(*args, **kwargs)
        finally:
            sys.settrace(watcher)
        name = script.assign(f"{source}({', '.join(given)})", subject)
        return visit(result, name, f"{subject}(...)")

    return call
