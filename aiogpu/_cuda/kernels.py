"""Compiles and launches the kernel language's programs."""

from __future__ import annotations

import functools
import math
import struct
import threading
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver
from cupy.cuda.runtime import setDevice

from aiogpu._compiler import ir
from aiogpu._compiler.printers import cuda_c as codegen
from aiogpu._cuda.deferring import defer, queueing, would_block
from aiogpu._cuda.streams import CudaStream
from aiogpu._runtime.backend import Caller
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.failures import Outcome

_THREADS = 256  # in a block of a kernel that leaves the choice to us
_ROW = 128  # of those along the last axis, unless the range is too thin in the others
_GRID_YZ, _BLOCK_Z = 65535, 64  # CUDA's limits
_building = threading.Lock()


class Prepared:
    """A plan's grid, and the part of its arguments that does not change."""

    def __init__(self, plan: ir.Plan) -> None:
        program, extents = plan.program, [len(axis) for axis in plan.ranges]
        group = program.group or _block_for(extents)
        groups = [-(-extent // size) for extent, size in zip(extents, group, strict=True)]
        self.flat = any(count > _GRID_YZ for count in groups[:-1])
        grid = [math.prod(groups)] if self.flat else groups[::-1]
        block = [math.prod(group)] if program.group else list(group[::-1])
        self.geometry = (*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3], 0)

        numbers: list[int] = []
        for layout in filter(None, plan.layouts):
            numbers += (*layout.shape, *(step // layout.dtype.itemsize for step in layout.strides))
        numbers += (*(axis.start for axis in plan.ranges), *extents, *groups)
        self.fixed = struct.pack(f"{len(numbers)}q", *numbers)
        codes = {"i": "q", "u": "Q", "f": "d", "c": "dd"}
        fields = [
            "Q" if isinstance(p, ir.Array) else codes[p.dtype.kind] for p in program.parameters
        ]
        self.pack = struct.Struct(f"{''.join(fields)}{len(self.fixed)}s").pack_into
        self.awkward = "dd" in fields  # whether its scalars need converting first
        self.function = 0

    def find(self, plan: ir.Plan, device: int) -> None:
        if built := plan.program.built.get((device, self.flat)):
            self.function = built.ptr


def build(plan: ir.Plan, device: int) -> None:
    """Compile and load, blocking. CuPy keeps the result on disk."""
    prepared = plan.prepared = plan.prepared or Prepared(plan)
    program, key = plan.program, (device, prepared.flat)
    setDevice(device)  # this thread goes on to launch, which needs a context
    with _building:
        if key not in program.built:
            code = codegen.source(program, prepared.flat)
            program.built[key] = cupy.RawKernel(code, program.name).kernel
    prepared.find(plan, device)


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
    if prepared.awkward:
        values = [part for value in values for part in _parts(value)]
    if plan.log_words:
        memory = cupy.cuda.alloc_pinned_memory(8 * plan.log_words)
        log = np.frombuffer(memory, np.int64, plan.log_words)
        log.fill(0)
        values = [*values, memory.ptr, memory.ptr]

    if stream.captured:
        build(plan, stream.place.device)
        stream.hold(plan)
        if plan.log_words:
            stream.recording.logs.append((log, plan.read_log))
    if prepared.function and not would_block(stream, uses):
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
        stream.then(lambda: outcome.compute(plan.read_log, (log,), {}))


def _launch(stream: CudaStream, prepared: Prepared, values: list[Any]) -> None:
    buffer, pointers = stream.arguments()
    prepared.pack(buffer, 8, *values, prepared.fixed)
    driver.launchKernel(prepared.function, *prepared.geometry, stream.ptr, pointers, 0)


def _parts(value: Any) -> tuple[Any, ...]:
    if isinstance(value, complex | np.complexfloating):
        return value.real, value.imag
    return (value,)


def _block_for(extents: list[int]) -> tuple[int, ...]:
    """Powers of two, longest along the last axis, and no larger than a thin range needs."""
    sizes = [1] * len(extents)
    for limit in (_ROW, _THREADS):
        for axis in reversed(range(len(extents))):
            most = _BLOCK_Z if len(extents) - axis == 3 else limit
            while sizes[axis] < min(extents[axis], most) and math.prod(sizes) < _THREADS:
                sizes[axis] *= 2
    return tuple(sizes)
