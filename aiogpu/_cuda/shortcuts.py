"""Launches a kernel again, for little more than the driver's own call costs.

Most launches are like an earlier one but for their addresses and numbers. A shortcut checks that
with a matcher, and queues the kernel.

A brief kernel records no event. Its launch stays open until the state does anything else, and if
nobody has kept that launch, the next brief kernel joins it. Other tasks lose no overlap by that,
since the device runs such kernels as fast as the host queues them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from sys import getrefcount
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import driver
from cupy.cuda.runtime import eventQuery

from aiogpu._compiler import ir, log
from aiogpu._compiler.printers import arguments
from aiogpu._cuda import matchers
from aiogpu._cuda.context import Context
from aiogpu._cuda.host_work import HostWork
from aiogpu._cuda.kernels import this_thread
from aiogpu._cuda.streams import NOT_READY
from aiogpu._runtime.backend import Shortcut
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.entries import Entry
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.observers import observers
from aiogpu._runtime.state import State


class Log(NamedTuple):
    words: ir.HostArray  # pinned
    address: int


_spare_logs: list[Log] = []  # all zeros


def _new_log() -> Log:
    try:
        return _spare_logs.pop()
    except IndexError:
        memory = cupy.cuda.alloc_pinned_memory(8 * log.HEADER)
        words = np.frombuffer(memory, np.int64, log.HEADER)
        words.fill(0)
        return Log(words, memory.ptr)


class Report(HostWork):
    """Reads a launch's log once its kernels are done, and fails it if an item has failed."""

    def __init__(
        self, launch: Outcome, read_log: Callable[[ir.HostArray], None], its_log: Log
    ) -> None:
        self.launch: Any = launch
        self.read_log = read_log
        self.log = its_log
        self.open = True  # whether it will wait for kernels that join the launch now
        self._end: Any = None

    def covers(self, launch: Any, read_log: object, uses: Sequence[Use]) -> bool:
        """Whether a kernel may share it: a failure spoils all that the launch has written."""
        if self.launch is not launch or self.read_log is not read_log or not self.open:
            return False
        segment = self.launch.segment
        for block, _, write in uses:  # noqa: SIM110
            if write and block.writer is not segment:
                return False
        return True

    def finished(self) -> bool:
        segment = self.launch.segment
        if self._end is None:  # another thread may ask while the segment is open
            self.open = False
            self._end = segment.event or segment.stream.twin().record()
        if eventQuery(self._end.ptr) == NOT_READY:
            return False
        if self.log.words[0]:
            self.launch.compute(self.read_log, (self.log.words,), {})
        elif self._end is segment.event:
            _spare_logs.append(self.log)
        self.launch = self._end = None
        return True


def shortcut(
    context: Context,
    entry: Entry,
    args: tuple[Any, ...],
    any_shape: bool,
    name: str,
    new_launch: Callable[[str, State], Outcome],
) -> Shortcut | None:
    plan = entry.plan
    if not (plan and plan.prepared and plan.prepared.function) or plan.log_words > log.HEADER:
        return None  # it is not loaded yet, or it prints
    if any_shape and plan.prepared.flat:
        return None
    match = (matchers.for_any_shape if any_shape else matchers.for_one_shape)(entry, args)
    function, device = plan.prepared.function, plan.prepared.device
    backend, unqueued = context.backend, context.unqueued
    checked, log_field = bool(plan.log_words), 1 + len(arguments.in_parts(args))
    # An open launch's state refers to it, and so do `getrefcount` and its report.
    references = 2 + checked
    latest: Any = None  # report
    launchKernel = driver.launchKernel

    def launch(state: State, args: tuple[Any, ...], ndrange: Any, group: Any) -> Outcome | None:
        nonlocal latest
        buffer, pointers = this_thread.arguments
        if (
            state.backend is not backend
            or state.place.device != device
            or state.capture is not None
            or observers.tracer is not None
            or backend.fault is not None
            or unqueued
            or (checked and state.user_streams)  # which the user may be capturing
            or (found := match(buffer, args, ndrange, group)) is None
        ):
            return None
        uses, (x, y, z, width, height, depth, is_brief, read_log) = found
        queued, report = None, latest
        if (
            is_brief
            and getrefcount(state.open_launch) == references
            and (not checked or (report and report.covers(state.open_launch, read_log, uses)))
        ):
            queued, state.open_launch = state.open_launch, None
        elif checked or not is_brief:  # it must not spoil or hold up what came before
            state.close()
        stream: Any = state.begin(uses)
        try:
            segment: Any = state.segment
            if queued is None or queued.segment is not segment or queued.name is not name:
                queued = new_launch(name, state)
                queued.segment, report = segment, None
                stream.note_launch(stream.seq + 1, name)
            else:
                stream.launched += 1
            if checked:
                its_log = report.log if report else _new_log()
                buffer[log_field] = its_log.address
            try:
                launchKernel(function, x, y, z, width, height, depth, 0, stream.ptr, pointers, 0)
            except RuntimeError as error:
                queued.fail(error)
            if checked and not (report and report.open):
                stream.add_host_work(latest := Report(queued, read_log, its_log))
        finally:
            state.end()
        if is_brief and state.segment is segment:
            state.open_launch = queued
        else:
            state.close()
        return queued

    return launch
