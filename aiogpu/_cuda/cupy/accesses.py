"""Tells debug mode about the reads, writes and waits that CuPy lets us see."""

from collections.abc import Callable, Iterable
from typing import Any

import cupy

from aiogpu._cuda.cupy.census import block_of
from aiogpu._cuda.cupy.guards import addresses
from aiogpu._patches import Function, Patches
from aiogpu._runtime.backend import Observer, current, is_basic_index

Uses = Callable[..., tuple[Iterable[Any], Iterable[Any]]]
"""From a call's arguments to what it reads and what it writes."""


def _elementwise(kernel: Any, *args: Any, out: Any = None, **_: Any) -> tuple[Any, Any]:
    return args[: kernel.nin], (*args[kernel.nin :], out)


def _assignment(array: Any, key: Any, value: Any) -> tuple[Any, Any]:
    return [value], [array[key] if is_basic_index(key) else None]


def _raw(function: Any, grid: Any, block: Any, args: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
    return args, ()  # which of them it writes cannot be seen


def _reads_self(array: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
    return [array], ()


def _writes_self(array: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
    return (), [array]


_USES: list[tuple[type, str, Uses]] = [
    (cupy.ufunc, "__call__", _elementwise),
    (cupy.ElementwiseKernel, "__call__", _elementwise),
    (cupy.cuda.Function, "__call__", _raw),
    (cupy.ndarray, "__setitem__", _assignment),
    *((cupy.ndarray, name, _writes_self) for name in ("fill", "set", "sort")),
    *((cupy.ndarray, name, _reads_self) for name in ("copy", "get", "max", "mean", "min", "sum")),
]


def report_to(observer: Observer, patches: Patches) -> None:
    def noting(uses: Uses) -> Callable[[Function], Function]:
        def wrapper(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                if current.state is not None:
                    _note(observer, *uses(*args, **kwargs))
                return original(*args, **kwargs)

            return call

        return wrapper

    def blocking(synchronize: Function) -> Function:
        def call(stream: Any) -> None:
            if current.state is not None and not stream.done:
                observer.blocking()
            synchronize(stream)

        return call

    def downloading(get: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            # A copy to pageable memory waits inside the driver, before `synchronize` is reached.
            if (
                current.state is not None
                and kwargs.get("blocking", True)
                and current.state.frontier()
            ):
                observer.blocking()
            return get(*args, **kwargs)

        return call

    for owner, name, uses in _USES:
        patches.wrap(owner, name, noting(uses))
    for name in ("get", "item", "tolist", "__bool__", "__complex__", "__float__", "__int__"):
        patches.wrap(cupy.ndarray, name, downloading)
    patches.wrap(cupy.cuda.stream._BaseStream, "synchronize", blocking)


def _note(observer: Observer, reads: Iterable[Any], writes: Iterable[Any]) -> None:
    # Reading `size` trips the guard of a new array, whose wait orders this access.
    used = [
        (array, block, write)
        for arrays, write in ((reads, False), (writes, True))
        for array in arrays
        if isinstance(array, cupy.ndarray) and array.size and (block := block_of(array))
    ]
    actor = observer.actor(None) if used else None
    for array, block, write in used:
        observer.access(actor, block.__dict__.setdefault("history", []), addresses(array), write)
