"""The ways past the guard, each made to wait for the CPU backend's queued work on tensors.

They are hooked at the first such work, and cost one test while there is none.
"""

import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from traceback import walk_stack
from types import ModuleType
from typing import Any

import anyio.to_thread
import torch
from torch import nn

from aiogpu._integrations.pytorch import guard
from aiogpu._integrations.pytorch.bytecode import is_updating
from aiogpu._origins import is_users_file
from aiogpu._patches import Function, Patches
from aiogpu._runtime.frames import is_from

_CHANGE_A_MODULE = {
    nn.Module: "__delattr__ __setattr__ add_module register_buffer register_parameter "
    "register_forward_hook register_forward_pre_hook",
    nn.ModuleDict: "__delitem__ clear",
    nn.ModuleList: "insert",
    nn.Sequential: "insert",
}
_POOLS = ("aiogpu.", "anyio.", "concurrent.futures.")


@functools.cache
def install() -> None:
    patches = Patches()
    wrap = patches.wrap
    for kind, names in _CHANGE_A_MODULE.items():
        for name in names.split():
            wrap(kind, name, _before(_wait_for_users))
    for name in ("get_state", "manual_seed", "seed", "set_state"):
        wrap(torch.Generator, name, _before(_wait_for_users))
    # A hook's handle does not say whose it is, and TorchScript calls no function mode.
    wrap(torch.utils.hooks.RemovableHandle, "remove", _before(_wait_for_all))
    wrap(torch._C.ScriptFunction, "__call__", _before(_wait_for_all))
    wrap(torch._C.ScriptMethod, "__call__", _before(_wait_for_all))
    patches.when_imported(["torch._dynamo.eval_frame"], functools.partial(_hook_dynamo, patches))
    # The guard is a thread's own, so a call takes it along.
    wrap(ThreadPoolExecutor, "submit", _submitting)
    patches.wrap_in_place(anyio.to_thread.run_sync, _running_sync)
    wrap(threading.Thread, "start", _before(_guard_a_thread))


def has_unguarded_threads() -> bool:
    """Whether the user's code is running in another thread, where it may use any tensor."""
    ours = {threading.get_ident(), *guard.in_calls}
    return any(
        is_users_file(frame.f_code.co_filename)
        for thread, top in sys._current_frames().items()
        if thread not in ours
        for frame, _ in walk_stack(top)
    )


def _before(act: Callable[..., None]) -> Callable[[Function], Function]:
    def wrapper(method: Function) -> Function:
        def hooked(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and guard.queued:
                act(self, *args)
            return method(self, *args, **kwargs)

        hooked.__code__ = hooked.__code__.replace()  # torch.compile tells methods apart by this
        return hooked

    return wrapper


def _wait_for_all(*_: object) -> None:
    guard.wait(guard.earlier())


def _wait_for_users(changed: object, *args: Any) -> None:
    # As `model.eval()` does before each inference.
    sets_the_same = len(args) == 2 and vars(changed).get(args[0], args) is args[1]
    # `model.calls += 1` has read already, so to wait would lose the function's own count.
    counter = args[0] if len(args) == 2 and is_updating(sys._getframe(2)) else None
    guard.wait(
        event
        for event, uses in guard.earlier().items()
        if changed is torch.default_generator
        or (id(changed) in uses.objects and (uses.assigns or not sets_the_same))
        if counter not in uses.stored
    )


def _hook_dynamo(patches: Patches, module: ModuleType) -> None:
    """A compiled function would be compiled again for the guard, and in pieces."""

    def enter(callback: object) -> None:
        if callback:
            _wait_for_all()
            guard.lift()

    if hasattr(module, "_callback_from_stance"):  # each such call begins here
        patches.wrap(module, "_callback_from_stance", _before(enter))


def _submitting(submit: Function) -> Function:
    return lambda pool, fn, /, *args, **kwargs: submit(pool, _with_the_guard(fn), *args, **kwargs)


def _running_sync(run_sync: Function) -> Function:
    return lambda func, *args, **options: run_sync(_with_the_guard(func), *args, **options)


def _with_the_guard(fn: Function) -> Function:
    if not guard.queued:
        return fn
    return functools.partial(_guarded, guard.in_calls.get(threading.get_ident()), fn)


def _guarded(before: Any, fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    if before is not None:  # it is part of an ordered call
        with guard.in_a_call(before):
            return fn(*args, **kwargs)
    guard.put_in_force()
    try:
        return fn(*args, **kwargs)
    finally:
        guard.lift()


def _guard_a_thread(thread: threading.Thread) -> None:
    if not is_from(sys._getframe(2), _POOLS):  # whose calls are guarded one by one
        thread.run = _with_the_guard(thread.run)  # type: ignore[method-assign]
