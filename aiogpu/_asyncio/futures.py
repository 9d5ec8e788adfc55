"""Futures that pass their setter's device work on to whoever reads the outcome."""

import asyncio
import functools
from types import MethodType
from typing import Any

from aiogpu._patches import IMMUTABLE_TYPE, Function
from aiogpu._runtime.backend import Events
from aiogpu._runtime.ordering import acquire, release

# `wait` reads nothing, but it adds and removes a callback.
_READS = ("result", "exception", "cancelled", "add_done_callback", "remove_done_callback")
_set_result = asyncio.Future.set_result
_set_exception = asyncio.Future.set_exception


def attach(future: Any, events: Events) -> bool:
    """Order every reader of a finished future after `events`. False if `await` gets around that."""
    future._aiogpu_events = events
    plain: Any = type(future)
    if not plain.__flags__ & IMMUTABLE_TYPE:
        future.__class__ = _carrying(plain)  # so that other futures pay nothing
        return True
    for name in _READS:
        setattr(future, name, MethodType(_reader(plain, name), future))
    return False


@functools.cache
def _carrying(plain: Any) -> Any:
    if "_aiogpu_carrying" in vars(plain):
        return plain
    methods = {name: _reader(plain, name) for name in (*_READS, "__await__", "__iter__")}
    return type(plain.__name__, (plain,), {"__slots__": (), "_aiogpu_carrying": True, **methods})


@functools.cache
def _reader(plain: Any, name: str) -> Function:
    method = getattr(plain, name)

    def read(future: Any, *args: Any, **kwargs: Any) -> Any:
        acquire(future._aiogpu_events)
        return method(future, *args, **kwargs)

    return read


def set_result(future: Any, result: Any, /) -> None:
    _set_result(future, result)
    if events := release():
        attach(future, events)


def set_exception(future: Any, exception: Any, /) -> None:
    _set_exception(future, exception)
    if events := release():
        attach(future, events)


class Future(asyncio.Future[Any]):
    """What `loop.create_future()` makes."""

    set_result = set_result
    set_exception = set_exception
