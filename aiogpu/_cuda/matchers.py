"""Writes Python that takes a kernel's arguments, if they suit a program that is already loaded.

A matcher packs them into a buffer, and returns their uses and a `Geometry`. Any others give None.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, TypeAlias

import numpy as np

from aiogpu._compiler import geometry, ir
from aiogpu._compiler.frontend.values import VECTOR_LIMIT
from aiogpu._compiler.printers import arguments
from aiogpu._cuda import kernels
from aiogpu._cuda.cupy.arrays import block_under
from aiogpu._cuda.memory.allocator import Allocation
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.entries import Entry

Geometry: TypeAlias = tuple[int, int, int, int, int, int, bool, Callable[[ir.HostArray], None]]
"""The grid and the block, whether the kernel is brief, and what reads its log."""
Matcher: TypeAlias = Callable[
    [Any, tuple[Any, ...], Any, Any], tuple[Sequence[Use], Geometry] | None
]
"""Takes the buffer, the arguments, `ndrange` and `group`."""

_BRIEF = 1 << 24  # statements, over all of a launch's items: a few microseconds
_SAMPLE = 61  # launches of any shape, of which one is left to see whether shapes now repeat
_FUNCTION = """
def match(buffer, args, ndrange, group):
    try:
        {}
    except Exception:  # the usual way of launching will say what is wrong
        return None
"""


class _Writer:
    def __init__(self, entry: Entry, args: tuple[Any, ...]) -> None:
        assert entry.plan
        self.plan = entry.plan
        self.names: dict[str, Any] = {}
        self.lines = [f"[{', '.join(f'a{n}' for n in range(len(args)))}] = args"]
        watches = entry.lowered.watches
        same = [f"{self.name(pair[0])}() is {self.name(pair)}[1]" for pair in watches.pairs()]
        self.require(f"{' and '.join(same) or True} or {self.name(watches.hold)}()")
        self.require_same("group", entry.group)
        self.fields: list[str] = []
        for n, (arg, layout) in enumerate(zip(args, self.plan.layouts, strict=True)):
            self.require(f"type(a{n}) is {self.name(type(arg))}")
            if layout:
                self._array(n, layout)
            elif isinstance(arg, complex | np.complex64):
                self.fields += f"a{n}.real", f"a{n}.imag"
            else:
                self.fields.append(f"int(a{n})" if type(arg) is np.bool_ else f"a{n}")
        self.fields += ["0"] * bool(self.plan.log_words)

    def _array(self, n: int, layout: ir.Layout) -> None:
        dtype = self.name(layout.dtype)
        self.lines += [
            f"data{n} = a{n}._aiogpu_data",
            f"if type(block{n} := data{n}.mem) is not {self.name(Allocation)}:",
            f"    block{n} = {self.name(block_under)}(data{n})",
        ]
        self.require(f"a{n}.dtype is {dtype} or a{n}.dtype == {dtype}")
        self.require(f"data{n}.device_id == {layout.device}")
        self.fields.append(f"data{n}.ptr")

    def name(self, value: Any) -> str:
        self.names[name := f"value{len(self.names)}"] = value
        return name

    def require(self, test: str) -> None:
        self.lines.append(f"if not ({test}): return None")

    def require_same(self, variable: str, value: Any) -> None:
        if value is None:
            return self.require(f"{variable} is None")
        known = self.name(value)
        self.require(
            f"{variable} is {known} or type({variable}) is type({known}) and {variable} == {known}"
        )

    def use(self, n: int, nbytes: object, region: str, write: bool) -> str:
        """As `uses_of` has it."""
        return f"(block{n}, None if block{n}.size == {nbytes} else ({region}), {write}),"

    def finish(self, result: str) -> Matcher:
        exec(
            _compiled(_FUNCTION.format("\n        ".join([*self.lines, f"return {result}"]))),
            self.names,
        )
        return self.names.pop("match")  # type: ignore[no-any-return]


@functools.lru_cache(256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<aiogpu matcher>", "exec")


def for_one_shape(entry: Entry, args: tuple[Any, ...]) -> Matcher:
    """For arguments that differ from these only in their addresses and numbers."""
    w = _Writer(entry, args)
    plan, prepared = w.plan, w.plan.prepared
    w.require_same("ndrange", entry.ndrange)
    for n, layout in enumerate(plan.layouts):
        if layout:
            if len(layout.shape) == 1:  # which is cheaper than making a tuple
                w.require(f"a{n}.size == {w.name(layout.shape[0])} and a{n}.ndim == 1")
            else:
                w.require(f"a{n}.shape == {w.name(layout.shape)}")
            strides = f"a{n}.strides == {w.name(layout.strides)}"
            w.require(f"a{n}._c_contiguous" if args[n]._c_contiguous else strides)
    fields = [*w.fields, w.name(prepared.fixed)]
    w.lines.append(f"{w.name(prepared.pack)}(buffer, 8, {', '.join(fields)})")
    uses = [
        w.use(
            f.position,
            w.name(f.nbytes),
            f"data{f.position}.ptr + {w.name(f.offset)}, *{w.name(f.layout)}",
            f.write,
        )
        for f in entry.footprints
        if f.nbytes
    ]
    is_brief = math.prod(map(len, plan.ranges)) * plan.program.longest_run <= _BRIEF
    return w.finish(
        f"({''.join(uses)}), {w.name((*prepared.geometry[:6], is_brief, plan.read_log))}"
    )


def for_any_shape(entry: Entry, args: tuple[Any, ...]) -> Matcher:
    """For arguments of these types, whose sizes need the same checks on the device."""
    w, lowered = _Writer(entry, args), entry.lowered
    program, extents = w.plan.program, lowered.extents
    w.require(f"next({w.name(itertools.cycle(range(_SAMPLE - 1, -1, -1)))})")
    _measure_arrays(w, {position for position, write, _ in extents.boxes if write})
    for name, number in program.known.items():
        w.require(f"{name} == {number}")
    for query in lowered.long:
        w.require(f"{query.name} > {VECTOR_LIMIT}")
    _measure_ranges(w)
    w.names |= extents.names
    w.lines += extents.lines
    w.require(f"{w.name(lowered.unsure)}(spans) == {w.name(program.unsure)}")

    uses = []
    for m, (n, write, parts) in enumerate(extents.boxes):  # as `Footprint` has it
        axes = [(f"axis{m}_{a}", f"a{n}_stride{a}") for a in range(len(parts))]
        for a, part in enumerate(parts):
            w.lines.append(f"axis{m}_{a} = range(a{n}_size{a})[part{part}]")
            w.require(f"axis{m}_{a}")
        itemsize = w.plan.layouts[n].dtype.itemsize  # type: ignore[union-attr]
        shape = "".join(f"len({axis})," for axis, _ in axes)
        steps = "".join(f"{axis}.step * {stride}," for axis, stride in axes)
        first = "".join(f" + {axis}.start * {stride}" for axis, stride in axes)
        region = f"data{n}.ptr{first}, ({shape}), ({steps}), {itemsize}"
        uses.append(w.use(n, f"{shape.replace(',', ' * ')}{itemsize}", region, write))

    fields = [name for name, _ in arguments.fields(program)][len(w.fields) :]
    pack = struct.Struct(f"{arguments.codes(program)}{len(fields)}q").pack_into
    w.lines.append(f"{w.name(pack)}(buffer, 8, {', '.join(w.fields + fields)})")
    axes = range(len(program.stepped))  # type: ignore[assignment]
    grid, block = ([f"{what}{n}" for n in axes] for what in ("groups", "width"))
    w.require(f"not {w.name(kernels.is_flat)}([{', '.join(grid)}])")
    items = " * ".join(f"extent{n}" for n in axes)
    how = [
        *(*grid[::-1], 1, 1)[:3],
        *(*([math.prod(program.group)] if program.group else block[::-1]), 1, 1)[:3],
        f"{items} <= {_BRIEF // program.longest_run}",
        f"{w.name(lowered.log_reader)}(spans)" if w.plan.log_words else None,
    ]
    return w.finish(f"({''.join(uses)}), ({', '.join(map(str, how))})")


def _measure_arrays(w: _Writer, written: set[int]) -> None:
    for n, array in enumerate(w.plan.program.parameters):
        if isinstance(array, ir.Array) and array.space == "argument":
            axes = range(len(array.shape))
            for what, attribute in (("size", "shape"), ("stride", "strides")):
                w.lines.append(f"[{', '.join(f'a{n}_{what}{a}' for a in axes)}] = a{n}.{attribute}")
            for a, stride in enumerate(array.strides):
                name = f"a{n}_stride{a}"
                if isinstance(stride, ir.Const):
                    w.require(f"{name} == {stride.value}")
                    continue
                if array.aligned:
                    w.require(f"not {name} % {array.dtype.itemsize}")
                if n in written:  # it might be broadcast
                    w.require(name)


def _measure_ranges(w: _Writer) -> None:
    program = w.plan.program
    axes = range(len(program.stepped))
    first = next((f"a{n}.shape" for n, layout in enumerate(w.plan.layouts) if layout), None)
    ranges = f"{w.name(geometry.ranges_of)}({first} if ndrange is None else ndrange)"
    w.lines.append(f"[{', '.join(f'range{n}' for n in axes)}] = {ranges}")
    for n, stepped in enumerate(program.stepped):
        w.lines.append(
            f"start{n}, step{n}, extent{n} = range{n}.start, range{n}.step, len(range{n})"
        )
        w.require(f"extent{n}" if stepped else f"extent{n} and step{n} == 1")
    chosen = f"{w.name(kernels.block_for)}([{', '.join(f'extent{n}' for n in axes)}])"
    w.lines.append(f"[{', '.join(f'width{n}' for n in axes)}] = {program.group or chosen}")
    w.lines += [f"groups{n} = -(-extent{n} // width{n})" for n in axes]
