"""Finds the views of a host array that the running task can reach.

NumPy keeps no list of an array's views, and to lock an array leaves its older views writable.
"""

import array
import asyncio
import contextlib
import ctypes
import dis
import gc
import inspect
import logging
import mmap
import sys
import threading
from collections import ChainMap
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from aiogpu._api.assignments import assigned_near, value_of
from aiogpu._api.host_arrays import is_constant
from aiogpu._compiler.codes import names_in
from aiogpu._compiler.ir import HostArray
from aiogpu._origins import is_users_module
from aiogpu._runtime.frames import is_from
from aiogpu._runtime.layouts import addresses, overlap, owner_of, region_of

_BYTES_FOR_A_VISIT = 2048  # copying this many takes about as long as looking at one object
_VISITS = 4096  # that are always allowed
_ITEMS_FOR_A_VISIT = 8  # of plain data, which is looked at in bulk
_CONTAINERS = frozenset({list, tuple, dict, set})
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, CodeType})
_BUFFERS = (memoryview, bytearray, mmap.mmap, array.array, ctypes.Array)
_DEAD_ENDS = (asyncio.AbstractEventLoop, asyncio.Task, logging.Logger, threading.Thread, FrameType)
_GET_AWAITABLE, _CACHE = dis.opmap["GET_AWAITABLE"], dis.opmap["CACHE"]


def is_awaited_at_once() -> bool:
    """Whether the user's next instruction awaits what their call of aiogpu returns."""
    frame = sys._getframe(1)
    while is_from(frame, "aiogpu._api.") and not _is_a_coroutine(frame) and frame.f_back:
        frame = frame.f_back
    code = frame.f_code.co_code
    following = (code[at] for at in range(frame.f_lasti + 2, len(code), 2) if code[at] != _CACHE)
    return next(following, None) == _GET_AWAITABLE


def is_filled_meanwhile(host: HostArray) -> bool:
    """Whether it is a part of an array that the task's code assigns to, as a ring's slot is.

    To lock it would lock the other parts too. A wrong guess costs a copy or raises an error.
    """
    if (owner := owner_of(host)).nbytes <= host.nbytes:
        return False
    for frame in _frames():
        code = frame.f_code
        for name in assigned_near(code, code.co_filename, frame.f_lineno or 0):
            value = value_of(name, ChainMap(_locals(frame), frame.f_globals))
            is_larger = issubclass(type(value), np.ndarray) and value.nbytes > host.nbytes
            if is_larger and owner_of(value) is owner and _shares(value, host):
                return True
    return False


def views_in_reach(host: HostArray) -> tuple[list[HostArray], bool]:
    """The arrays that share its elements, and whether the task has no other way to write those.

    The search gives up once it has taken about as long as a copy would.
    """
    views: list[HostArray] = []
    if is_constant(host):
        return views, True
    budget = _VISITS + host.nbytes // _BYTES_FOR_A_VISIT
    todo, seen, complete = _variables(), set(), True
    for value in todo:  # which grows, and keeps each id in use
        kind = type(value)
        if kind is np.ndarray and not np.may_share_memory(value, host):  # as in a list of chunks
            continue
        if kind in _SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(kind, np.ndarray):
            views += [value] * _shares(value, host)
        elif (memory := _writable_memory(value)) is not None:
            complete = complete and not _shares(memory, host)
        elif kind in _CONTAINERS and len(value) > _VISITS // 4:
            level = [value]
            while level:
                budget -= 1 + sum(map(len, level)) // _ITEMS_FOR_A_VISIT
                if len(todo) > budget:
                    return views, False
                items = [item for item in gc.get_referents(*level) if type(item) not in _SCALARS]
                level = [item for item in items if type(item) in _CONTAINERS]
                todo += [item for item in items if type(item) not in _CONTAINERS]
        else:
            todo += _parts(value)
            if len(todo) > budget:
                return views, False
    return views, complete


def _shares(other: HostArray, host: HostArray) -> bool:
    other = np.asarray(other)  # a subclass could run code of its own
    return np.may_share_memory(other, host) and overlap(region_of(other), region_of(host))


def _writable_memory(value: Any) -> HostArray | None:
    """The addresses of a buffer or a tensor, neither of which can be locked."""
    torch = sys.modules.get("torch")
    with contextlib.suppress(ValueError, RuntimeError):  # it is closed, or has no storage
        if issubclass(type(value), _BUFFERS) and not (view := memoryview(value)).readonly:
            return np.asarray(view)
        if torch and issubclass(type(value), torch.Tensor):
            with torch._C.DisableTorchFunction():
                storage = value.untyped_storage()
                size = storage.nbytes() if value.is_cpu else 0
                return addresses(storage.data_ptr() or 1, (size,), (1,), 1)
    return None


def _frames() -> Iterator[FrameType]:
    """The task's, apart from our own."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_from(frame, ("aiogpu._asyncio.", "asyncio.events.", "asyncio.runners.")):
        if not is_from(frame, "aiogpu."):
            yield frame
        frame = frame.f_back


def _locals(frame: FrameType) -> dict[str, Any]:
    if (variables := frame.f_locals) is frame.f_globals:
        return {}
    found = dict(variables)
    # Before Python 3.13 this is a copy, which would keep what the function drops.
    is_a_copy = type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_a_copy and sys.getrefcount(variables) <= 3:  # else it has called `locals()`
        variables.clear()
    return found


def _variables() -> list[Any]:
    """The values of the variables that the task's functions have, and of the globals they name."""
    found: list[object] = []
    for frame in _frames():
        found += (*_named(frame.f_code, frame.f_globals), *_locals(frame).values())
    return found


def _parts(value: Any) -> Iterable[object]:
    """A library's code is taken to use only what it is given."""
    kind = type(value)
    if kind is FunctionType:
        names = value.__globals__ if is_users_module(value.__module__) else {}
        held = value.__closure__, value.__defaults__, value.__kwdefaults__
        return (*_named(value.__code__, names), *held)
    if issubclass(kind, ModuleType):
        return _public(value) if kind is ModuleType and is_users_module(value.__name__) else ()
    if issubclass(kind, type):
        is_users = is_users_module(value.__module__)
        return (*vars(value).values(), *value.__bases__) if is_users else ()
    if issubclass(kind, _DEAD_ENDS) or str(kind.__module__).startswith("aiogpu"):
        return ()
    return gc.get_referents(value)


def _public(module: ModuleType) -> list[object]:
    return [value for name, value in vars(module).items() if not name.startswith("__")]


def _named(code: CodeType, names: dict[str, Any]) -> list[object]:
    return [names[name] for name in names_in(code) if name in names]


def _is_a_coroutine(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_COROUTINE)
