"""Makes a new array ready wherever it is first used, however it got there.

A step lists the arrays that it makes. Those that may be unfinished when it ends, or when it
hands work on, change class to a guard. The guard's first use waits for the point at which the
array is written, and changes the class back.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any
from weakref import ref

import cupy
import numpy as np

from aiogpu._cuda.cupy import census
from aiogpu._cuda.cupy.census import block_of, peek, unfiled
from aiogpu._cuda.host_work import Chore
from aiogpu._patches import Function
from aiogpu._runtime import backend as protocol
from aiogpu._runtime.backend import Event, HostArray, Step, current, is_basic_index

ndarray = cupy.ndarray
_call_function = cupy.cuda.Function.__call__  # from before it is hooked
_set_class = vars(object)["__class__"].__set__
_NOT_A_USE = {"__new__", "__init__", "__hash__", "__class_getitem__", "__release_buffer__"}

_plain_class: dict[type, type] = {}  # of each guard class


def watch_births(new: Function) -> Any:
    """A replacement for `cupy.ndarray.__new__`, through which every array and view is made."""
    blank = ndarray.__base__.__new__

    def __new__(cls: type, *args: Any, _obj: Any = None, _no_init: bool = False, **kw: Any) -> Any:
        state = current.state or current.find_lane()
        if type(_obj) in _plain_class:
            touch(_obj)  # compiled code is making a view of it
        if _no_init and cls is ndarray:
            array = blank(cls)
        else:
            array = new(_plain_class.get(cls, cls), *args, _obj=_obj, _no_init=_no_init, **kw)
        key = id(array)
        reference = unfiled[key] = ref(array)
        if state is not None:
            if state.newborn is None or state.stream is None:
                state.claim()  # `x[:] = y` shows only as a view before it copies
                state.newborn = {} if state.newborn is None else state.newborn
            state.newborn[key] = reference
        return array

    return staticmethod(__new__)


def seal(step: Step, event: Event | None, final: bool) -> None:
    newborn = step.newborn
    references = list(newborn.values())
    newborn.clear()
    if final:
        step.newborn = None
    for reference in references:
        if (array := reference()) is None or (block := block_of(array)) is None:
            continue
        if block.cradle is newborn:
            # At a hand-off even a finished array is guarded: if the step writes to it again,
            # that use brings it back here, to get the later event.
            if final and event is None:
                event = step.stream.record()
            block.ready = event
            _guard(array)
        elif block.writers or (block.ready and block.ready.seq > block.ready.stream.reached):
            _guard(array)


def guard_target(array: Any, writer: Chore) -> bool:
    """Make every view of `array`'s memory wait for a chore. False if they cannot be found."""
    if (block := block_of(array)) is None:
        return not peek(array, "size")
    target = addresses(array)
    block.writers = (*(w for w in block.writers if not w[0].finished()), (writer, target))
    for other in census.views_of(block):
        if np.may_share_memory(addresses(other), target):
            _guard(other)
    return True


def guard_all() -> None:
    for array in census.all_arrays():
        _guard(array)


def touch(array: Any) -> None:
    """Wait until a guarded array is ready, and take its guard off."""
    block = peek(array, "data").mem
    state = current.state
    events = [block.ready] if block.ready else []
    if block.writers:
        events += filter(None, [chore.join() for chore in earlier_chores(array)])
        block.writers = tuple(w for w in block.writers if not w[0].finished())
    if not current.runs_a_loop():
        # No step's end would put the guard back before another thread could see the array.
        for event in events:
            event.block()
    elif state is not None:
        if state.stream is not None and state.stream.captured:
            state.stream.hold(block)
        worked = state.worked
        state.acquire(tuple(events))
        state.worked = worked  # this may be the middle of an operation that has said so already
        if state.newborn is None:
            state.newborn = {}
        if block.cradle is state.newborn or block.writers or any(e.pending() for e in events):
            state.newborn[id(array)] = ref(array)
        elif block.ready:
            block.ready = None
    elif any(event.pending() for event in events):
        # A plain callback is on the default stream, which follows every task's.
        current.before_next_step.append(functools.partial(_guard_again, ref(array)))
    _set_class(array, _plain_class.get(type(array), type(array)))


def touch_all(values: Iterable[Any]) -> None:
    for value in values:
        if type(value) in _plain_class:
            touch(value)
        elif type(value) is tuple:
            touch_all(value)


def check_keywords(call: Function) -> Function:
    """For ufuncs, which look at an attribute of each positional argument, but not of `out=`."""

    def __call__(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if (state := current.state or current.find_lane()) and not state.worked:
            state.begin_work()
        if kwargs:
            touch_all(kwargs.values())
            return call(kernel, *args, **kwargs)
        return call(kernel, *args)

    return __call__


def check_arguments(call: Function) -> Function:
    """For any other call that may queue work without making an array first."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        touch_all((*args, *kwargs.values()))
        if state := current.state or current.find_lane():
            state.begin_work()
        return call(*args, **kwargs)

    return checked


def check_raw_arguments(call: Function) -> Function:
    """The same for `RawKernel` and `RawModule`, where each tenth of a microsecond shows."""

    def __call__(function: Any, grid: Any, block: Any, args: Any, *more: Any, **kw: Any) -> Any:
        for arg in args:
            if type(arg) in _plain_class:
                touch(arg)
        if (state := current.state or current.find_lane()) and not state.worked:
            state.begin_work()
        return call(function, grid, block, args, *more, **kw)

    return __call__


def launch_raw(kernel: Any, grid: Any, block: Any, args: Any) -> None:
    """`kernel(grid, block, args)` in a launch, without the two wrappers on the usual way."""
    if any_guarded(args):
        touch_all(args)
    _call_function(kernel.kernel, grid, block, args, 0, None, kernel.enable_cooperative_groups)


def unwatched(array: Any) -> Any:
    """A view that is never guarded, for a thread whose work is ordered by other means."""
    guarded = type(array) in _plain_class
    _set_class(array, _plain_class.get(type(array), type(array)))
    view = census.uncounted_view(array)
    if guarded:
        _guard(array)
    current.state.newborn.pop(id(view))
    return view


def any_guarded(values: tuple[Any, ...]) -> bool:
    return not _plain_class.keys().isdisjoint(map(type, values))


def earlier_chores(array: Any) -> list[Chore]:
    """The chores that use a guarded array's elements."""
    block = block_of(array) if type(array) in _plain_class else None
    if block is None or not block.writers:
        return []
    view = addresses(array)
    return [chore for chore, target in block.writers if np.may_share_memory(view, target)]


def would_block(array: Any) -> bool:
    return any(chore.running() for chore in earlier_chores(array))


def describe(args: tuple[Any, ...]) -> tuple[list[Any], list[Any], list[Any]]:
    """An array stays guarded only if using it would block."""
    kinds: list[Any] = []
    values: list[Any] = []
    allocations: list[Any] = []
    for arg in args:
        if type(arg) is ndarray:
            data = arg.data
            kinds.append((arg.dtype, arg.shape, arg.strides, data.device_id))
        elif issubclass(type(arg), ndarray):
            if type(arg) in _plain_class and not would_block(arg):
                touch(arg)
            data = peek(arg, "data")
            kinds.append((*(peek(arg, n) for n in ("dtype", "shape", "strides")), data.device_id))
        else:
            kinds.append(type(arg))
            values.append(int(arg) if type(arg) is np.bool_ else arg)
            allocations.append(None)
            continue
        values.append(data.ptr)
        allocations.append(data.mem.ptr)
    return kinds, values, allocations


def addresses(array: Any) -> HostArray:
    layout = (peek(array, name) for name in ("shape", "strides", "itemsize"))
    return protocol.addresses(peek(array, "data").ptr or 1, *layout)


def _guard(array: Any) -> None:
    cls: Any = type(array)
    if cls not in _plain_class:
        _set_class(array, _guard_class(cls))


def _guard_again(reference: ref[Any]) -> None:
    if (array := reference()) is not None:
        _guard(array)


@functools.cache
def _guard_class(plain: Any) -> type:
    def __getattribute__(array: Any, name: str) -> Any:
        touch(array)
        return getattr(array, name)

    def forward(name: str) -> Callable[..., Any]:
        def method(array: Any, *args: Any, **kwargs: Any) -> Any:
            touch(array)
            return getattr(plain, name)(array, *args, **kwargs)

        return method

    def __getitem__(array: Any, key: Any) -> Any:
        # Slicing must not wait for an upload into some other part of the array.
        block = peek(array, "data").mem
        if not (block.writers and is_basic_index(key)):
            touch(array)
            return array[key]
        _set_class(array, plain)
        try:
            view = array[key]
        finally:
            _guard(array)
        _guard(view)
        return view

    special = {
        name: forward(name)
        for name, value in (*vars(ndarray.__base__).items(), ("__setattr__", setattr))
        if name.startswith("__") and callable(value) and name not in _NOT_A_USE
    }
    special |= {"__getattribute__": __getattribute__, "__getitem__": __getitem__}
    guard = type(plain.__name__, (plain,), {"__slots__": (), "__module__": "cupy", **special})
    _plain_class[guard] = plain
    return guard
