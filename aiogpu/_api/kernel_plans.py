"""Finds the plan for a kernel's launch, and keeps it for launches like that one."""

import enum
import functools
import inspect
from typing import Any

from aiogpu._api import dlpack
from aiogpu._compiler.frontend.parameters import Unsigned
from aiogpu._compiler.geometry import hashable
from aiogpu._compiler.ir import NUMBERS
from aiogpu._compiler.planning import Planner
from aiogpu._compiler.trees import Flattener
from aiogpu._runtime.backend import Shortcut
from aiogpu._runtime.entries import Entry
from aiogpu._runtime.footprints import Footprint
from aiogpu._runtime.layouts import is_broadcast
from aiogpu._runtime.state import State
from aiogpu._runtime.traced import Traced

_PLANS = 512  # kept for each kernel
_OPTIONS = ("ndrange", "group", "after")


class Plans:
    """The half of a `Kernel` that goes from its arguments to an `Entry`."""

    _is_flat: bool  # whether each argument so far has been an array or a number
    _new_shapes: int  # how many launches in a row have needed a plan
    _shortcut: Shortcut | None  # that the next launch tries first, while it is flat

    def _start_over(self, planner: Planner) -> None:
        self._planner = planner
        self._plans: dict[object, Entry] = {}
        self._shortcut = None
        parameters = planner.signature.parameters.values()
        positional = all(p.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for p in parameters)
        self._arity = len(parameters) if positional else -1
        self._is_flat = True
        self._new_shapes = 0
        self._reserved = [p.name for p in parameters if p.name in _OPTIONS]

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """A value for each parameter."""
        planner = self._planner
        if planner.function.__code__ is not planner.code:  # as %autoreload does
            self._start_over(planner := Planner(planner.function, planner.check_bounds))
        try:
            return planner.bind(args, kwargs)
        except TypeError as error:
            hint = "".join(
                f". Pass {name} by position: its name is taken" for name in self._reserved
            )
            raise planner.refuse(TypeError, f"{error}{hint}") from None

    def _plan(
        self, state: State, given: tuple[Any, ...], kwargs: dict[str, Any], ndrange: Any, group: Any
    ) -> tuple[Entry, tuple[Any, ...], list[Any], list[Any]]:
        """The entry; the arrays and numbers, and `Backend.describe` of those."""
        backend, args = state.backend, given
        if kwargs or len(args) != self._arity:
            args = self._bind(args, kwargs)
        trees = None
        in_memory: Any = ()
        if not self._is_flat:
            leaves: list[Any] = []
            if state.capture is not None:
                state.capture.kernels.arguments(args)
            flattener = _flattener(backend.xp.ndarray)
            trees = flattener.flatten(args, leaves)
            args = (*leaves, *self._planner.numbers()) if self._planner.passed else tuple(leaves)
            if flattener.foreign and not flattener.foreign.isdisjoint(map(type, args)):
                args = dlpack.Borrowed.of(state, args)
        if state.capture is not None:
            args, in_memory = state.capture.in_memory(self, args, self._planner.passed)
        kinds, values, blocks = backend.describe(args)
        key = (backend, state.place.device, ndrange, group, in_memory, trees, *kinds)
        try:
            entry = self._plans.get(key)
        except TypeError:
            key = (*key[:2], hashable(ndrange), hashable(group), *key[4:])
            entry = self._plans.get(key) if _can_hash(key) else None
        if entry is None:
            entry = self._plan_anew(state, key, trees, kinds, ndrange, group, in_memory)
        elif not entry.lowered.watches.hold():
            self._planner.forget(entry.lowered)
            self._forget()
            entry = None
        if entry is None:
            return self._plan(state, given, kwargs, ndrange, group)
        for position in entry.integers:
            if not -(2**63) <= values[position] < 2**63:
                kinds = [self._sign(entry, n, kinds[n], value) for n, value in enumerate(values)]
                key = (*key[:6], *kinds)
                entry = self._plans.get(key)
                if entry is None or not entry.lowered.watches.hold():
                    entry = self._plan_anew(state, key, trees, kinds, ndrange, group, in_memory)
                if entry is None:
                    return self._plan(state, given, kwargs, ndrange, group)
                break
        if state.capture is not None:
            state.capture.kernels.constants(self, entry.lowered.watches)
        return entry, args, values, blocks

    def _forget(self) -> None:
        planner = self._planner
        if planner.function.__code__ is not planner.code:
            self._start_over(Planner(planner.function, planner.check_bounds))
        self._plans.clear()
        self._shortcut = None
        self._is_flat &= not self._planner.passed

    def _sign(self, entry: Entry, position: int, kind: Any, value: Any) -> Any:
        if position not in entry.integers or -(2**63) <= value < 2**63:
            return kind
        if not 0 < value < 2**64:
            message = f"argument {entry.lowered.names[position]} does not fit in 64 bits"
            raise self._planner.refuse(OverflowError, message)
        return Unsigned

    def _plan_anew(
        self, state: State, key: object, trees: Any, kinds: list[Any], *geometry: Any
    ) -> Entry | None:
        """None if the launch has to be made up again."""
        planner = self._planner
        if trees is None and not all(map(_is_plain, kinds)):
            self._is_flat = False
            return None
        stale = planner.function.__code__ is not planner.code
        if stale or not (
            found := planner.plan(trees or [None] * len(planner.names), kinds, *geometry)
        ):
            self._forget()
            return None
        plan, lowered = found
        footprints = []
        for position, (layout, boxes) in enumerate(zip(plan.layouts, plan.boxes, strict=True)):
            if layout is None:
                continue
            name = lowered.names[position]
            if layout.device != state.place.device and all(layout.shape):
                raise planner.refuse(
                    ValueError,
                    f"argument {name} is on device {layout.device}, and this task on "
                    f"{state.place.device}: launch inside `with aiogpu.device({layout.device}):`",
                )
            if 0 in layout.strides and is_broadcast(layout) and any(write for _, write in boxes):
                raise planner.refuse(ValueError, f"argument {name} is broadcast, and gets written")
            footprints += [Footprint(position, layout, box, write) for box, write in boxes]
        integers = [n for n, kind in enumerate(kinds) if _is_integer(kind)]
        ndrange, group, in_memory = geometry
        is_plain = not in_memory and not any(kind is Unsigned for kind in kinds)
        given = hashable(ndrange), hashable(group)
        entry = Entry(
            plan if all(plan.ranges) else None, footprints, integers, lowered, *given, is_plain
        )
        if len(self._plans) >= _PLANS:
            self._plans.clear()
        if _can_hash(key):
            self._plans[key] = entry
        return entry


@functools.cache
def _flattener(array_type: type) -> Flattener:
    return Flattener((array_type, Traced))


def _is_plain(kind: Any) -> bool:
    return type(kind) is tuple or (issubclass(kind, NUMBERS) and not issubclass(kind, enum.Enum))


def _is_integer(kind: Any) -> bool:
    return type(kind) is not tuple and issubclass(kind, int) and kind not in (bool, Unsigned)


def _can_hash(key: object) -> bool:
    try:
        return hash(key) is not None
    except TypeError:
        return False
