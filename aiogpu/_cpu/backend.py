"""Puts the CPU backend together."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any, cast

import numpy as np

from aiogpu._compiler.ir import HostArray, Plan
from aiogpu._cpu import jobs, kernels, pool
from aiogpu._cpu.arrays import address, ndarray, own, release
from aiogpu._cpu.jobs import BRIEF, NOT_NOW
from aiogpu._cpu.memory import block_at, in_use, running
from aiogpu._cpu.namespace import Namespace, scipy_module
from aiogpu._cpu.operations import LATER
from aiogpu._cpu.proxies import Function
from aiogpu._cpu.stopwatch import CpuStopwatch
from aiogpu._cpu.streams import CpuStream
from aiogpu._cpu.workers import Workers
from aiogpu._errors import AiogpuError
from aiogpu._runtime import watchers
from aiogpu._runtime.backend import Backend, Caller, KernelCall, Memory
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.layouts import owner_of, upload_layout
from aiogpu._runtime.marks import Doubt
from aiogpu._runtime.places import Place
from aiogpu._runtime.state import State
from aiogpu._runtime.streams import unfinished

_backends: weakref.WeakSet[CpuBackend] = weakref.WeakSet()


class _Pinned(np.ndarray[Any, Any]):
    """Ordinary memory, which transfers treat as they would pinned memory on a GPU."""


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self) -> None:
        super().__init__()
        count = os.environ.get("AIOGPU_CPU_DEVICES", "").strip() or "1"
        if not count.isdecimal() or not int(count):
            raise AiogpuError(f"AIOGPU_CPU_DEVICES is {count!r}; set it to a number from 1 up")
        self.device_count = int(count)
        self.xp = Namespace()
        self.workers = Workers()
        self.pid = os.getpid()
        running.device = 0
        _backends.add(self)

    def new_stream(self, place: Place) -> CpuStream:
        stream = CpuStream(self.workers, place)
        self.streams.append(stream)
        self.pid = stream.pid  # a child that was forked before any work carries on
        return stream

    def current_device(self) -> int:
        return running.device

    def set_device(self, device: int) -> None:
        running.device = device

    def empty_pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
        return np.ndarray(shape, dtype, _Pinned(math.prod(shape) * dtype.itemsize, np.uint8))

    def is_pinned(self, host: HostArray) -> bool:
        return isinstance(owner_of(host), _Pinned)

    def memory(self) -> Memory:
        # A queued job holds its arrays, so nothing that is dropped is still in use.
        used = in_use[running.device]
        return Memory(used, 0, used + pool.idle_bytes())

    def describe(self, args: tuple[Any, ...]) -> tuple[list[Any], list[Any], list[Any]]:
        kinds: list[Any] = []
        values: list[Any] = []
        blocks: list[Any] = []
        for arg in args:
            if type(arg) is ndarray:
                layout, block = arg._layout, arg._block
                kinds.append((layout.dtype, layout.shape, layout.strides, block.device))
                values.append(address(arg))
                blocks.append(block)
            else:
                kinds.append(type(arg))
                values.append(arg)
                blocks.append(None)
        return kinds, values, blocks

    def has_a_shape(self, value: Any) -> bool:
        return type(value) is ndarray and not value._block.guessed

    block_at = staticmethod(block_at)

    def build(self, plan: Plan, device: int) -> None:
        kernels.build(plan)

    def call(
        self,
        state: Caller,
        outcome: Outcome,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        if isinstance(fn, partial) and isinstance(fn.func, Function | MethodType):
            args, kwargs, fn = (*fn.args, *args), fn.keywords | kwargs, fn.func
        if type(fn) is MethodType and isinstance(fn.__func__, Function):
            fn, args = fn.__func__, (fn.__self__, *args)
        outer, running.outcome = running.outcome, outcome
        try:
            if not isinstance(fn, Function):
                outcome.compute(fn, args, kwargs)
            elif (value := fn.start(args, kwargs, outcome)) is not LATER:
                outcome.value = value
        except Exception as error:
            outcome.fail(error)
        finally:
            running.outcome = outer

    def call_later(
        self, state: Caller, outcome: Outcome, uses: list[Use], fn: Callable[[], Any]
    ) -> None:
        """Call host code, such as a PyTorch module, in a thread and in the stream's order."""
        _submit(state, outcome, uses, partial(outcome.compute, fn, (), {}), False)

    def call_in_thread(self, state: Caller, fn: Callable[[], Any]) -> Any:
        failures = cast(State, state).failures
        before, result = failures.launched, fn()
        # What it queued behind other work may yet fail, and this thread is the one that may wait.
        if failures.launched > before:
            state.prepare().stream.record().block()
            if (error := failures.take(lambda failed: failed._number > before)) is not None:
                raise error
        return result

    def run(
        self,
        state: Caller,
        outcome: Outcome,
        uses: list[Use],
        plan: Plan,
        args: tuple[Any, ...],
        values: list[Any],
    ) -> None:
        run = partial(outcome.compute, kernels.run, (plan, args), {})
        _submit(state, outcome, uses, run, kernels.is_brief(plan))
        if plan.log_words:
            _doubt(outcome)

    def run_all(
        self, state: Caller, outcome: Outcome, uses: list[Use], calls: Sequence[KernelCall]
    ) -> None:
        def run(calls: Sequence[KernelCall]) -> None:
            for plan, args, _ in calls:
                outcome.compute(kernels.run, (plan, args), {})

        brief = all(kernels.is_brief(call[0]) for call in calls)
        _submit(state, outcome, uses, partial(run, calls), brief)
        if any(call[0].log_words for call in calls):
            _doubt(outcome)

    def upload(
        self, state: Caller, outcome: Outcome, uses: list[Use], host: HostArray, out: Any, now: bool
    ) -> None:
        def make() -> None:
            outcome.value = own(pool.copy(host, *upload_layout(host, None)), running.device)

        outcome.value = out
        if now and out is None:
            state.prepare()
            make()
        elif not now:
            work = partial(make) if out is None else partial(_copy, out, host)
            _submit(state, outcome, uses, work, False, host.nbytes)
        elif jobs.try_now(cast(State, state), uses, partial(_copy, out, host), True) is NOT_NOW:
            _submit(state, outcome, uses, partial(_copy, out, host.copy("K")), False, host.nbytes)

    def download(
        self, state: Caller, outcome: Outcome, uses: list[Use], array: Any, out: HostArray | None
    ) -> None:
        def copy(source: list[ndarray]) -> None:
            (data,), spare, _kept = release(source)
            if out is not None:
                np.copyto(out, data, "equiv")
                outcome.value = out
            elif spare and data.flags.c_contiguous:
                outcome.value = data
            else:
                outcome.value = pool.copy(data, data.dtype)

        _submit(state, outcome, uses, partial(copy, [array]), array.size <= BRIEF)

    def copy(self, state: Caller, outcome: Outcome, uses: list[Use], array: Any, out: Any) -> None:
        heir = watchers.heir(uses)

        def make(array: ndarray) -> None:
            outcome.value = heir(own(pool.copy(array._data, array.dtype), running.device))
            outcome.value._block.writer = outcome.segment  # which passes a failure on

        outcome.value = out
        work = partial(make, array) if out is None else partial(_copy, out, array)
        _submit(state, outcome, uses, work, array.size <= BRIEF)

    def fixed_transfer(
        self, uses: list[Use], array: Any, host: HostArray, up: bool
    ) -> Callable[[Caller, Outcome], None]:
        copy = partial(_copy, array, host) if up else partial(_copy, host, array)
        return lambda state, outcome: _submit(state, outcome, uses, copy, host.size <= BRIEF)

    def about(self) -> list[str]:
        return [f"{self.device_count} device(s) on {os.cpu_count()} cores"]

    def stopwatch(self) -> CpuStopwatch:
        return CpuStopwatch()

    def scipy(self, name: str) -> Any:
        return scipy_module(name)

    def close(self) -> None:
        self.drain()
        self.workers.close()

    def drain(self) -> None:
        """Finish all work, but for delays and latches."""
        for stream in list(self.streams):
            cast(CpuStream, stream).release()
        for event in unfinished(self.streams):
            event.block()


def _submit(
    caller: Caller,
    outcome: Outcome,
    uses: list[Use],
    work: partial[None],
    brief: bool,
    host_bytes: int = 0,
) -> None:
    """Make `work` all of a launch. Its device arrays are among its arguments."""
    state = cast(State, caller)
    if not brief or jobs.try_now(state, uses, work, True) is NOT_NOW:
        outer, running.outcome = running.outcome, outcome
        try:
            jobs.queue(state, outcome.name, uses, work.func, work.args, (), host_bytes, brief=brief)
        finally:
            running.outcome = outer


def _doubt(kernel: Outcome) -> None:
    """Others may use a queued kernel's output before it has turned out to fail."""
    if (stream := kernel.segment.stream) is not None and stream.busy():
        stream.then(Doubt(kernel.segment).settle)


def _copy(target: ndarray | HostArray, source: ndarray | HostArray) -> None:
    np.copyto(
        target._data if isinstance(target, ndarray) else target,
        source._data if isinstance(source, ndarray) else source,
    )


def _drain_at_exit() -> None:
    """Python ends a daemon thread where it next takes the GIL, which aborts within C++ code."""
    for backend in list(_backends):
        if backend.pid == os.getpid():
            backend.drain()


# The first runs while threads can still be started, and the second after the user's have ended.
with contextlib.suppress(RuntimeError):  # the main thread has ended already
    threading._register_atexit(_drain_at_exit)  # type: ignore[attr-defined]
atexit.register(_drain_at_exit)
