"""Keeps each of CuPy's thread-local settings in the task that made it.

Those that Python code reads move to a context variable, so the task's children inherit them.
Those that compiled code reads are put on and taken off with each of the task's steps.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import cupy
from cupy.cuda.memory_hook import MemoryHook

from aiogpu._cuda.cupy.states import running
from aiogpu._patches import Function
from aiogpu._runtime.threads import ThreadState, Untracked

_plan: ContextVar[Any] = ContextVar("aiogpu.fft_plan", default=None)
_callbacks: ContextVar[tuple[Any, ...]] = ContextVar("aiogpu.fft_callbacks", default=())
_Callbacks = cupy.fft.config.set_cufft_callbacks
# From before they are hooked.
_enter_callbacks, _exit_callbacks = _Callbacks.__enter__, _Callbacks.__exit__
_exit_memory_hook = MemoryHook.__exit__


class ContextLocal:
    """Takes the place of a `threading.local`, whose values it starts from."""

    def __init__(self, local: Any) -> None:
        vars(self).update(_local=local, _values=ContextVar("aiogpu.setting"))

    def __getattr__(self, name: str) -> Any:
        values = self._values.get({})
        return values[name] if name in values else getattr(self._local, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._values.set({**self._values.get({}), name: value})


def enter_plan(original: Function) -> Function:
    def __enter__(plan: Any) -> Any:
        _plan.set(plan)
        return plan

    return __enter__


def exit_plan(original: Function) -> Function:
    def __exit__(plan: Any, *exc_info: object) -> None:
        if _plan.get() is plan:
            _plan.set(None)
        else:  # it was entered before the backend started
            original(plan, *exc_info)

    return __exit__


def current_plan(original: Function) -> Function:
    return lambda: _plan.get() or original()


def enter_callbacks(original: Function) -> Function:
    def __enter__(block: Any) -> Any:
        manager = _manager_of(block)
        _callbacks.set((*_callbacks.get(), (manager, manager.cb_load_data, manager.cb_store_data)))
        return manager

    return __enter__


def exit_callbacks(original: Function) -> Function:
    def __exit__(block: Any, *exc_info: object) -> None:
        if blocks := _callbacks.get():
            _callbacks.set(blocks[:-1])
        else:
            original(block, *exc_info)

    return __exit__


def current_callbacks(original: Function) -> Function:
    def get_current_callback_manager() -> Any:
        if not (blocks := _callbacks.get()):
            return original()
        manager, load, store = blocks[-1]
        if manager.cb_load_data is load and manager.cb_store_data is store:
            return manager
        # Blocks with the same code share a manager, which has the data of the latest to be made.
        return _manager_of(
            _Callbacks(
                cb_load=manager.cb_load or None,
                cb_store=manager.cb_store or None,
                cb_load_data=load,
                cb_store_data=store,
                cb_ver=manager.identity,
            )
        )

    return get_current_callback_manager


def _manager_of(block: Any) -> Any:
    manager = _enter_callbacks(block)  # the only way to learn it
    _exit_callbacks(block, None, None, None)
    return manager


class _Setting(NamedTuple):
    key: object
    enter: Callable[[], Any]
    leave: Callable[[], Any]


def _keep(key: object, enter: Callable[[], Any], leave: Callable[[], Any]) -> None:
    state = running()
    if isinstance(state, ThreadState | Untracked):
        enter()
    else:
        state.enter()
        enter()
        state.thread_locals += (_Setting(key, enter, leave),)


def _drop(key: object) -> None:
    if type(state := running()) is not Untracked:
        kept = (each for each in state.thread_locals if getattr(each, "key", None) is not key)
        state.thread_locals = tuple(kept)


def enter_memory_hook(original: Function) -> Function:
    def __enter__(hook: Any) -> Any:
        _keep(hook, lambda: original(hook), lambda: _exit_memory_hook(hook))
        return hook

    return __enter__


def exit_memory_hook(original: Function) -> Function:
    def __exit__(hook: Any, *exc_info: object) -> None:
        _drop(hook)
        # It is not on if the collector is closing the coroutine of an abandoned task.
        if cupy.cuda.memory_hook.get_memory_hooks().get(hook.name) is hook:
            original(hook, *exc_info)

    return __exit__


def optimizing(original: Function) -> Function:
    def set_current_context(context: Any) -> None:
        _drop(original)
        if context is None:
            original(None)
        else:
            _keep(original, lambda: original(context), lambda: original(None))

    return set_current_context
