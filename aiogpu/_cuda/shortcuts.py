"""Launches a kernel again, for little more than the driver's own call costs.

Most launches are like an earlier one but for their addresses and numbers. A shortcut checks that
with a matcher, and queues the kernel.

A brief kernel records no event. Its segment stays open until the state does anything else, and the
next brief kernel may join it. Nobody waits much longer for that, since the device runs such kernels
as fast as the host queues them.
"""

from __future__ import annotations

from collections.abc import Callable
from sys import getrefcount
from typing import Any

from cupy.cuda import driver

from aiogpu._compiler import log
from aiogpu._compiler.printers import arguments
from aiogpu._cuda import matchers
from aiogpu._cuda.context import Context
from aiogpu._cuda.kernels import this_thread
from aiogpu._cuda.reports import LOG_BYTES, Report
from aiogpu._runtime.backend import Shortcut
from aiogpu._runtime.entries import Entry
from aiogpu._runtime.observers import observers
from aiogpu._runtime.state import State


def shortcut(
    context: Context,
    entry: Entry,
    args: tuple[Any, ...],
    any_shape: bool,
    name: str,
    new_launch: Callable[[str, State], Any],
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
    launchKernel = driver.launchKernel

    def launch(state: State, args: tuple[Any, ...], ndrange: Any, group: Any) -> Any:
        buffer, pointers = this_thread.arguments
        if (
            state.backend is not backend
            or state.place[0] != device
            or state.capture is not None
            or observers.tracer is not None
            or unqueued
            or (checked and state.user_streams)  # which the user may be capturing
            or (found := match(buffer, args, ndrange, group)) is None
        ):
            return None
        uses, (x, y, z, width, height, depth, is_brief, read_log) = found
        # The launches of a segment share a `Report`, or a bare object if none of them can fail.
        # A failure spoils the whole segment, so a kernel that may fail joins only its own like.
        run: Any = state.open_launch.run if is_brief and state.open_launch is not None else None
        if checked:
            fits = type(run) is Report and run.read_log is read_log and run.next < run.stop
        else:
            fits = type(run) is object
        if not (fits and state.join(uses)):
            run = None
            if fits and not checked and _nobody_waits(state) and not state.strands:
                state.open_launch = None
            elif checked or not is_brief:
                state.close()
                state.latest_launch = state.prepare()
            state.begin(uses)
        try:
            stream: Any = state.stream
            segment: Any = state.segment
            queued = new_launch(name, state)
            if is_first := run is None or (checked and not run.open):
                run = Report(segment, read_log) if checked else object()
            queued.segment, queued.run = segment, run
            if is_first or state.open_launch.name is not name:
                stream.note_launch(stream.seq + 1, name)
            else:
                stream.launched += 1
            if checked:
                address = buffer[log_field] = run.next
                run.next, run.launches[address] = address + LOG_BYTES, queued
            try:
                launchKernel(function, x, y, z, width, height, depth, 0, stream.ptr, pointers, 0)
            except RuntimeError as error:
                queued.fail(error)
            if checked and (is_first or not run.open):
                stream.add_host_work(run if is_first else run.only(queued))
        finally:
            state.end()
        if is_brief and state.segment is segment:
            state.open_launch = queued
        else:
            state.close()
        return queued

    return launch


def _nobody_waits(state: State) -> bool:
    """Whether no launch of the open segment is kept, so that more work may hold the segment up.

    Each of the two then has one reference besides that of `getrefcount`.
    """
    return getrefcount(state.open_launch) == getrefcount(state.open_launch.run) == 2
