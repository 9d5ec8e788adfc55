"""The user's own streams and devices: `with stream:`, `stream=` and `with Device():`.

CuPy keeps these for each thread, so across an await they would leak into other tasks. Here they
move the running task or thread instead, which also keeps its work in order.
"""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

from cupy.cuda.runtime import getDevice, setDevice, streamLegacy
from cupy.cuda.stream import _BaseStream

from aiogpu._cuda.context import Context, original_of
from aiogpu._cuda.cupy.states import is_outside, running
from aiogpu._cuda.streams import UserStream
from aiogpu._patches import Function
from aiogpu._runtime.placement import close_scope, this_thread
from aiogpu._runtime.places import Choice, Place
from aiogpu._runtime.state import State
from aiogpu._runtime.streams import Stream
from aiogpu._runtime.threads import ThreadState, Untracked

_device_scopes: ContextVar[tuple[tuple[Any, Choice], ...]] = ContextVar(
    "aiogpu.devices", default=()
)


class Scopes:
    def __init__(self, context: Context) -> None:
        self._context = context

    def user_stream(self, handle: Any) -> UserStream:
        stream = UserStream(self._context, Place(getDevice(), "normal"), handle)
        self._context.reclaimer.watch(stream)
        return stream

    def enter(self, enter: Function) -> Function:
        def __enter__(handle: Any) -> Any:
            state = running()
            if type(state) is Untracked or handle.device_id not in (-1, getDevice()):
                return enter(handle)  # raises if the stream is another device's
            self._enter(state, handle, sys._getframe(1))
            vars(handle)["_aiogpu_entered"] = vars(handle).get("_aiogpu_entered", 0) + 1
            return handle

        return __enter__

    def exit(self, exit: Function) -> Function:
        def __exit__(handle: Any, *exc_info: object) -> None:
            state = running()
            if type(state) is Untracked:
                exit(handle, *exc_info)
                return
            hooked = vars(handle).get("_aiogpu_entered")
            if hooked:
                handle._aiogpu_entered -= 1
            # It may be another task's, whose abandoned coroutine the collector is closing.
            if state.user_streams and state.user_streams[0].handle == handle:
                self.leave(state)
            if not hooked:  # it was entered before the backend started, so it lies beneath ours
                this_thread.leave()
                exit(handle, *exc_info)

        return __exit__

    def use(self, use: Function) -> Function:
        def use_(handle: Any) -> Any:
            state = running()
            if type(state) is Untracked or handle.device_id not in (-1, getDevice()):
                return use(handle)
            self.leave(state)
            self._enter(state, handle, sys._getframe(1))
            return handle

        return use_

    def leave(self, state: State) -> None:
        """Go back from the innermost of the user's streams."""
        stream = state.exit_user_stream()
        if type(stream) is UserStream and stream not in state.user_streams:
            stream.depart()  # the user may now destroy it
            state.prepare()  # our stream waits for it, and so holds back what it may still use
            self._context.reclaimer.flush(stream)
        elif stream is not None:
            state.prepare()
        if state.lent:
            state.expose(())

    def enter_device(self, enter: Function) -> Function:
        def __enter__(device: Any) -> Any:
            if (state := self._task_state(device)) is None:
                return enter(device)
            choice = state.open_scope(sys._getframe(1), device=device.id)
            _device_scopes.set((*_device_scopes.get(), (device, choice)))
            return device

        return __enter__

    def exit_device(self, exit: Function) -> Function:
        def __exit__(device: Any, kind: object = None, *exc_info: object) -> None:
            scopes = _device_scopes.get()
            ours = [scope for scope in scopes if scope[0] is device]
            if ours:
                _device_scopes.set(tuple(scope for scope in scopes if scope is not ours[-1]))
                close_scope(ours[-1][1], kind)
            elif kind is not GeneratorExit or self._task_state(device) is None:
                exit(device, kind, *exc_info)

        return __exit__

    def use_device(self, use: Function) -> Function:
        def use_(device: Any) -> Any:
            if (state := self._task_state(device)) is None:
                return use(device)
            state.open_scope(None, device=device.id)
            return device

        return use_

    def _task_state(self, device: Any) -> State | None:
        """A thread's state follows the thread's device by itself."""
        state = running()
        is_valid = 0 <= device.id < self._context.backend.device_count
        return state if is_valid and not isinstance(state, ThreadState | Untracked) else None

    def _enter(self, state: State, handle: Any, caller: FrameType) -> None:
        handle = original_of(handle)
        stream: Stream | None = state.stream
        if stream is None or stream.handle is not handle:
            stream = self._context.by_ptr.get(handle.ptr) or self.user_stream(handle)
        state.enter_user_stream(stream)
        state.expose(())
        # Only a stream that another library made has no device, apart from the default one.
        is_theirs = handle.device_id == -1 and handle.ptr > streamLegacy
        if (is_theirs or "_aiogpu_lent" in vars(handle)) and is_outside(caller) and not state.depth:
            state.lend()


def current_stream(original: Function) -> Function:
    def get_current_stream(device_id: int = -1) -> Any:
        state = running()
        state.expose(())  # whoever asks may queue work on it
        if device_id != -1 and type(state) is not Untracked:
            for stream in state.user_streams:  # only the current device's is entered
                if stream.place.device == device_id:
                    return stream.handle
        return original_of(original(device_id))

    return get_current_stream


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """Without a scope: the state follows the thread's device."""
    before = getDevice()
    setDevice(before if device < 0 else device)
    try:
        yield
    finally:
        setDevice(before)


@contextlib.contextmanager
def on_stream(handle: Any) -> Iterator[None]:
    """A call's `stream` argument moves the task for that one call."""
    if not hasattr(handle, "ptr"):  # it is None, or CuPy will refuse it
        yield
        return
    if not isinstance(handle, _BaseStream):
        handle = _BaseStream(handle.ptr, -1)
    with on_device(handle.device_id), handle:
        yield
