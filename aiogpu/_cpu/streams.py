"""In-order queues of Python calls."""

from __future__ import annotations

import heapq
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

import numpy as np

from aiogpu._compiler.ir import Plan
from aiogpu._cpu import arrays, kernels
from aiogpu._cpu.namespace import Proxy
from aiogpu._cpu.ordering import Block, Job, note_launch, running
from aiogpu._errors import AiogpuError
from aiogpu._runtime.backend import Event, HostArray, Outcome, Place, Stream, current, upload_layout

if TYPE_CHECKING:
    from aiogpu._cpu.backend import CpuBackend

_TINY = 2048  # elements, in all the operands of an elementwise function or a copy
_tickets = itertools.count()


class CpuEvent(Event):
    """A stream's `seq` counts its jobs, so an event is only a number."""

    __slots__ = ()

    stream: CpuStream

    def pending(self) -> bool:
        return self.seq > self.stream.reached

    def linger(self) -> bool:
        # Not at all: on busy cores, a loop that gave way would lose a whole time slice.
        return not self.pending()

    def needs_the_gil(self) -> bool:
        return True

    def block(self) -> None:
        if not self.pending():
            return
        if os.getpid() != self.stream.backend.pid:
            raise AiogpuError("this array's work was left behind in the parent of a forked process")
        reached = threading.Event()
        self.notify(reached.set)
        reached.wait()

    def notify(self, callback: Callable[[], object]) -> bool:
        stream = self.stream
        with stream.lock:
            if self.seq > stream.reached:
                heapq.heappush(stream.watchers, (self.seq, next(_tickets), callback))
                return True
        callback()
        return True


class CpuStream(Stream):
    def __init__(self, backend: CpuBackend, place: Place) -> None:
        super().__init__(place)
        self.backend = backend
        self.lock = threading.Lock()
        self.watchers: list[tuple[int, int, Callable[[], object]]] = []
        self._queue: deque[Job | Event] = deque()
        self._active = False

    def __repr__(self) -> str:
        device, priority = self.place
        return f"<CPU stream of device {device}, {priority} priority, at {id(self):#x}>"

    def enter(self) -> None:
        """Arrays find the stream through the running step."""

    def leave(self) -> None:
        pass

    def busy(self) -> bool:
        return self.seq > self.reached

    def record(self) -> CpuEvent:
        event = CpuEvent()
        event.stream = self
        event.seq = self.seq
        return event

    def wait(self, event: Event) -> None:
        if event.pending():
            with self.lock:
                self.seq += 1
                self._push(event)

    def call(
        self,
        outcome: Outcome,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        numpys = fn.__wrapped__ if type(fn) is Proxy else None
        brief = (
            _is_tiny(*args, *kwargs.values()) if type(numpys) is np.ufunc else numpys is np.empty
        )
        if self._submit(outcome, fn, args, kwargs, brief):
            note_launch(outcome.event)

    def upload(self, outcome: Outcome, host: HostArray, out: Any) -> None:
        def copy() -> Any:
            if out is None:
                dtype, order = upload_layout(host, None)
                return arrays.wrap(host.astype(dtype, order))
            np.copyto(arrays.unwrap(out, write=True), host)
            return out

        if self._submit(outcome, copy, (), {}, _is_tiny(host, out)) and out is not None:
            note_launch(outcome.event)

    def download(self, outcome: Outcome, array: Any, out: HostArray | None) -> None:
        self._submit(outcome, array.get, (), {"out": out}, _is_tiny(array, out))

    def run_kernel(self, outcome: Outcome, plan: Plan, args: tuple[Any, ...]) -> None:
        brief = kernels.is_brief(plan) and all(map(_is_ready, args))
        if not self._submit(outcome, kernels.run, (plan, args), {}, brief):
            return
        cradle = current.state.newborn
        if cradle is not None and any(
            write and arg._block.cradle is cradle
            for arg, boxes in zip(args, plan.boxes, strict=True)
            for _, write in boxes
        ):
            note_launch(outcome.event)

    def copy(self, outcome: Outcome, array: Any, out: Any) -> None:
        def copy() -> Any:
            if out is None:
                return arrays.wrap(array.get())
            np.copyto(arrays.unwrap(out, write=True), arrays.unwrap(array))
            return out

        if self._submit(outcome, copy, (), {}, _is_tiny(array, out)) and out is not None:
            note_launch(outcome.event)

    def occupy(
        self, outcome: Outcome, seconds: float, expired: Callable[[], None] | None
    ) -> Callable[[], None]:
        released = threading.Event()

        def sleep() -> None:
            if not released.wait(seconds) and expired:
                expired()

        self._submit(outcome, sleep, (), {}, False)
        return released.set

    def _submit(
        self,
        outcome: Outcome,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        brief: bool,
    ) -> bool:
        """False if it was done at once, as work that takes less time than the trip to a thread."""
        if brief and not self.busy() and not Block.observer:
            outcome.event = self.record()
            outcome.compute(fn, args, kwargs)
            return False
        job = Job(outcome, fn, args, kwargs, copy_context(), self)
        with self.lock:
            self.seq += 1
            outcome.event = self.record()
            if observer := Block.observer:
                job.actor = observer.actor(outcome.event)
            self._push(job)
        return True

    def _push(self, item: Job | Event) -> None:
        self._queue.append(item)
        if not self._active:
            self._active = True
            self._schedule()

    def _schedule(self) -> None:
        self.backend.workers.submit(self._run, self.place.priority == "high")

    def _run(self) -> None:
        """Work through the queue. A stream that must wait for an event gives up its thread."""
        more = True
        while more:
            item = self._queue[0]
            if isinstance(item, Job):
                running.job = item
                item.run()
                running.job = None
            elif item.pending():
                item.notify(self._schedule)
                return
            del item
            self._queue.popleft()  # before the count moves, so that the arguments are freed by then
            due = []
            with self.lock:
                self.reached += 1
                while self.watchers and self.watchers[0][0] <= self.reached:
                    due.append(heapq.heappop(self.watchers)[2])
                more = self._active = bool(self._queue)
            for callback in due:
                callback()


def _is_tiny(*operands: Any) -> bool:
    size = 0
    for operand in operands:
        if type(operand) is arrays.ndarray and operand._block.is_ready():
            size += operand._data.size
        elif type(operand) is np.ndarray:
            size += operand.size
        elif operand is not None and not isinstance(operand, int | float | complex | np.number):
            return False
    return size <= _TINY


def _is_ready(arg: Any) -> bool:
    return type(arg) is not arrays.ndarray or arg._block.is_ready()
