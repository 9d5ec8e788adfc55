"""`@aiogpu.kernel`."""

import functools
import pickle
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any, TypeAlias, overload

from aiogpu._api import dlpack
from aiogpu._api.kernel_plans import Plans
from aiogpu._api.launch import Launch, events_of
from aiogpu._api.threads import on_the_host
from aiogpu._asyncio.lookup import current_state
from aiogpu._compiler import source
from aiogpu._compiler.planning import Planner
from aiogpu._runtime import watchers
from aiogpu._runtime.backend import Shortcut
from aiogpu._runtime.current import current
from aiogpu._runtime.entries import Entry
from aiogpu._runtime.footprints import uses_of
from aiogpu._runtime.observers import KERNEL_OBSERVER
from aiogpu._runtime.state import State
from aiogpu._runtime.streams import Event

Shape: TypeAlias = int | tuple[int, ...]
Ranges: TypeAlias = int | range | slice | tuple[int | range | slice, ...]

_NOTHING = ()
_observer = KERNEL_OBSERVER.get
_OFTEN = 3  # launches of a plan, or new plans in a row, after which there is a shortcut


class _OpenLaunch(Launch[None]):
    """A shortcut's launch. It has the event of its segment, which may not be recorded yet."""

    __slots__ = ("run",)  # what the backend keeps for all the launches of that segment

    @property
    def event(self) -> Event:  # type: ignore[override]
        segment = self.segment
        if segment.event is None and (state := current.state) and state.segment is segment:
            state.close()
        return segment.event or segment.stream.record()


class Kernel(Plans):
    """A function that is compiled for each backend, and run once for each item of a range."""

    __module__ = "aiogpu"
    __name__: str
    __qualname__: str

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
        state, observer = current_state(True), _observer()
        may_skip = observer is None and after is _NOTHING
        if may_skip and (shortcut := self._shortcut) is not None:
            bound = self._bind(args, kwargs) if kwargs or len(args) != self._arity else args
            if (queued := shortcut(state, bound, ndrange, group)) is not None:
                return queued  # type: ignore[no-any-return]
        entry, leaves, values, blocks = self._plan(state, args, kwargs, ndrange, group)
        borrows = leaves.originals if type(leaves) is dlpack.Borrowed else ()
        if observer is None and watchers.exist and (observer := watchers.among(blocks)):
            may_skip, self._shortcut = False, None
        if may_skip and not borrows and (queued := self._repeat(entry, state, leaves)) is not None:
            return queued  # type: ignore[no-any-return]
        plan, queue = entry.plan, state.launch
        if plan is not None and observer is not None:
            plan = observer.launching(self.__name__, entry, values, blocks)
            queue = state.launch_told
        if after is not _NOTHING:
            state.acquire(events_of(after))
        launch: Launch[None] = Launch(self.__name__, state)
        if plan is None:
            launch.event = state.everything()
        else:
            uses = uses_of(entry.footprints, values, blocks)
            queue(launch, "launch", state.backend.run, uses, plan, leaves, values)
            if borrows:
                dlpack.lend(state, launch.event, leaves)
                for footprint in entry.footprints:
                    if footprint.write:
                        dlpack.written(borrows[footprint.position])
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
        state = current_state(or_threads=True)
        if (plan := self._plan(state, args, kwargs, ndrange, group)[0].plan) is not None:
            await on_the_host(state.backend.build, plan, state.place.device)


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
