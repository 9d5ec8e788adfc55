"""What a backend gives the core, and what it may ask of the running task."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from types import CoroutineType, SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from aiogpu._errors import DeviceError

if TYPE_CHECKING:
    from aiogpu._compiler.ir import Plan
    from aiogpu._runtime.recording import Recording
    from aiogpu._runtime.stopwatch import Stopwatch

HostArray: TypeAlias = NDArray[Any]
Events: TypeAlias = tuple["Event", ...]


class Place(NamedTuple):
    """Where a stream runs."""

    device: int
    priority: str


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


class Event(ABC):
    """A point in a stream. Of two on one stream, the higher `seq` covers the lower."""

    __slots__ = ("stream", "seq", "clock")

    stream: Stream
    seq: int
    clock: dict[Stream, int]  # set in debug mode only

    @abstractmethod
    def pending(self) -> bool:
        """Whether the stream has yet to get here. False after a device fault."""

    @abstractmethod
    def linger(self) -> bool:
        """Wait for as long as is cheaper than suspending a task. True if the event was reached."""

    @abstractmethod
    def block(self) -> None:
        """Block this thread until the event is reached."""

    def notify(self, callback: Callable[[], object]) -> bool:
        """Arrange a call, on any thread, when the event may be reached. False if it needs polls."""
        return False

    def needs_the_gil(self) -> bool:
        """Whether a thread has work to do first, which constant polling would starve."""
        return False


class Outcome:
    """What a backend fills in for one launch. The value counts once the event is reached."""

    __slots__ = ("name", "event", "value")

    name: str
    event: Event
    value: Any

    def compute(self, fn: Callable[..., Any], args: Iterable[Any], kwargs: dict[str, Any]) -> None:
        try:
            value = self.value = fn(*args, **kwargs)
            if type(value) is CoroutineType:
                value.close()
                raise TypeError(
                    f"launch() takes a plain function, and {self.name} is async: "
                    f"write `await {self.name}(...)`, or start it with asyncio.create_task()"
                )
        except Exception as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        raise NotImplementedError


class Stream(ABC):
    """An in-order queue of device work. No method raises because of a device fault."""

    captured = False
    """Whether its work goes into a graph, so that there is nothing to wait for on the host."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.seq = 0  # of the newest event
        self.reached = 0  # every event up to this one is known to be reached
        self.handle: object = self  # what `current_stream()` shows the user

    @abstractmethod
    def enter(self) -> None:
        """Send this thread's plain array code here until `leave`."""

    @abstractmethod
    def leave(self) -> None: ...

    @abstractmethod
    def busy(self) -> bool: ...

    @abstractmethod
    def record(self) -> Event:
        """The point after everything queued so far."""

    @abstractmethod
    def wait(self, event: Event) -> None:
        """Hold later work back, on the device, until `event` is reached."""

    @abstractmethod
    def call(
        self,
        outcome: Outcome,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None: ...

    @abstractmethod
    def upload(self, outcome: Outcome, host: HostArray, out: Any) -> None: ...

    @abstractmethod
    def download(self, outcome: Outcome, array: Any, out: HostArray | None) -> None: ...

    @abstractmethod
    def copy(self, outcome: Outcome, array: Any, out: Any) -> None:
        """Copy an array of any device into one of this stream's, or into a new C-ordered one."""

    @abstractmethod
    def occupy(
        self, outcome: Outcome, seconds: float, expired: Callable[[], None] | None
    ) -> Callable[[], None]:
        """Keep the stream busy for `seconds`, or until the returned function is called.

        If the time runs out, `expired` is called before the outcome counts as reached.
        """

    def call_now(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call `fn` on this thread, which has entered the stream."""
        return fn(*args, **kwargs)


class Backend(ABC):
    name: ClassVar[Literal["cuda", "cpu"]]
    stream_type: ClassVar[type[Stream]]
    has_graphs: ClassVar[bool] = False
    xp: Any
    device_count: int

    def __init__(self) -> None:
        self.streams: list[Stream] = []
        self.fault: str | None = None

    @abstractmethod
    def new_stream(self, place: Place) -> Stream: ...

    @abstractmethod
    def current_device(self) -> int: ...

    @abstractmethod
    def set_device(self, device: int) -> None:
        """Choose the device of code outside tasks, and of loops that are installed later."""

    @abstractmethod
    def empty_pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray: ...

    @abstractmethod
    def memory(self) -> Memory: ...

    @abstractmethod
    def describe(self, args: tuple[Any, ...]) -> tuple[list[Any], list[Any], list[Any]]:
        """Three lists, without blocking. An array has its `Layout` as a plain tuple, its address,
        and a key for its allocation. Anything else has its type, itself, and None.
        """

    @abstractmethod
    def build(self, plan: Plan, device: int) -> None:
        """Compile a kernel, blocking."""

    @abstractmethod
    def run(
        self, stream: Any, outcome: Outcome, plan: Plan, args: tuple[Any, ...], values: list[Any]
    ) -> None:
        """Queue a kernel, compiling it in a thread if need be. `values` is from `describe`."""

    @abstractmethod
    def seal(self, step: Step, event: Event | None, final: bool) -> None:
        """Make whoever uses the step's new arrays wait for them.

        Called at each hand-off with the event that it carries, if any, and at the step's end.
        """

    @abstractmethod
    def observe(self, observer: Observer | None) -> None:
        """Start or stop reporting to debug mode."""

    @abstractmethod
    def close(self) -> None:
        """Finish all work, and take back every change to other libraries."""

    @abstractmethod
    def scipy(self, name: str) -> Any:
        """One of SciPy's modules, over device arrays."""

    @abstractmethod
    def about(self) -> list[str]:
        """A line for each device and library."""

    @abstractmethod
    def stopwatch(self) -> Stopwatch: ...

    def record(self, place: Place) -> Recording:
        """Begin to capture a graph, if `has_graphs`."""
        raise NotImplementedError

    def outstanding(self) -> Events:
        """Everything that is unfinished, whoever queued it."""
        return unfinished(self.streams)

    def check(self) -> None:
        if self.fault is not None:
            raise DeviceError(self.fault)


class Step(Protocol):
    """The running step of a task, as a backend sees it."""

    stream: Any
    """None until it is claimed."""
    place: Place
    worked: bool
    """Whether `begin_work` has nothing left to do."""
    newborn: Any
    """The backend's notes on the arrays made in this step. While set, `seal` is called."""
    threaded: bool
    """Whether this is a `to_thread` call, which may block."""

    def claim(self) -> Stream: ...
    def begin_work(self) -> Stream: ...
    def acquire(self, events: Events) -> None: ...
    def move(self, place: Place) -> None: ...
    def visit(self, stream: Stream) -> None: ...
    def end_visit(self) -> Stream | None: ...


class Observer(Protocol):
    """Debug mode, as a backend sees it."""

    def blocking(self) -> None:
        """The calling thread is about to wait for the device."""

    def actor(self, end: Event | None) -> object:
        """Describe an operation of the running task. Without `end`, it ends with the step."""

    def access(self, actor: Any, history: list[Any], view: HostArray, write: bool) -> None:
        """Note an access. `history` belongs to the allocation; `view` gives addresses only."""


class Here(threading.local):
    """What this thread is doing."""

    runs_a_loop: Any = staticmethod(lambda: None)
    """Whether an event loop is running on this thread, which must then not block."""
    find_lane: Any = staticmethod(lambda: None)
    """Where `state` is None: puts the running task in one, if there is such a task."""
    carried: Events | None = None
    """In a plain callback, the work that it follows."""
    muted: bool = False
    """Whether wake-ups order nothing just now."""

    def __init__(self) -> None:
        self.state: Any = None  # the `Step` that is running
        self.before_next_step: list[Callable[[], None]] = []


current = Here()


def is_basic_index(key: object) -> bool:
    """Whether indexing with `key` makes a view, and so touches no element."""
    return type(key) in (int, slice) or all(
        part is None or part is ... or type(part) in (int, slice) or isinstance(part, np.integer)
        for part in (key if isinstance(key, tuple) else (key,))
    )


def is_broadcast(array: Any) -> bool:
    """Whether several of its elements lie at one address."""
    axes = zip(array.shape, array.strides, strict=True)
    return all(array.shape) and any(size > 1 and not stride for size, stride in axes)


def addresses(start: int, shape: Any, strides: Any, itemsize: int) -> HostArray:
    """A NumPy array over some addresses, for asking what overlaps. Never read it."""
    interface = {"shape": shape, "strides": strides, "typestr": f"|V{itemsize}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__={"data": (start, True), **interface}))


def upload_layout(host: HostArray, out: Any) -> tuple[np.dtype[Any], Literal["C", "F"]]:
    """The dtype and order that `host` takes on the device."""
    flags = (host if out is None else out).flags
    return host.dtype.newbyteorder("="), "F" if flags.f_contiguous > flags.c_contiguous else "C"


def backoff(waited: float) -> float:
    """How long to sleep between polls: a wait overshoots by a few percent at most."""
    return min(max(waited / 48, 30e-6), 4e-3)


def poll(pending: Callable[[], object]) -> None:
    """Sleep until `pending()` is false."""
    start = time.perf_counter()
    while pending():
        time.sleep(backoff(time.perf_counter() - start))


def unfinished(streams: Iterable[Stream]) -> Events:
    """An event on each of the streams that has work left."""
    return tuple(stream.record() for stream in list(streams) if stream.busy())
