"""Finds an order that all ranks share for tasks whose own order comes from a set.

A set's order follows hashes, and those of strings and of objects differ between processes.
"""

import asyncio
import dataclasses
import enum
import inspect
import itertools
import types
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any

from aiogpu._errors import AiogpuError
from aiogpu._patches import Function, Patches

_MOST = 16  # items of a tuple that we look at

_unordered: ContextVar[str | None] = ContextVar("aiogpu.unordered", default=None)


def order_as_completed() -> None:
    """Have `asyncio.as_completed` start its tasks in the caller's order, not by their addresses."""
    Patches().wrap_in_place(asyncio.as_completed, _in_order)


def refuse_if_unordered(call: str) -> None:
    if name := _unordered.get():
        raise AiogpuError(
            f"{name}() calls {call}, and as_completed() got its coroutines in a set, whose order "
            "differs between ranks: pass them in a list"
        )


def words_of(coro: Any) -> int:
    """A digest of the text among a coroutine's arguments, which tells a sweep's cases apart.

    Bare numbers do not count: they are often a rank's own data, such as two counts, and these
    may happen to be another rank's in reverse.
    """
    frame = getattr(coro, "cr_frame", None)
    if frame is None:
        return 0
    code, values = frame.f_code, frame.f_locals
    stars = (code.co_flags & inspect.CO_VARARGS) > 0
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars]
    arguments = [list(_parts(values.get(name))) for name in names]
    if isinstance(values, dict):
        values.clear()  # before Python 3.13 this is a copy, which would keep the arguments alive
    named = [parts for parts in arguments if any(isinstance(part, str) for part in parts)]
    return zlib.crc32(ascii(named).encode())


def _parts(value: object, depth: int = 2) -> Iterator[object]:
    if isinstance(value, enum.Enum):
        yield str(value.name)
    elif isinstance(value, str | int | float):
        yield value
    elif isinstance(value, PurePath):
        yield str(value)
    elif isinstance(value, type | types.FunctionType):
        yield value.__qualname__
    elif depth and isinstance(value, tuple):
        for item in value[:_MOST]:
            yield from _parts(item, depth - 1)
    elif depth and dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _parts(getattr(value, field.name, None), depth - 1)


def _in_order(as_completed: Function) -> Function:
    def call(fs: Any, *args: Any, **kwargs: Any) -> Any:
        if not (asyncio.isfuture(fs) or asyncio.iscoroutine(fs)):  # which it refuses
            fs = itertools.chain(_futures(fs))  # Python 3.11 takes a generator for a coroutine
        return as_completed(fs, *args, **kwargs)

    return call


def _futures(awaitables: Iterable[Any]) -> Iterator[asyncio.Future[Any]]:
    names = {
        each: getattr(each, "__qualname__", None) if asyncio.iscoroutine(each) else None
        for each in awaitables
    }
    counts = Counter(names.values() if isinstance(awaitables, set | frozenset) else ())
    for each, name in names.items():
        # The task and its children inherit this.
        token = _unordered.set(name if name and counts[name] > 1 else _unordered.get())
        try:
            future = asyncio.ensure_future(each)
        finally:
            _unordered.reset(token)
        yield future
