"""Every allocator that the user chooses is wrapped, and `using_allocator` stays in its task."""

import sys
from typing import Any

import cupy
from cupy.cuda.memory import (
    _get_thread_local_allocator,
    _malloc,
    _set_thread_local_allocator,
    get_allocator,
    set_allocator,
)

from aiogpu._cuda.context import Context
from aiogpu._cuda.cupy.states import installed, is_outside, running
from aiogpu._cuda.memory.allocator import Allocation, chosen_allocator, wrap_allocator
from aiogpu._patches import Function
from aiogpu._runtime.addresses import export
from aiogpu._runtime.unseen import escape


class Allocators:
    def __init__(self, context: Context) -> None:
        self._context = context

    def wrap_those_in_use(self) -> None:
        _change_those_in_use(self._wrap)

    def unwrap_those_in_use(self) -> None:
        _change_those_in_use(lambda ours: getattr(getattr(ours, "__self__", 0), "wrapped", ours))

    def set_for_all(self, original: Function) -> Function:
        def set_allocator(allocator: Any = None) -> None:
            if chosen_allocator.get() is not None:
                raise ValueError(
                    "Can't change the global allocator inside `using_allocator` context manager"
                )
            original(self._wrap(allocator or _malloc) if installed else allocator)

        return set_allocator

    def set_for_a_block(self, original: Function) -> Function:
        def _set_thread_local_allocator(allocator: Any) -> None:
            if allocator is None:  # the block may be one from before the backend started
                original(None)
            is_new = allocator is not _get_thread_local_allocator()
            chosen_allocator.set(self._wrap(allocator) if is_new else None)

        return _set_thread_local_allocator

    def collecting_first(self, original: Function) -> Function:
        """`del x; pool.free_all_blocks()` should release x."""

        def free_all_blocks(*args: Any, **kwargs: Any) -> None:
            self._context.reclaimer.collect()
            original(*args, **kwargs)

        return free_all_blocks

    def _wrap(self, allocator: Any) -> Any:
        return wrap_allocator(self._context, allocator)


def chosen_first(original: Function) -> Function:
    return lambda: chosen_allocator.get() or original()


def exporting(original: Function) -> Function:
    """Memory without an array is used by its address."""

    def alloc(size: int) -> Any:
        pointer: cupy.cuda.MemoryPointer = original(size)
        if type(pointer.mem) is Allocation:
            export(pointer.mem)
            if not running().depth and is_outside(sys._getframe(1)):
                escape(pointer.mem, pointer.device_id)
        return pointer

    return alloc


def _change_those_in_use(change: Function) -> None:
    local = _get_thread_local_allocator()
    _set_thread_local_allocator(None)  # or the global one could be neither read nor set
    set_allocator(change(get_allocator()))
    _set_thread_local_allocator(local and change(local))
