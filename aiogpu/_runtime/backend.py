"""What a backend gives the runtime, and what it may ask of the running task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from aiogpu._compiler.ir import HostArray, Plan
from aiogpu._errors import DeviceError
from aiogpu._runtime.blocks import Block, Segment, Use
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.layouts import has_the_same_bytes, is_mapped
from aiogpu._runtime.places import Place
from aiogpu._runtime.recording import Recording
from aiogpu._runtime.stopwatch import Stopwatch
from aiogpu._runtime.streams import Event, Stream

SMALL = 1 << 20
"""Bytes that the loop's thread copies in about 0.1 ms."""
MEDIUM = 4 << 20
"""Up to here, a plain copy takes about as long as the trip to a thread, or one turn of the loop."""


def is_medium(host: HostArray, dtype: np.dtype[Any]) -> bool:
    """Whether it is no larger than that, and a plain `memcpy` will do for the device's dtype."""
    return host.nbytes <= MEDIUM and has_the_same_bytes(host, dtype) and not is_mapped(host)


class Memory(NamedTuple):
    """Bytes of device memory."""

    in_use: int
    """Held by live arrays."""
    awaiting_reuse: int
    """Dropped, but the device may still touch it."""
    reserved: int
    """Taken from the system: the other two, and free blocks."""

    def __repr__(self) -> str:
        parts = (f"{n / 2**20:,.1f} MiB {name}" for name, n in self._asdict().items())
        return f"<Memory: {', '.join(parts).replace('_', ' ')}>"


class Later:
    """A download's value, which is copied out of `staged` when somebody first asks for it."""

    __slots__ = ("staged",)

    staged: HostArray  # valid for as long as this lives


Shortcut: TypeAlias = Callable[[Any, tuple[Any, ...], Any, Any], Any]
"""Takes a `State`, and a kernel's arguments, `ndrange` and `group`. Gives None, or the launch."""


KernelCall: TypeAlias = tuple[Plan, tuple[Any, ...], list[Any]]
"""The last three arguments of `Backend.run`."""


class Caller(Protocol):
    """The `State` of the task or thread that queues some work. Its methods are explained there."""

    place: Place

    def prepare(self) -> Segment: ...
    def begin(self, uses: Sequence[Use]) -> Stream: ...
    def end(self) -> None: ...
    def expose(self, uses: Sequence[Use]) -> Stream: ...
    def order(self, segment: Segment, uses: Sequence[Use], later: list[Event]) -> None: ...


class Backend(ABC):
    """The methods that take a state and an outcome are called through `State.launch`.

    Each orders its `uses`, queues its work, and gives the outcome a value or an error.
    """

    name: ClassVar[Literal["cuda", "cpu"]]
    has_graphs: ClassVar[bool] = False
    xp: Any
    device_count: int

    def __init__(self) -> None:
        self.streams: list[Stream] = []
        self.fault: str | None = None

    @abstractmethod
    def new_stream(self, place: Place) -> Stream: ...

    @abstractmethod
    def current_device(self) -> int:
        """This thread's."""

    @abstractmethod
    def set_device(self, device: int) -> None: ...

    @abstractmethod
    def describe(self, args: tuple[Any, ...]) -> tuple[list[Any], list[Any], list[Any]]:
        """Three lists. An array has its `Layout` as a plain tuple, its address and its `Block`.

        Anything else has its type, itself and None.
        """

    @abstractmethod
    def call(
        self,
        state: Caller,
        outcome: Outcome,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        """Call `fn` at once. Its operations order themselves."""

    @abstractmethod
    def block_at(self, address: int) -> Block:
        """The block of some device memory that another library knows by its address."""

    @abstractmethod
    def run(
        self,
        state: Caller,
        outcome: Outcome,
        uses: list[Use],
        plan: Plan,
        args: tuple[Any, ...],
        values: list[Any],
    ) -> None:
        """Queue a kernel, compiling it in a thread if need be. `values` is from `describe`."""

    @abstractmethod
    def run_all(
        self, state: Caller, outcome: Outcome, uses: list[Use], calls: Sequence[KernelCall]
    ) -> None:
        """Queue several kernels, which are ordered as one with all of their `uses`."""

    @abstractmethod
    def upload(
        self, state: Caller, outcome: Outcome, uses: list[Use], host: HostArray, out: Any, now: bool
    ) -> None:
        """With `now`, read `host` before returning. Otherwise read it in the stream's order."""

    @abstractmethod
    def download(
        self, state: Caller, outcome: Outcome, uses: list[Use], array: Any, out: HostArray | None
    ) -> None: ...

    @abstractmethod
    def copy(self, state: Caller, outcome: Outcome, uses: list[Use], array: Any, out: Any) -> None:
        """Copy an array of any device into one of the state's, or into a new C-ordered one."""

    @abstractmethod
    def fixed_transfer(
        self, uses: list[Use], array: Any, host: HostArray, up: bool
    ) -> Callable[[Caller, Outcome], None]:
        """A transfer to launch many times, of contiguous bytes. `host` is pinned, and ours."""

    @abstractmethod
    def build(self, plan: Plan, device: int) -> None:
        """Compile a kernel, blocking."""

    @abstractmethod
    def is_pinned(self, host: HostArray) -> bool: ...

    @abstractmethod
    def empty_pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray: ...

    @abstractmethod
    def memory(self) -> Memory: ...

    @abstractmethod
    def scipy(self, name: str) -> Any:
        """One of SciPy's modules, over device arrays."""

    @abstractmethod
    def about(self) -> list[str]:
        """A line for each device and library."""

    @abstractmethod
    def stopwatch(self) -> Stopwatch: ...

    @abstractmethod
    def close(self) -> None:
        """Finish all work, and take back every change to other libraries."""

    def has_a_shape(self, value: Any) -> bool:
        """Whether it is an array that `describe` need not wait for."""
        return type(value) is self.xp.ndarray

    def first_device(self) -> int:
        """This thread's, for a new loop, which may yet fork workers before it does array work."""
        return self.current_device()

    def user_streams(self) -> tuple[Stream, ...]:
        """The stream that the user put this thread on before the backend started, if any."""
        return ()

    def call_in_thread(self, state: Caller, fn: Callable[[], Any]) -> Any:
        """Call `fn` for `to_thread`, on this thread, which may block."""
        return fn()

    def call_later(
        self, state: Caller, outcome: Outcome, uses: list[Use], fn: Callable[[], Any]
    ) -> None:
        """On the CPU: call `fn` in the stream's order, on another thread."""
        raise NotImplementedError

    def shortcut(
        self, entry: Any, args: tuple[Any, ...], any_shape: bool, name: str, new_launch: Any, /
    ) -> Shortcut | None:
        """A cheaper way than `run` to launch again with arguments like an `Entry`'s, if any."""
        return None

    def record(self, place: Place) -> Recording:
        """Begin to capture a graph, if `has_graphs`."""
        raise NotImplementedError

    def check(self) -> None:
        if self.fault is not None:
            raise DeviceError(self.fault)
