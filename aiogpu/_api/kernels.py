"""`@aiogpu.kernel`."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, TypeAlias, overload

from aiogpu._api.launch import Launch, events_of
from aiogpu._asyncio.lookup import current_state
from aiogpu._asyncio.tasks import TaskState
from aiogpu._compiler.frontend.source import Refusal, parse
from aiogpu._compiler.ir import Plan
from aiogpu._compiler.planning import Planner
from aiogpu._runtime.footprints import Footprint, uses_of
from aiogpu._runtime.layouts import is_broadcast
from aiogpu._runtime.observers import KERNEL_OBSERVER

Shape: TypeAlias = int | tuple[int, ...]
Ranges: TypeAlias = int | range | tuple[int | range, ...]

_NOTHING = ()
_PLANS = 512  # kept for each kernel


class Kernel:
    """A function that is compiled for each backend, and run once for each item of a range."""

    __module__ = "aiogpu"
    __name__: str

    def __init__(self, function: Callable[..., None], check_bounds: bool) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"@aiogpu.kernel decorates a plain function, not {function!r}")
        functools.update_wrapper(self, function)
        self._start_over(Planner(function, check_bounds))
        code = function.__code__
        try:
            if code.co_kwonlyargcount or code.co_flags & (
                inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
            ):
                raise Refusal("a kernel takes only positional arguments")
            parse(code, code.co_filename)  # now, before the file can change
        except Refusal as refusal:
            raise self._planner.line.error(str(refusal)) from None

    def __repr__(self) -> str:
        return f"<aiogpu kernel {self.__name__}({', '.join(self._planner.names)})>"

    def __call__(
        self,
        *args: Any,
        ndrange: Ranges | None = None,
        group: Shape | None = None,
        after: Launch[Any] | Iterable[Launch[Any]] = _NOTHING,
    ) -> Launch[None]:
        """Queue the kernel on the task's stream, over `ndrange` or the first array's shape.

        It waits on the device for `after`, and for other tasks' kernels and transfers that use
        the same elements. Cancelling an await does not stop it. ::

            await diffuse(new, old, ndrange=(range(1, n - 1), range(1, n - 1)))
        """
        state = current_state()
        if len(args) != self._arity:
            args = self._with_defaults(args)
        in_memory: Any = ()
        if state.capture is not None:
            args, in_memory = state.capture.in_memory(args)
        plan, uses = self._plan(state, args, ndrange, group, in_memory)
        if plan is not None and (observer := KERNEL_OBSERVER.get()) is not None:
            observer(self.__name__, plan, args, uses[1], uses[2])
        if after is not _NOTHING:
            state.acquire(events_of(after))
        queued: Launch[None] = Launch(self.__name__, state)
        if plan is None:
            queued.event = state.everything()
        else:
            state.launch(queued, "launch", state.backend.run, uses_of(*uses), plan, args, uses[1])
        return queued

    async def compile(
        self, *args: Any, ndrange: Ranges | None = None, group: Shape | None = None
    ) -> None:
        """Compile for a launch with these arguments, without running it.

        On a GPU, loading a kernel waits for every stream, so a server should do this at start.
        Cancelling does not stop the compilation. ::

            await saxpy.compile(y, 2.0, x)
        """
        state = current_state()
        plan, _ = self._plan(state, self._with_defaults(args), ndrange, group)
        if plan is not None:
            await asyncio.to_thread(state.backend.build, plan, state.place.device)

    def _start_over(self, planner: Planner) -> None:
        self._planner = planner
        self._arity = len(planner.names)
        self._plans: dict[object, tuple[Plan | None, list[Footprint]]] = {}
        self._constants: list[tuple[Callable[[], object], object]] = []

    def _with_defaults(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        defaults, missing = self._planner.function.__defaults__ or (), self._arity - len(args)
        if not 0 <= missing <= len(defaults):
            names = ", ".join(self._planner.names)
            message = f"{self.__name__}({names}) takes {self._arity} arguments, not {len(args)}"
            raise self._planner.refuse(TypeError, message)
        return args + defaults[len(defaults) - missing :]

    def _plan(
        self, state: TaskState, args: tuple[Any, ...], ndrange: Any, group: Any, in_memory: Any = ()
    ) -> tuple[Plan | None, tuple[list[Footprint], list[Any], list[Any]]]:
        """There is no plan for an empty range."""
        for read, value in self._constants:
            if read() is not value and read() != value:  # as when a notebook's cell is run again
                self._start_over(Planner(self._planner.function, self._planner.check_bounds))
                break
        if type(ndrange) in (tuple, list) and slice in map(type, ndrange):
            ndrange = tuple([range(a.start, a.stop) if type(a) is slice else a for a in ndrange])
        kinds, values, allocations = state.backend.describe(args)
        key = (state.backend, state.place.device, ndrange, group, in_memory, *kinds)
        try:
            plan, footprints = self._plans[key]
        except (KeyError, TypeError):
            if type(ndrange) is list or type(group) is list:  # which cannot be part of a key
                hashable = (tuple(x) if type(x) is list else x for x in (ndrange, group))
                return self._plan(state, args, next(hashable), next(hashable), in_memory)
            plan, footprints = self._plan_anew(state, kinds, ndrange, group, in_memory)
            if len(self._plans) >= _PLANS:
                self._plans.clear()
            self._plans[key] = plan, footprints
        if int in kinds:
            self._check_integers(kinds, args)
        return plan, (footprints, values, allocations)

    def _plan_anew(
        self, state: TaskState, kinds: list[Any], ndrange: Any, group: Any, in_memory: Any
    ) -> tuple[Plan | None, list[Footprint]]:
        planner = self._planner
        plan = planner.plan(kinds, ndrange, group, in_memory)
        self._constants = list(planner.constants.values())
        footprints = []
        for position, (layout, boxes) in enumerate(zip(plan.layouts, plan.boxes, strict=True)):
            if layout is None:
                continue
            name = planner.names[position]
            if layout.device != state.place.device and all(layout.shape):
                raise planner.refuse(
                    ValueError,
                    f"argument {name} is on device {layout.device}, and this task on "
                    f"{state.place.device}: launch inside `with aiogpu.device({layout.device}):`",
                )
            if is_broadcast(layout) and any(write for _, write in boxes):
                raise planner.refuse(ValueError, f"argument {name} is broadcast, and gets written")
            footprints += [Footprint(position, layout, box, write) for box, write in boxes]
        return plan if all(plan.ranges) else None, footprints

    def _check_integers(self, kinds: list[Any], args: tuple[Any, ...]) -> None:
        for position, arg in enumerate(args):
            if kinds[position] is int and not -(2**63) <= arg < 2**63:
                message = f"argument {self._planner.names[position]} does not fit in an int64"
                raise self._planner.refuse(OverflowError, message)


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(*, check_bounds: bool = True) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(function: Any = None, /, *, check_bounds: bool = True) -> Any:
    """Make a kernel from a function that handles one item, using `aiogpu.lang`.

    Unless `check_bounds` is false, an index that is out of bounds touches no memory, and fails
    the launch with `KernelError`. ::

        @aiogpu.kernel
        def saxpy(y, a, x):
            i = lang.index()
            y[i] += a * x[i]
    """
    if function is None:
        return functools.partial(Kernel, check_bounds=check_bounds)
    return Kernel(function, check_bounds)
