"""What a kernel keeps for all the launches whose arguments have the same types and layouts."""

from dataclasses import dataclass
from typing import Any

from aiogpu._compiler.ir import Plan
from aiogpu._compiler.lowered import Lowered
from aiogpu._runtime.backend import Shortcut
from aiogpu._runtime.footprints import Footprint


@dataclass(slots=True)
class Entry:
    plan: Plan | None  # there is none for an empty range
    footprints: list[Footprint]
    integers: list[int]  # the positions of Python's ints
    lowered: Lowered
    ndrange: Any
    group: Any
    is_plain: bool  # whether its numbers are passed as their types alone would have it
    launches: int = 0
    shortcut: Shortcut | None = None
