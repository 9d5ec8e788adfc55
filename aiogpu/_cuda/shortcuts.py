"""Launches a kernel again, for little more than the driver's own call costs.

Most launches are like an earlier one but for their addresses and numbers. A shortcut checks that
with code that is written for those very arguments, and queues the kernel.

A brief kernel records no event. Its launch stays open until the state does anything else, and if
nobody has kept that launch, the next brief kernel joins it. Other tasks lose no overlap by that,
since the device runs such kernels as fast as the host queues them.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from sys import getrefcount
from types import CodeType
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import driver
from cupy.cuda.runtime import eventQuery

from aiogpu._compiler import ir, log
from aiogpu._compiler.printers import arguments
from aiogpu._cuda.context import Context
from aiogpu._cuda.cupy.arrays import block_under, data_of
from aiogpu._cuda.host_work import HostWork
from aiogpu._cuda.kernels import Prepared, this_thread
from aiogpu._cuda.memory.allocator import Allocation
from aiogpu._cuda.streams import NOT_READY
from aiogpu._runtime.backend import Shortcut
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.footprints import Footprint
from aiogpu._runtime.observers import observers
from aiogpu._runtime.state import State

_BRIEF = 1 << 24  # statements, over all of a launch's items: a few microseconds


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

    def __init__(self, launch: Outcome, plan: ir.Plan, its_log: Log) -> None:
        self.launch: Any = launch
        self.plan = plan
        self.log = its_log
        self.open = True  # whether it will wait for kernels that join the launch now
        self._end: Any = None

    def covers(self, launch: Any, uses: Sequence[Use]) -> bool:
        """Whether a kernel may share it: a failure spoils all that the launch has written."""
        if self.launch is not launch or not self.open:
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
            self.launch.compute(self.plan.read_log, (self.log.words,), {})
        elif self._end is segment.event:
            _spare_logs.append(self.log)
        self.launch = self._end = None
        return True


def shortcut(
    context: Context,
    plan: ir.Plan,
    footprints: Sequence[Footprint],
    args: tuple[Any, ...],
    name: str,
    new_launch: Callable[[str, State], Outcome],
) -> Shortcut | None:
    prepared: Prepared | None = plan.prepared
    if not (prepared and prepared.function) or plan.log_words > log.HEADER:  # it prints
        return None
    backend, unqueued, device = context.backend, context.unqueued, prepared.device
    match = _matcher(plan, footprints, args)
    function, (x, y, z, width, height, depth, _) = prepared.function, prepared.geometry
    is_brief = math.prod(map(len, plan.ranges)) * plan.program.longest_run <= _BRIEF
    checked, log_field = bool(plan.log_words), 1 + len(arguments.in_parts(args))
    # An open launch's state refers to it, and so do `getrefcount` and its report.
    references = 2 + checked
    latest: Any = None  # report
    launchKernel = driver.launchKernel

    def launch(state: State, args: tuple[Any, ...]) -> Outcome | None:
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
            or (uses := match(buffer, args)) is None
        ):
            return None
        queued, report = None, latest
        if (
            is_brief
            and getrefcount(state.open_launch) == references
            and (not checked or (report and report.covers(state.open_launch, uses)))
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
                stream.add_host_work(latest := Report(queued, plan, its_log))
        finally:
            state.end()
        if is_brief and state.segment is segment:
            state.open_launch = queued
        else:
            state.close()
        return queued

    return launch


def _matcher(
    plan: ir.Plan, footprints: Sequence[Footprint], args: tuple[Any, ...]
) -> Callable[[Any, tuple[Any, ...]], tuple[Use, ...] | None]:
    """Packs arguments that have these types and layouts, and gives their uses. Others give None."""
    names: dict[str, Any] = {"pack": plan.prepared.pack, "fixed": plan.prepared.fixed, **_HELPERS}
    lines, fields, uses = [], [], []
    for n, (arg, layout) in enumerate(zip(args, plan.layouts, strict=True)):
        names[f"type{n}"] = type(arg)
        lines.append(f"if type(a{n}) is not type{n}: return None")
        if layout:
            names |= {f"{name}{n}": value for name, value in layout._asdict().items()}
            strided = (
                f"not a{n}._c_contiguous" if arg._c_contiguous else f"a{n}.strides != strides{n}"
            )
            lines += _ARRAY.format(n=n, other_strides=strided).split("\n")
            fields.append(f"data{n}.ptr")
        elif isinstance(arg, complex | np.complex64):
            fields += f"a{n}.real", f"a{n}.imag"
        else:
            fields.append(f"int(a{n})" if type(arg) is np.bool_ else f"a{n}")
    for m, footprint in enumerate(footprints):
        if footprint.nbytes:
            names |= {f"{name}_{m}": getattr(footprint, name) for name in Footprint.__slots__}
            uses.append(_USE.format(n=footprint.position, m=m))
    source = _MATCH.format(
        args="".join(f"a{n}, " for n in range(len(args))),
        checks="\n    ".join(lines),
        fields="".join(f"{field}, " for field in fields + ["0"] * bool(plan.log_words)),
        uses=" ".join(uses),
    )
    exec(_compiled(source), names)
    return names.pop("match")  # type: ignore[no-any-return]


@functools.lru_cache(256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<aiogpu shortcut>", "exec")


_HELPERS = {
    "data_of": data_of,
    "block_under": block_under,
    "Allocation": Allocation,
    "TooLarge": struct.error,
}
_MATCH = """
def match(buffer, args):
    [{args}] = args
    {checks}
    try:
        pack(buffer, 8, {fields}fixed)
    except TooLarge:
        return None
    return ({uses})
"""
_ARRAY = """data{n} = data_of(a{n})
if a{n}.shape != shape{n} or {other_strides} or data{n}.device_id != device{n}:
    return None
if a{n}.dtype is not dtype{n} and a{n}.dtype != dtype{n}: return None
if type(block{n} := data{n}.mem) is not Allocation: block{n} = block_under(data{n})"""
_USE = (  # as `uses_of` has it
    "(block{n}, None if block{n}.size == nbytes_{m} else (data{n}.ptr + offset_{m}, *layout_{m}), "
    "write_{m}),"
)
