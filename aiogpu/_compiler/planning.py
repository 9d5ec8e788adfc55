"""From a function and one launch's arguments to a plan that a backend can run."""

import inspect
import math
from collections import Counter
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from aiogpu._compiler import geometry, source
from aiogpu._compiler.frontend.outside import defaults_of
from aiogpu._compiler.frontend.parameters import ArrayType, BadArgument
from aiogpu._compiler.ir import NUMBERS, Layout, Plan, Query
from aiogpu._compiler.lowered import Lowered, Signature
from aiogpu._compiler.source import Line, Refusal
from aiogpu._compiler.trees import Tree
from aiogpu._compiler.watching import Path, Reader
from aiogpu._errors import KernelError

_MEASURES: Any = ("size", "stride")
_new = tuple.__new__  # makes a named tuple in a third of the time
_INT_CHANGES = 4  # after which an int from outside is passed as an argument
_SIGNATURES = 128  # kept for each kernel


class Planner:
    """Lowers one function, once for each combination of types and group."""

    def __init__(self, function: FunctionType, check_bounds: bool) -> None:
        self.function = function
        self.check_bounds = check_bounds
        self.code = code = function.__code__
        self.line = Line(function.__name__, code.co_filename, code.co_firstlineno, "")
        self.signature = inspect.signature(function, follow_wrapped=False)
        self.names = list(self.signature.parameters)
        self._bindings: dict[object, list[Any]] = {}
        self.passed: dict[Path, Reader] = {}
        """The numbers from outside that have changed, and so are now passed as arguments."""
        self._changes: Counter[Path] = Counter()
        self._kept: set[Path] = set()  # those that must stay constants
        self._lowered: dict[Signature, list[Lowered]] = {}
        try:
            lines = source.find(code, function.__globals__).lines
            self.line = self.line._replace(text=next(iter(lines.values())))
            if code.co_flags & inspect.CO_VARKEYWORDS:
                raise Refusal("a kernel cannot take `**`: name each of its arguments")
        except Refusal as refusal:
            raise self.line.error(str(refusal)) from None

    def refuse(self, kind: type[Exception], message: str) -> Exception:
        return kind(f"{message}\n  {self.line}")

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """A value for each parameter, with the defaults that the function has now."""
        shape = len(args), *kwargs
        if shape not in self._bindings:
            self._bindings[shape] = self._binding(len(args), list(kwargs))
        values = (*args, *kwargs.values())
        return tuple(
            [
                defaults_of(self.function)[place] if type(place) is str else values[place]
                for place in self._bindings[shape]
            ]
        )

    def _binding(self, count: int, keywords: list[str]) -> list[Any]:
        """For each parameter, where its value is among those given, or its name if it is not."""
        try:
            given = self.signature.bind(
                *range(count), **{n: count + p for p, n in enumerate(keywords)}
            )
        except TypeError as error:
            raise TypeError(f"{self.line.kernel}({', '.join(self.names)}): {error}") from None
        return [
            slice(count - len(given.arguments.get(name, ())), count)
            if parameter.kind is parameter.VAR_POSITIONAL
            else given.arguments.get(name, name)
            for name, parameter in self.signature.parameters.items()
        ]

    def numbers(self) -> list[Any]:
        """The values of `passed`, which follow a launch's own."""
        try:
            values = [read() for read in self.passed.values()]
            if all(map(_can_be_passed, values)):
                return values
        except Exception:  # lowering will report it
            pass
        self.passed.clear()
        return []

    def forget(self, stale: Lowered) -> None:
        """Drop what was lowered before something that it had read changed."""
        self._lowered.clear()
        changed = stale.watches.changed_numbers()
        self._changes.update(changed.keys())
        for path, read in changed.items():
            # An int often sizes a loop or shifts an index, and is worth more as a constant.
            is_due = self._changes[path] >= _INT_CHANGES or type(read()) is not int
            if is_due and path not in self._kept:
                self.passed[path] = read

    def plan(
        self,
        trees: Sequence[Tree],
        kinds: Sequence[Any],
        ndrange: Any,
        group: Any,
        in_memory: Any = (),
    ) -> tuple[Plan, Lowered] | None:
        """`kinds` has a layout for each array among the leaves, and the type of each number.

        `in_memory` has the position and type of each number that is passed as a 0-d array.
        Returns None if `passed` has changed, so that the launch has to be made up again.
        """
        layouts: list[Layout | None] = []
        leaves, numbers = [], dict(in_memory)
        for n, kind in enumerate(kinds):
            if type(kind) is not tuple:
                layouts.append(None)
                leaves.append(kind)
                continue
            dtype, sizes, strides, _ = kind
            dense = not sizes or sizes[-1] < 2 or strides[-1] == dtype.itemsize
            aligned = not math.gcd(*strides) % (dtype.itemsize or 1)
            layouts.append(_new(Layout, kind))
            leaves.append(_new(ArrayType, (dtype, len(sizes), dense, aligned, numbers.get(n))))
            if ndrange is None and n not in numbers:
                ndrange = sizes
        try:
            ranges = geometry.ranges_of(ndrange)
            shape = geometry.group_of(group, len(ranges))
        except (TypeError, ValueError) as error:
            raise self.refuse(type(error), str(error)) from None
        signature = _new(
            Signature,
            (
                tuple(trees),
                tuple(leaves),
                tuple(self.passed),
                len(ranges),
                shape,
                group is not None,
                self.check_bounds,
            ),
        )
        try:
            if (lowered := self._lower(signature, layouts)) is None:
                return None
            return lowered.plan(ranges or (range(1),), layouts), lowered
        except BadArgument as error:
            raise self.refuse(TypeError, str(error)) from None

    def _lower(self, signature: Signature, layouts: list[Layout | None]) -> Lowered | None:
        for lowered in self._lowered.get(signature, ()):
            if lowered.suits(layouts):
                if lowered.watches.hold():
                    return lowered
                self.forget(lowered)
                return None
        sizes = {
            Query(kind, axis, f"a{position}"): number
            for position, layout in enumerate(layouts)
            if layout
            for kind, numbers in zip(_MEASURES, (layout.shape, layout.strides), strict=True)
            for axis, number in enumerate(numbers)
        }
        try:
            lowered = Lowered(self.function, self.names, self.line, signature, sizes)
        except KernelError:
            if not self.passed:
                raise
            self._kept.update(self.passed)  # one of them may be needed as a constant
            self.passed.clear()
            return None
        if len(self._lowered) >= _SIGNATURES:
            del self._lowered[next(iter(self._lowered))]
        self._lowered.setdefault(signature, []).append(lowered)
        return lowered


def _can_be_passed(value: Any) -> bool:
    if isinstance(value, int):
        return type(value) is int and abs(value) < 2**63
    return isinstance(value, NUMBERS)
