"""Runs the kernel language's programs, and spreads their groups over the cores."""

import ctypes
import math
from typing import Any

import numpy as np

from aiogpu._compiler import ir, passes
from aiogpu._compiler.printers import arguments, llvm
from aiogpu._cpu import arrays, crew, machine_code
from aiogpu._cpu.crew import CORES
from aiogpu._runtime.layouts import address_of, addresses

_CHUNK = 2048  # items in a group of a kernel that leaves the choice to us
_SHARES = 16 * CORES  # several for each thread, since a core may be busy with another stream
_TRIP = 100e-6  # seconds that a launch takes to reach a thread, and its end to reach the loop
_TURN = 400e-6  # seconds of work that would cost about as much again if it were queued
_SHORT = 1 << 24  # statements, over all of a launch's items


class Prepared:
    def __init__(self, plan: ir.Plan) -> None:
        program, extents = plan.program, [len(axis) for axis in plan.ranges]
        group, items = program.group or _group_for(extents), math.prod(extents)
        self.groups = math.prod(arguments.counts(extents, group))
        packer, self.fixed = arguments.packing(plan, group)
        self.pack = packer.pack
        self.seconds = self.latest = math.inf  # expected and measured, summed over the threads
        self.tallies = _worth_a_copy(plan, items // CORES)
        self.library, self.workspace = _function(program, self.tallies)
        # Whether no arguments can make it take much longer, or need another compilation.
        self.steady = items * program.longest_run <= _SHORT and not self.tallies


def build(plan: ir.Plan) -> Prepared:
    """Compile, blocking."""
    prepared = plan.prepared = Prepared(plan)
    return prepared


def is_brief(plan: ir.Plan) -> bool:
    """Whether a launch is sure to be so short that a trip to a thread would not pay."""
    prepared: Prepared | None = plan.prepared
    if prepared is None or not prepared.steady:
        return False
    seconds = prepared.seconds
    return seconds < _TURN or seconds < _TRIP * crew.seats_for(seconds, prepared.groups)


def run(plan: ir.Plan, args: tuple[Any, ...]) -> None:
    prepared: Prepared = plan.prepared or build(plan)
    library, tallies, size = prepared.library, prepared.tallies, prepared.workspace
    values = [arg._data if type(arg) is arrays.ndarray else arg for arg in args]
    if tallies and any(_is_passed_twice(values[position], values) for position in tallies):
        library, tallies = _function(plan.program, ())[0], ()
    if plan.log_words:
        values.append(np.zeros(plan.log_words, np.int64))
    seats, copies = crew.seats_for(prepared.seconds, prepared.groups), []
    if tallies:
        copies = [
            [np.zeros_like(value) if n in tallies else value for n, value in enumerate(values)]
            for _ in range(seats)
        ]
        fields = b"".join(prepared.pack(*_fields(own), prepared.fixed) for own in copies)
    else:
        fields = prepared.pack(*_fields(values), prepared.fixed) * seats
    workspaces = (ctypes.c_char * (size * seats))() if size else None
    share = prepared.groups // _SHARES + 1
    job = crew.Job(library["kernel"], fields, len(fields) // seats, workspaces, size, share, seats)
    seconds = crew.run(job, (library, values, copies))
    # One slow run must not send the next to a thread, since hundreds would queue up behind that.
    prepared.seconds = min(seconds, prepared.latest) if prepared.steady else seconds
    prepared.latest = seconds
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
            fields.append(address_of(value))
        elif isinstance(value, complex | np.complex64):
            fields += value.real, value.imag
        else:
            fields.append(int(value) if type(value) is np.bool_ else value)
    return fields


def _is_passed_twice(array: ir.HostArray, values: list[Any]) -> bool:
    others = (value for value in values if isinstance(value, np.ndarray))
    return sum(np.may_share_memory(array, other) for other in others) > 1


def _tallies(program: ir.Program) -> set[str]:
    if "tallies" not in program.built:
        program.built["tallies"] = passes.tallies(program.body)
    return program.built["tallies"]  # type: ignore[no-any-return]


def _worth_a_copy(plan: ir.Plan, most: int) -> tuple[int, ...]:
    """The positions of the arrays that each thread adds to a copy of, rather than fight over them.

    They have fewer elements than a thread has items, and are laid out as their copies will be.
    """
    chosen = []
    for position, layout in enumerate(plan.layouts):
        if layout and plan.program.parameters[position].name in _tallies(plan.program):
            flags = addresses(1 << 32, layout.shape, layout.strides, layout.dtype.itemsize).flags
            if math.prod(layout.shape) <= most and flags.forc and not layout.dtype.names:
                chosen.append(position)
    return tuple(chosen)


def _function(program: ir.Program, tallies: tuple[int, ...]) -> tuple[Any, int]:
    """The compiled function, and how many bytes of workspace a thread needs for it."""
    if tallies not in program.built:
        names = frozenset(program.parameters[position].name for position in tallies)
        source, workspace = llvm.source(program, names)
        program.built[tallies] = machine_code.load(source, "kernel"), workspace
    return program.built[tallies]  # type: ignore[no-any-return]


def _group_for(extents: list[int]) -> tuple[int, ...]:
    """Whole rows where they fit, and small enough that every core gets some."""
    room, sizes = max(min(_CHUNK, math.prod(extents) // (8 * CORES)), 1), []
    for extent in reversed(extents):
        sizes.append(max(min(extent, room), 1))
        room //= sizes[-1]
    return tuple(reversed(sizes))
