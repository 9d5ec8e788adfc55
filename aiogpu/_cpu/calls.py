"""Takes a call's arguments to NumPy, and brings its results back as device arrays."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import numpy as np

from aiogpu._compiler.ir import HostArray
from aiogpu._cpu.arrays import check_dtype, ndarray, own, twin, view_of
from aiogpu._cpu.memory import Block, running
from aiogpu._cpu.trials import Sketch, sketch

_PLAIN = {int, float, bool, complex, str, bytes, type(None), type(...), range, type}
_HOSTS = (np.ndarray, memoryview, bytearray)
_memory = operator.attrgetter("_data")


class Wrapper:
    """Stands for something of NumPy's or SciPy's. An object that has state is a block too."""

    __wrapped__: Any
    _block: Block | None = None

    @staticmethod
    def _around(value: Any, block: Block | None) -> Any:
        """A stand-in for a result, if it needs one. `proxies` replaces this."""
        raise NotImplementedError


class Call:
    """A call's arguments as they were when it was made, and what is among them."""

    keeps_order = True
    """Whether new results stay in the order that NumPy gives them, and are not put in C's."""
    _originals: list[weakref.ref[ndarray]] | None = None  # once it is detached

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], takes_host: bool) -> None:
        self.arrays: list[ndarray] = []
        self.states: list[Block] = []
        self.foreign = False  # whether some argument may change later, or run the user's code
        self.hosts: list[Any] = []
        self.takes_host = takes_host
        self.copies = False  # whether the callee may keep its arguments, or give out its own arrays
        self.is_flat = True  # whether no argument by position holds others
        for arg in args:
            if type(arg) is ndarray:
                self.arrays.append(arg)
            elif type(arg) not in _PLAIN:
                self.arrays, self.is_flat = [], False
                args = self._capture(args)
                break
        self.args = args
        self.kwargs = kwargs and {name: self._capture(value) for name, value in kwargs.items()}

    def run(self, function: Callable[..., Any], get: Callable[[ndarray], Any] = _memory) -> Any:
        """Call NumPy. It is this operation's turn."""
        get = _copy if self.copies else get
        kwargs = self.kwargs and _unwrap(self.kwargs, get)
        if self.is_flat:
            return function(*[get(a) if type(a) is ndarray else a for a in self.args], **kwargs)
        return function(*_unwrap(self.args, get), **kwargs)

    def frozen(self, written: list[ndarray]) -> Any:
        """All of it but the arrays' values, as a key."""
        return _freeze((self.args, self.kwargs), written)

    def detach(self) -> None:
        """Let go of the caller's arrays, before it is queued."""
        self._originals = [weakref.ref(array) for array in self.arrays]
        self.args, self.kwargs, self.arrays = detached((self.args, self.kwargs, self.arrays))

    def wrap(self, result: Any) -> Any:
        """Turn the NumPy arrays and scalars in a result into device arrays."""
        known = list(self.arrays)
        if self._originals:
            known[:0] = [array for ref in self._originals if (array := ref()) is not None]
        return self._wrap(result, known)

    def _capture(self, value: Any) -> Any:
        kind = type(value)
        if kind is ndarray:
            self.arrays.append(value)
        elif kind in _PLAIN or kind is slice:
            pass
        elif kind is tuple or kind is list:
            return kind(value if _is_plain(value) else map(self._capture, value))
        elif isinstance(value, np.generic):
            self.foreign |= kind is np.void
        elif isinstance(value, _HOSTS):
            if not self.takes_host:
                raise TypeError(
                    f"Unsupported type {kind}. Upload it first: `await aiogpu.upload(host)`"
                )
            self.foreign = True
            self.hosts.append(value)
        elif isinstance(value, tuple):
            return tuple(map(self._capture, value))
        elif kind is dict:
            return {name: self._capture(item) for name, item in value.items()}
        elif isinstance(value, Wrapper):
            self.foreign = True
            self.states += [value._block] if value._block else []
            return value.__wrapped__
        elif not isinstance(value, np.dtype | type | PurePath):
            self.foreign = True
        return value

    def _wrap(self, result: Any, known: list[ndarray]) -> Any:
        kind = type(result)
        if kind is np.ndarray:
            return self._wrap_array(result, known)
        if kind in _PLAIN:
            return result
        if isinstance(result, np.generic):
            numeric = result.dtype.kind in "biufc" and result.dtype.char not in "gG"
            return own(np.array(result), running.device) if numeric else result
        if isinstance(result, np.ndarray):
            if isinstance(result, np.memmap):
                return self._wrap_array(np.array(result), known)
            raise TypeError(
                f"the result is a {kind.__name__}, which a device has no such thing as: "
                "use plain arrays, or download them and use NumPy"
            )
        if kind is dict:
            return {name: self._wrap(item, known) for name, item in result.items()}
        if kind is list:
            return [self._wrap(item, known) for item in result]
        if isinstance(result, tuple):
            return tuple.__new__(kind, [self._wrap(item, known) for item in result])
        return Wrapper._around(result, self.states[0] if self.states else None)

    def _wrap_array(self, data: HostArray, known: list[ndarray]) -> ndarray:
        if (found := found_in(known, data)) is not None:
            return found
        if self.takes_host and not data.dtype.isnative:
            data = data.astype(data.dtype.newbyteorder("="))
        check_dtype(data.dtype)
        fresh = self.hosts and data.flags.owndata and not any(data is h for h in self.hosts)
        if not (self.keeps_order or data.flags.c_contiguous):
            data = data.copy()
        elif self.copies or (self.foreign and not fresh):  # it may be the host's own memory
            data = data.copy("K")
        array = own(data, running.device)
        if len(known) < 2 * len(self.arrays) + 8:  # two results may share memory, but many do not
            known.append(array)
        return array


def detached(value: Any) -> Any:
    """The same arguments with twins for their arrays, for a job to hold.

    An array then ends where the program drops it, as on a GPU. If it ended with the job, its
    finalizer would run on a worker, whose array work is in order with nothing.
    """
    return _unwrap(value, twin)


def found_in(arrays: list[ndarray], data: HostArray) -> ndarray | None:
    """The one of these arrays that has `data`, or a view of the one that it lies in."""
    for array in arrays:
        if array._layout is data:
            return array
    if data.base is not None:
        for array in arrays:
            if np.may_share_memory(data, array._data):
                check_dtype(data.dtype)
                return view_of(array, data)
    return None


def _freeze(value: Any, written: list[ndarray]) -> Any:
    kind = type(value)
    if kind is ndarray:
        block, view = value._block, value._view
        guessed = block.guessed
        layout = block.root if view is None else view
        return Sketch, sketch(layout, any(value is w for w in written), guessed)
    if kind is tuple or kind is list:
        return kind, tuple([_freeze(item, written) for item in value])
    if kind is slice:
        return kind, tuple([_freeze(end, written) for end in (value.start, value.stop, value.step)])
    if kind is dict:
        return kind, tuple((name, _freeze(item, written)) for name, item in value.items())
    return (int, int(value)) if kind is np.intp and abs(value) > 8 else (kind, value)


def _is_plain(items: Any) -> bool:
    return _PLAIN.issuperset(map(type, items))


def _unwrap(value: Any, get: Callable[[ndarray], Any]) -> Any:
    kind = type(value)
    if kind is ndarray:
        return get(value)
    if kind is tuple or kind is list:
        return value if _is_plain(value) else kind([_unwrap(item, get) for item in value])
    if kind is dict:
        return {name: _unwrap(item, get) for name, item in value.items()}
    return value


def _copy(array: ndarray) -> HostArray:
    return array._data.copy("K")


def arrays_in(values: Any) -> list[ndarray]:
    found = []
    for value in values:
        if type(value) is ndarray:
            found.append(value)
        elif type(value) is tuple or type(value) is list:
            found += arrays_in(value)
    return found
