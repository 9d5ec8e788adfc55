"""`@aiogpu.kernel`."""

import asyncio
import enum
import functools
import inspect
import pickle
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any, TypeAlias, overload

from aiogpu._api import dlpack
from aiogpu._api.launch import Launch, events_of
from aiogpu._asyncio.lookup import any_state
from aiogpu._compiler import source
from aiogpu._compiler.frontend.parameters import Unsigned
from aiogpu._compiler.geometry import hashable
from aiogpu._compiler.ir import NUMBERS
from aiogpu._compiler.planning import Planner
from aiogpu._compiler.trees import Flattener
from aiogpu._runtime.backend import Shortcut
from aiogpu._runtime.current import current
from aiogpu._runtime.entries import Entry
from aiogpu._runtime.footprints import Footprint, uses_of
from aiogpu._runtime.layouts import is_broadcast
from aiogpu._runtime.observers import KERNEL_OBSERVER
from aiogpu._runtime.state import State
from aiogpu._runtime.streams import Event
from aiogpu._runtime.traced import Traced

Shape: TypeAlias = int | tuple[int, ...]
Ranges: TypeAlias = int | range | slice | tuple[int | range | slice, ...]

_NOTHING = ()
_PLANS = 512  # kept for each kernel
_OFTEN = 3  # launches of a plan, or new plans in a row, after which there is a shortcut
_OPTIONS = ("ndrange", "group", "after")


class _OpenLaunch(Launch[None]):
    """A shortcut's launch. It has the event of its segment, which may not be recorded yet."""

    __slots__ = ()

    @property
    def event(self) -> Event:  # type: ignore[override]
        segment = self.segment
        if segment.event is None and (state := current.state) and state.segment is segment:
            state.close()
        return segment.event or segment.stream.record()


class Kernel:
    """A function that is compiled for each backend, and run once for each item of a range."""

    __module__ = "aiogpu"
    __name__: str
    __qualname__: str
    _is_flat: bool  # whether each argument so far has been an array or a number
    _new_shapes: int  # how many launches in a row have needed a plan
    _shortcut: Shortcut | None  # that the next launch tries first, while it is flat

    def __init__(self, function: Callable[..., None], check_bounds: bool) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"@aiogpu.kernel decorates a plain function, not {function!r}")
        functools.update_wrapper(self, function)
        self._start_over(Planner(function, check_bounds))
        source.remember(function)

    def __repr__(self) -> str:
        return f"<aiogpu kernel {self.__name__}({', '.join(self._planner.names)})>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it gets its dataclass or named tuple as its first argument."""
        takes_self = self._planner.names[:1] == ["self"]
        return MethodType(self, instance) if takes_self and instance is not None else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By its name where another process can import it, and otherwise with all of its source."""
        import cloudpickle

        found: object = sys.modules.get(self.__module__) if self.__module__ != "__main__" else None
        for name in self.__qualname__.split("."):
            found = getattr(found, name, None)
        by_value = cloudpickle.list_registry_pickle_by_value()
        if found is self and not any(f"{self.__module__}.".startswith(f"{m}.") for m in by_value):
            return self.__qualname__
        function = self._planner.function
        code = cloudpickle.dumps((function, source.remember(function)))
        return _unpickle, (code, self._planner.check_bounds)

    def __call__(
        self,
        /,
        *args: Any,
        ndrange: Ranges | None = None,
        group: Shape | None = None,
        after: Launch[Any] | Iterable[Launch[Any]] = _NOTHING,
        **kwargs: Any,
    ) -> Launch[None]:
        """Queue the kernel on the task's stream, over `ndrange` or the first array's shape.

        It waits on the device for `after`, and for other tasks' work on the same elements.
        Cancelling an await does not stop it. ::

            await diffuse(new, old, dt=0.1, ndrange=(range(1, n - 1), range(1, n - 1)))
        """
        state = any_state()
        observer = KERNEL_OBSERVER.get()
        may_skip = observer is None and after is _NOTHING
        if may_skip and (shortcut := self._shortcut) is not None:
            bound = self._bind(args, kwargs) if kwargs or len(args) != self._arity else args
            if (queued := shortcut(state, bound, ndrange, group)) is not None:
                return queued  # type: ignore[no-any-return]
        entry, leaves, values, blocks = self._plan(state, args, kwargs, ndrange, group)
        borrows = type(leaves) is dlpack.Borrowed
        if may_skip and not borrows and (queued := self._repeat(entry, state, leaves)) is not None:
            return queued  # type: ignore[no-any-return]
        if entry.plan is not None and observer is not None:
            observer(self.__name__, entry.plan, leaves, values, blocks)
        if after is not _NOTHING:
            state.acquire(events_of(after))
        launch: Launch[None] = Launch(self.__name__, state)
        if entry.plan is None:
            launch.event = state.everything()
        else:
            uses = uses_of(entry.footprints, values, blocks)
            state.launch(launch, "launch", state.backend.run, uses, entry.plan, leaves, values)
            if borrows:
                dlpack.lend(state, launch.event, leaves)
            if may_skip and self._new_shapes > _OFTEN and self._is_flat:
                self._expect_new_shapes(entry, state, leaves)
        return launch

    def _repeat(self, entry: Entry, state: State, leaves: tuple[Any, ...]) -> Any:
        """Launch through the backend's shortcut, once a plan has shown that it is worth one."""
        entry.launches += 1
        self._new_shapes = (self._new_shapes + 1) * (entry.launches == 1)
        if entry.shortcut is None and not entry.launches % _OFTEN:
            entry.shortcut = self._new_shortcut(entry, state, leaves, any_shape=False)
        self._shortcut = entry.shortcut if self._is_flat else None
        return entry.shortcut and entry.shortcut(state, leaves, entry.ndrange, entry.group)

    def _expect_new_shapes(self, entry: Entry, state: State, leaves: tuple[Any, ...]) -> None:
        """Planning costs ten launches, so a kernel whose shapes keep changing does without."""
        assert entry.plan
        key = (state.backend, state.place.device, entry.group, *map(type, leaves))
        if (known := entry.plan.program.built.get(key)) is None:
            known = entry.plan.program.built[key] = self._new_shortcut(entry, state, leaves, True)
        self._shortcut = known

    def _new_shortcut(
        self, entry: Entry, state: State, leaves: tuple[Any, ...], any_shape: bool
    ) -> Shortcut | None:
        if not entry.is_plain:
            return None
        return state.backend.shortcut(entry, leaves, any_shape, self.__name__, _OpenLaunch)

    async def compile(
        self,
        /,
        *args: Any,
        ndrange: Ranges | None = None,
        group: Shape | None = None,
        **kwargs: Any,
    ) -> None:
        """Compile for a launch with these arguments, without running it.

        On a GPU, loading a kernel waits for every stream, so a server should do this at start.
        Cancelling does not stop the compilation. ::

            await saxpy.compile(y, 2.0, x)
        """
        state = any_state()
        if (plan := self._plan(state, args, kwargs, ndrange, group)[0].plan) is not None:
            await asyncio.to_thread(state.backend.build, plan, state.place.device)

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


def _unpickle(code: bytes, check_bounds: bool) -> Kernel:
    function, sources = pickle.loads(code)
    source.adopt(sources)
    return Kernel(function, check_bounds)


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
