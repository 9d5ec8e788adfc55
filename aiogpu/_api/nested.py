"""Transfers of structures and of other libraries' arrays, made of plain transfers."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from aiogpu._api import dlpack, structures
from aiogpu._api.launch import Launch, launch
from aiogpu._api.transfer_checks import check_out
from aiogpu._asyncio.tasks import TaskState

Transfer: TypeAlias = Callable[[Any, Any], Launch[Any]]


class Several(Launch[Any]):
    """Is done when its parts are. Its value is a structure, with their values in their places."""

    __slots__ = ("_parts", "_shape")

    def __init__(self, name: str, state: TaskState, parts: list[Launch[Any]], shape: Any) -> None:
        super().__init__(name, state)
        self._parts, self._shape = parts, shape
        self.event = parts[-1].event if parts else state.everything()

    def _outcome(self) -> BaseException | None:
        if self._shape is not None:
            errors = [part._outcome() for part in self._parts]
            self._take_over(next(filter(None, errors), None))
            if self._error is None:
                self.value = self._shape(iter([part.value for part in self._parts]))
            self._parts, self._shape = [], None
        return super()._outcome()


def is_special(name: str, state: TaskState, value: Any, out: Any) -> bool:
    """Whether a transfer is one for this module."""
    if isinstance(value, list | tuple) and not value and name != "upload":
        return True  # only on the host could it be an array
    is_foreign = dlpack.is_foreign
    return is_foreign(state, value) or is_foreign(state, out) or structures.is_structure(value)


def transfer(
    name: str, plain: dict[str, Transfer], state: TaskState, value: Any, out: Any
) -> Launch[Any]:
    """`plain` has `upload`, `download` and `copy`, for our own arrays and NumPy's."""

    def is_leaf(item: Any) -> bool:
        numbers = name == "upload" and structures.is_numbers(item)
        return numbers or structures.is_array(item) or isinstance(item, Launch)

    def note(leaf: Any, target: Any) -> _Place:
        pairs.append((leaf, target))
        return _Place()

    pairs: list[tuple[Any, Any]] = []
    skeleton = structures.mapped(note, is_leaf, value, out)
    # All of them first, so that one wrong array leaves `out` as it was.
    prepared = [_prepared(name, plain, state, *pair) for pair in pairs]
    parts = [queue() for queue in prepared]
    outs = [target for _, target in pairs]

    def shape(values: Any) -> Any:
        given = iter([made if out is None else out for made, out in zip(values, outs, strict=True)])
        return structures.mapped(lambda *_: next(given), lambda x: type(x) is _Place, skeleton)

    return Several(name, state, parts, shape)


class _Place:
    """Stands for an array, so that the launch keeps none of the originals."""


def _prepared(
    asked: str, plain: dict[str, Transfer], state: TaskState, value: Any, out: Any
) -> Callable[[], Launch[Any]]:
    """Check one array's transfer. The result queues it."""
    name, borrowed, unguarded = asked, [], False
    if (foreign := out if dlpack.is_foreign(state, out) else None) is not None:
        if name == "download" and state.backend.name == "cuda":
            out = dlpack.host_array(out)
        else:
            borrowed.append(out := dlpack.device_array(state, out))
            name = "copy" if name == "download" else name
    if dlpack.is_foreign(state, value):
        if dlpack.is_on_a_gpu(value) if name == "upload" else dlpack.is_on_the_device(state, value):
            borrowed.append(value := dlpack.device_array(state, value))
            name = "download" if name == "download" else "copy"
        else:
            value = dlpack.host_array(value)
            if name != "download":
                name, unguarded = "upload", True
    elif isinstance(value, np.ndarray) and asked == "download" and name == "copy":
        name = "upload"  # into a tensor on the CPU backend
    elif name == "upload" and isinstance(value, state.backend.xp.ndarray):
        name = "copy"
    arrays = np.ndarray, state.backend.xp.ndarray
    if isinstance(value, arrays) and isinstance(out, arrays):
        check_out(value, out, asked)

    def queue() -> Launch[Any]:
        if foreign is not None:
            dlpack.written(foreign)
        if name == "download" and isinstance(value, np.ndarray):  # as of a model left on the host
            return launch(_copy_on_the_host, value, out)
        queued = plain[name](_Unguarded(value) if unguarded else value, out)
        if borrowed:
            dlpack.lend(state, queued.event, borrowed)
        return queued

    return queue


def _copy_on_the_host(array: Any, out: Any) -> Any:
    if out is None:
        return array.copy()
    np.copyto(out, array, "equiv")
    return out


class _Unguarded:
    """Its library could write to it whatever NumPy's flags say, so `upload` reads it at once."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self._array, dtype)
