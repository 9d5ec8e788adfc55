"""The user's own `with stream:` and `with Device():` blocks.

CuPy keeps these per thread, so across an await they would leak into other tasks. In a task they
move the task instead, as `aiogpu.priority` does, which also keeps its work in order.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from cupy.cuda.runtime import getDevice

from aiogpu._cuda.streams import CudaStream, Guest
from aiogpu._patches import Function
from aiogpu._runtime.backend import Place, current

if TYPE_CHECKING:
    from aiogpu._cuda.backend import CudaBackend

_devices_left: ContextVar[tuple[int, ...]] = ContextVar("aiogpu.devices_left", default=())


class _Outside(threading.local):
    """The streams that this thread has entered outside any task."""

    def __init__(self) -> None:
        self.entered: list[Guest | None] = []
        self.used: Guest | None = None


class Visits:
    def __init__(self, backend: CudaBackend) -> None:
        self._backend = backend
        self._reclaimer = backend.reclaimer
        self._outside = _Outside()
        self._departed: deque[Guest] = deque()
        self._departing = threading.Lock()

    def enter(self, enter: Function) -> Function:
        def __enter__(handle: Any) -> Any:
            if current.state is None or handle.device_id not in (-1, getDevice()):
                enter(handle)  # raises if the stream is another device's
                self._outside.entered.append(self._arrive(handle))
            else:
                current.state.visit(self._wrap(handle))
                vars(handle)["_aiogpu_visits"] = vars(handle).get("_aiogpu_visits", 0) + 1
            return handle

        return __enter__

    def exit(self, exit: Function) -> Function:
        def __exit__(handle: Any, *exc_info: object) -> None:
            state = current.state
            outside = self._outside.entered
            entered_outside = outside and (outside[-1] is None or outside[-1].handle is handle)
            if vars(handle).get("_aiogpu_visits") and (state is not None or not entered_outside):
                handle._aiogpu_visits -= 1
                if state is not None:  # else the collector is closing an abandoned coroutine
                    self._end_visit()
                return
            if state is not None:  # entered before the task had a stream, so it lies beneath ours
                state.claim().leave()
            exit(handle, *exc_info)
            if state is not None:
                state.stream.enter()
            if entered_outside:
                self._depart(outside.pop())

        return __exit__

    def use(self, use: Function) -> Function:
        def use_(handle: Any) -> Any:
            if current.state is None or handle.device_id not in (-1, getDevice()):
                use(handle)
                self._depart(self._outside.used)
                self._outside.used = self._arrive(handle)
            else:
                self._end_visit()
                current.state.visit(self._wrap(handle))
            return handle

        return use_

    def enter_device(self, enter: Function) -> Function:
        def __enter__(device: Any) -> Any:
            state = current.state
            if state is None or state.threaded or not 0 <= device.id < self._backend.device_count:
                return enter(device)
            _devices_left.set((*_devices_left.get(), state.place.device))
            state.move(state.place._replace(device=device.id))
            return device

        return __enter__

    def exit_device(self, exit: Function) -> Function:
        def __exit__(device: Any, *exc_info: object) -> None:
            state, left = current.state, _devices_left.get()
            if state is None or state.threaded or not left:
                exit(device, *exc_info)
            else:
                _devices_left.set(left[:-1])
                state.move(state.place._replace(device=left[-1]))

        return __exit__

    def use_device(self, use: Function) -> Function:
        def use_(device: Any) -> Any:
            state = current.state
            if state is None or state.threaded or not 0 <= device.id < self._backend.device_count:
                return use(device)
            state.move(state.place._replace(device=device.id))
            return device

        return use_

    def guest(self, handle: Any) -> Guest:
        guest = Guest(self._backend, Place(getDevice(), "normal"), handle)
        self._reclaimer.watch(guest)
        return guest

    def _wrap(self, handle: Any) -> CudaStream:
        now_on: CudaStream = current.state.claim()
        if now_on.handle is handle:
            return now_on
        return self._backend.by_ptr.get(handle.ptr) or self.guest(handle)

    def _end_visit(self) -> None:
        stream = current.state.end_visit()
        if type(stream) is Guest and stream not in current.state.visits:
            # The task's next stream has waited for it, and the user may now destroy it.
            self._reclaimer.flush(stream)
            stream.depart()

    def _arrive(self, handle: Any) -> Guest | None:
        if not handle.ptr:
            return None  # every task's stream follows the default stream by itself
        guest = self.guest(handle)
        guest.left = math.inf
        return guest

    def _depart(self, guest: Guest | None) -> None:
        if guest is None:
            return
        guest.depart()
        guest.left = self._reclaimer.now
        with self._departing:
            while self._departed and not self._departed[0].busy():
                self._departed.popleft()
            self._departed.append(guest)  # the reclaimer knows it for as long as we keep it
