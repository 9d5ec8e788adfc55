"""Compiles and launches the kernel language's programs."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, nvrtc
from cupy.cuda.compiler import compile_using_nvrtc
from cupy.cuda.runtime import setDevice

from aiogpu._compiler import cache, ir
from aiogpu._compiler.printers import arguments, cuda_c
from aiogpu._cuda.deferring import defer, queueing, would_block
from aiogpu._cuda.streams import CudaStream, Unqueued
from aiogpu._runtime.backend import Caller, KernelCall
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.spoilage import check_later

_THREADS = 256  # in a block of a kernel that leaves the choice to us
_ROW = 128  # of those along the last axis, unless the range is too thin in the others
_GRID_YZ, _BLOCK_Z = 65535, 64  # CUDA's limits
_IDLE = 32  # modules that stay loaded though no kernel has them any more
_building = threading.Lock()
_loaded: dict[tuple[str, int], tuple[Any, weakref.WeakSet[ir.Program]]] = {}


class _ThisThread(threading.local):
    """A task and its `to_thread` calls may launch on one stream at the same time."""

    def __init__(self) -> None:
        buffer = (ctypes.c_size_t * (1 + arguments.LIMIT))()
        buffer[0] = ctypes.addressof(buffer) + 8
        self.arguments = buffer, ctypes.addressof(buffer)
        """Room for a kernel's one parameter, from byte 8 on, and what cuLaunchKernel takes."""


this_thread = _ThisThread()


class Prepared:
    """A plan's grid, and the part of its arguments that does not change."""

    def __init__(self, plan: ir.Plan) -> None:
        program, extents = plan.program, list(map(len, plan.ranges))
        group = program.group or block_for(extents)
        groups = arguments.counts(extents, group)
        self.flat = is_flat(groups)
        grid = [math.prod(groups)] if self.flat else groups[::-1]
        block = [math.prod(group)] if program.group else list(group[::-1])
        self.geometry = (*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3], 0)
        packer, self.fixed = arguments.packing(plan, group)
        self.pack = packer.pack_into
        self.function = self.device = 0

    def find(self, plan: ir.Plan, device: int) -> None:
        if built := plan.program.built.get((device, self.flat)):
            self.device, self.function = device, built.ptr


def build(plan: ir.Plan, device: int) -> None:
    """Compile and load, blocking."""
    prepared = plan.prepared = plan.prepared or Prepared(plan)
    program, key = plan.program, (device, prepared.flat)
    setDevice(device)  # this thread goes on to launch, which needs a context
    with _building:
        if key not in program.built:
            program.built[key] = _load(cuda_c.source(program, prepared.flat), program, device)
    prepared.find(plan, device)


def _load(code: str, program: ir.Program, device: int) -> Any:
    """Not through `RawKernel`, which flushes subnormal numbers to zero and never unloads."""
    if (code, device) not in _loaded:
        # Unloading waits for the device, as loading does, so this is the place for it.
        for key in [key for key, (_, users) in _loaded.items() if not users][:-_IDLE]:
            del _loaded[key]
        target = f"{nvrtc.getVersion()} {cupy.cuda.Device(device).compute_capability}"
        binary = cache.compiled(
            f"{target} {cuda_c.OPTIONS} {code}",
            lambda: compile_using_nvrtc(code, cuda_c.OPTIONS, cache_in_memory=True)[0],
        )
        module = cupy.cuda.Module()
        module.load(binary)
        _loaded[code, device] = module.get_function(program.name), weakref.WeakSet()
    function, users = _loaded[code, device]
    users.add(program)
    return function


def run(
    state: Caller,
    outcome: Outcome,
    uses: list[Use],
    plan: ir.Plan,
    args: tuple[Any, ...],
    values: list[Any],
) -> None:
    stream: Any = state.prepare().stream
    prepared = plan.prepared
    if prepared is None:
        prepared = plan.prepared = Prepared(plan)
        prepared.find(plan, stream.place.device)
    if plan.program.takes_complex:
        values = arguments.in_parts(values)
    if plan.log_words:
        memory = cupy.cuda.alloc_pinned_memory(8 * plan.log_words)
        log = np.frombuffer(memory, np.int64, plan.log_words)
        log.fill(0)
        values = [*values, memory.ptr]

    if stream.captured:
        build(plan, stream.place.device)
        stream.hold(plan)
        if plan.log_words:
            stream.recording.logs.append((log, plan.read_log))
    if stream.captured or (prepared.function and not would_block(stream, uses)):
        state.begin(uses)
        try:
            _launch(stream, prepared, values)
        except RuntimeError as error:
            outcome.fail(error)
        finally:
            state.end()
    else:
        compile_ = functools.partial(build, plan, stream.place.device)
        launch = functools.partial(_launch, prepared=prepared, values=values)
        defer(state, outcome, uses, queueing(launch, args, compile_))
    if plan.log_words and not stream.captured:
        check_later(outcome, stream, lambda: plan.read_log(log))
        if type(end := outcome.segment.event) is Unqueued:
            end.checks = stream.host_progress


def run_all(state: Caller, outcome: Outcome, uses: list[Use], calls: Sequence[KernelCall]) -> None:
    stream: Any = outcome.segment.stream
    is_plain = not (stream.captured or stream.context.unqueued)
    for plan, _, _ in calls:
        is_loaded = plan.prepared and plan.prepared.function
        if not is_loaded or plan.log_words or plan.program.takes_complex:
            is_plain = False
    if not is_plain:
        for call in calls:
            run(state, outcome, uses, *call)
        return
    ptr, (buffer, pointers) = stream.ptr, this_thread.arguments
    state.begin(uses)
    try:
        for plan, _, values in calls:
            prepared = plan.prepared
            prepared.pack(buffer, 8, *values, prepared.fixed)
            driver.launchKernel(prepared.function, *prepared.geometry, ptr, pointers, 0)
    except RuntimeError as error:
        outcome.fail(error)
    finally:
        state.end()


def _launch(stream: CudaStream, prepared: Prepared, values: list[Any]) -> None:
    buffer, pointers = this_thread.arguments
    prepared.pack(buffer, 8, *values, prepared.fixed)
    driver.launchKernel(prepared.function, *prepared.geometry, stream.ptr, pointers, 0)


def is_flat(groups: list[int]) -> bool:
    """Whether so many groups on each axis are more than CUDA's grid can hold as they are."""
    return len(groups) > 3 or (len(groups) > 1 and max(groups[:-1]) > _GRID_YZ)


def block_for(extents: list[int]) -> tuple[int, ...]:
    return _block_for(*[n if n < _THREADS else _THREADS for n in extents])


@functools.lru_cache(1024)
def _block_for(*extents: int) -> tuple[int, ...]:
    """Powers of two, longest along the last axis, and no larger than a thin range needs."""
    sizes = [1] * len(extents)
    for limit in (_ROW, _THREADS):
        for axis in reversed(range(len(extents))[-3:]):
            most = _BLOCK_Z if len(extents) - axis == 3 else limit
            while sizes[axis] < min(extents[axis], most) and math.prod(sizes) < _THREADS:
                sizes[axis] *= 2
    return tuple(sizes)
