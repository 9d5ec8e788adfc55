"""Wrappers that tell the tracker what each way into CuPy's compiled code reads and writes."""

from collections.abc import Callable, Iterable
from typing import Any

from aiogpu._cuda.cupy.arrays import add_uses, data_of
from aiogpu._cuda.memory.allocator import Allocation
from aiogpu._patches import Function
from aiogpu._runtime.addresses import export
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.current import current
from aiogpu._runtime.layouts import is_basic_index

Outputs = Callable[[tuple[Any, ...], dict[str, Any]], Iterable[Any]]
"""From a call's arguments to those that it writes. It reads all the others."""


def operation(outputs: Outputs) -> Callable[[Function], Function]:
    def wrapper(original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            uses: list[Use] = []
            add_uses(uses, (*args, *kwargs.values()), False)
            add_uses(uses, outputs(args, kwargs), True)
            state = current.state or current.find()
            state.begin(uses)
            try:
                return original(*args, **kwargs)
            finally:
                state.end()

        return call

    return wrapper


def elementwise(original: Function) -> Function:
    """For ufuncs and the like, where each tenth of a microsecond shows."""

    def __call__(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        uses: list[Use] = []
        inputs = kernel.nin
        add_uses(uses, args[:inputs], False)
        if len(args) > inputs:
            add_uses(uses, args[inputs:], True)
        if kwargs:
            add_uses(uses, (kwargs.get("_where"),), False)
            add_uses(uses, (kwargs.get("out"),), True)
        state = current.state or current.find()
        state.begin(uses)
        try:
            return original(kernel, *args, **kwargs)
        finally:
            state.end()

    return __call__


def assignment(original: Function) -> Function:
    def __setitem__(array: Any, key: Any, value: Any) -> None:
        uses: list[Use] = []
        add_uses(uses, (key, value), False)
        add_uses(uses, (array[key] if is_basic_index(key) else array,), True)
        state = current.state or current.find()
        state.begin(uses)
        try:
            original(array, key, value)
        finally:
            state.end()

    return __setitem__


def expose(array: Any, write: bool) -> None:
    """Its address is about to go to code that we cannot see into."""
    if (data := data_of(array)) is None:  # it is still being made
        return
    state = current.state or current.find()
    if type(data.mem) is Allocation and not data.mem.exported:
        export(data.mem)
    uses: list[Use] = []
    # Inside an operation, that operation has said what it writes.
    add_uses(uses, (array,), write and not state.depth)
    state.expose(uses)


def exposing(write: bool) -> Callable[[Function], Function]:
    def wrapper(original: Function) -> Function:
        def call(array: Any, *args: Any, **kwargs: Any) -> Any:
            expose(array, write)
            return original(array, *args, **kwargs)

        return call

    return wrapper


def on_the_stream(original: Function) -> Function:
    """For a call that uses the current stream, or hands it out, and names no array."""

    def call(*args: Any, **kwargs: Any) -> Any:
        (current.state or current.find()).expose(())
        return original(*args, **kwargs)

    return call
