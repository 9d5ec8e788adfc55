"""Runs the kernel language's programs, and spreads their groups over the cores."""

import ctypes
import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

import numpy as np

from aiogpu._compiler import ir, passes
from aiogpu._compiler.printers import arguments, llvm
from aiogpu._cpu import arrays, machine_code
from aiogpu._runtime import helpers
from aiogpu._runtime.layouts import addresses

CORES = len(helpers.cores())
_CHUNK = 2048  # items in a group of a kernel that leaves the choice to us
_SHARES = 16 * CORES  # several for each thread, since a core may be busy with another stream
_WORTH_A_THREAD = 80e-6  # seconds of work: waking one takes about half of that
_FEW = 1 << 14  # items


class _Thread(threading.local):
    home = 0  # the part of a launch that it starts with


def _settle() -> None:
    _thread.home = next(_homes)


_thread, _homes = _Thread(), itertools.cycle(range(1, max(CORES, 2)))
_helpers = ThreadPoolExecutor(CORES, "aiogpu-kernel", _settle)
_building = threading.Lock()


class Prepared:
    def __init__(self, plan: ir.Plan) -> None:
        program, extents = plan.program, [len(axis) for axis in plan.ranges]
        group, items = program.group or _group_for(extents), math.prod(extents)
        self.groups = math.prod(arguments.counts(extents, group))
        packer, self.fixed = arguments.packing(plan, group)
        self.pack = packer.pack
        self.seconds = math.inf  # what it took the last time, summed over the threads
        self.tallies = _worth_a_copy(plan, items // CORES)
        self.function, self.workspace = _function(program, self.tallies)
        # Whether no arguments can make it take much longer, or need another compilation.
        self.steady = items <= _FEW and not _facts(program)[0] and not self.tallies


def build(plan: ir.Plan) -> Prepared:
    """Compile, blocking."""
    prepared = plan.prepared = Prepared(plan)
    return prepared


def is_brief(plan: ir.Plan) -> bool:
    """Whether a launch is sure to take less time than the trip to a thread."""
    prepared: Prepared | None = plan.prepared
    return prepared is not None and prepared.steady and prepared.seconds < _WORTH_A_THREAD / 2


def run(plan: ir.Plan, args: tuple[Any, ...]) -> None:
    prepared: Prepared = plan.prepared or build(plan)
    function, tallies = prepared.function, prepared.tallies
    values = [arg._data if type(arg) is arrays.ndarray else arg for arg in args]
    if tallies and any(_is_passed_twice(values[position], values) for position in tallies):
        function, tallies = _function(plan.program, ())[0], ()
    if plan.log_words:
        values.append(np.zeros(plan.log_words, np.int64))
    most = max(CORES // helpers.processes, 1)
    threads = int(min(most, prepared.groups, prepared.seconds / _WORTH_A_THREAD + 1))
    taken, times, copies = (ctypes.c_char * (64 * threads))(), [], []

    def work() -> None:
        start, own = perf_counter(), values
        if tallies:
            own = [
                np.zeros_like(value) if n in tallies else value for n, value in enumerate(values)
            ]
            copies.append(own)
        workspace = ctypes.create_string_buffer(prepared.workspace) if prepared.workspace else None
        fields = prepared.pack(*_fields(own), prepared.fixed)
        function(fields, workspace, taken, prepared.groups // _SHARES + 1, _thread.home, threads)
        times.append(perf_counter() - start)

    if threads == 1:
        work()
    else:
        helpers.with_helpers(_helpers, threads - 1, work)
    prepared.seconds = sum(times)
    for own in copies:
        for position in tallies:  # other streams may be using the elements that got nothing
            with np.errstate(all="ignore"):
                np.add(values[position], own[position], values[position], where=own[position] != 0)
    if plan.log_words:
        plan.read_log(values[-1])


def _fields(values: list[Any]) -> list[Any]:
    fields: list[Any] = []
    for value in values:
        if isinstance(value, np.ndarray):
            fields.append(value.ctypes.data)
        elif isinstance(value, complex | np.complex64):
            fields += value.real, value.imag
        else:
            fields.append(int(value) if type(value) is np.bool_ else value)
    return fields


def _is_passed_twice(array: ir.HostArray, values: list[Any]) -> bool:
    others = (value for value in values if isinstance(value, np.ndarray))
    return sum(np.may_share_memory(array, other) for other in others) > 1


def _facts(program: ir.Program) -> tuple[bool, set[str]]:
    """Whether it has loops, and which arguments it only adds to."""
    if "facts" not in program.built:
        loops = any(isinstance(statement, ir.Loop) for statement in ir.walk(program.body))
        program.built["facts"] = loops, passes.tallies(program.body)
    return program.built["facts"]  # type: ignore[no-any-return]


def _worth_a_copy(plan: ir.Plan, most: int) -> tuple[int, ...]:
    """The positions of the arrays that each thread adds to a copy of, rather than fight over them.

    They have fewer elements than a thread has items, and are laid out as their copies will be.
    """
    chosen = []
    for position, layout in enumerate(plan.layouts):
        if layout and plan.program.parameters[position].name in _facts(plan.program)[1]:
            flags = addresses(1 << 32, layout.shape, layout.strides, layout.dtype.itemsize).flags
            if math.prod(layout.shape) <= most and flags.forc and not layout.dtype.names:
                chosen.append(position)
    return tuple(chosen)


def _function(program: ir.Program, tallies: tuple[int, ...]) -> tuple[Any, int]:
    """The compiled function, and how many bytes of workspace a thread needs for it."""
    if tallies not in program.built:
        with _building:
            names = frozenset(program.parameters[position].name for position in tallies)
            source, workspace = llvm.source(program, names)
            program.built[tallies] = machine_code.load(source), workspace
    return program.built[tallies]  # type: ignore[no-any-return]


def _group_for(extents: list[int]) -> tuple[int, ...]:
    """Whole rows where they fit, and small enough that every core gets some."""
    room, sizes = max(min(_CHUNK, math.prod(extents) // (8 * CORES)), 1), []
    for extent in reversed(extents):
        sizes.append(max(min(extent, room), 1))
        room //= sizes[-1]
    return tuple(reversed(sizes))
