"""The block of 8-byte fields in which both backends pass a launch's arguments."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from aiogpu._compiler import ir

LIMIT = 512  # fields, which is the 4 KiB that CUDA allows
_CODES = {"i": "q", "u": "Q", "f": "d", "c": "dd"}


def fields(program: ir.Program) -> Iterator[tuple[str, ir.DType | None]]:
    """The name and type of each field. An address has no type."""
    for parameter in program.parameters:
        if isinstance(parameter, ir.Array):
            yield parameter.name, None
        elif parameter.dtype.kind == "c":
            yield from ((f"{parameter.name}_{part}", ir.DOUBLE) for part in ("real", "imag"))
        else:
            yield parameter.name, parameter.dtype
    for parameter in program.parameters:
        if isinstance(parameter, ir.Array) and parameter.space == "argument":
            for what in ("size", "stride"):
                for axis in range(len(parameter.shape)):
                    yield f"{parameter.name}_{what}{axis}", ir.INT
    for what in ("start", "step", "extent", "width", "groups"):
        for axis in range(len(program.stepped)):
            yield f"{what}{axis}", ir.INT


def codes(program: ir.Program) -> str:
    """The format of its parameters, for `struct`."""
    return "".join(
        "Q" if isinstance(p, ir.Array) else _CODES[p.dtype.kind] for p in program.parameters
    )


def packing(plan: ir.Plan, group: Sequence[int]) -> tuple[struct.Struct, bytes]:
    """A struct for the parameters followed by the rest of the fields, and that rest."""
    numbers: list[int] = []
    for layout in plan.layouts:
        if layout:
            numbers += layout.shape
            numbers += layout.strides
    starts, steps, extents = zip(*[(r.start, r.step, len(r)) for r in plan.ranges], strict=True)
    numbers += (*starts, *steps, *extents, *group, *counts(extents, group))
    if (structs := plan.program.built.get("structs")) is None:
        formats = f"{codes(plan.program)}{8 * len(numbers)}s", f"{len(numbers)}q"
        structs = plan.program.built["structs"] = tuple(map(struct.Struct, formats))
    return structs[0], structs[1].pack(*numbers)


def in_parts(values: Iterable[Any]) -> list[Any]:
    """The values of the parameters, as the struct takes them."""
    parts: list[Any] = []
    for value in values:
        parts += (value.real, value.imag) if isinstance(value, complex | np.complex64) else (value,)
    return parts


def counts(extents: Sequence[int], group: Sequence[int]) -> list[int]:
    """How many groups there are along each axis."""
    return [-(-extents[axis] // size) for axis, size in enumerate(group)]
