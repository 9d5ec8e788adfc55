"""The CPU backend's device array: NumPy's behaviour, with CuPy's boundary to the host."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from aiogpu._compiler.ir import HostArray
from aiogpu._cpu.ordering import Block
from aiogpu._runtime.layouts import is_basic_index

_METADATA = {"dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides"}
_VIEW_ATTRIBUTES = {"T", "mT", "real", "imag"}
_TO_PYTHON = {"dump", "dumps", "item", "tobytes", "tofile", "tolist"}
_NO_ACCESS = {
    *("broadcast_arrays", "broadcast_to", "can_cast", "diagonal", "empty_like", "expand_dims"),
    *("flip", "iscomplexobj", "isrealobj", "may_share_memory", "moveaxis", "ndim", "ones_like"),
    *("result_type", "shape", "shares_memory", "size", "split", "array_split", "squeeze"),
    *("swapaxes", "transpose", "view", "zeros_like"),
}
_VIEWS_IF_CONTIGUOUS = {"ascontiguousarray", "ravel", "reshape"}
_CHANGES_FIRST = {"at", "copyto", "fill", "fill_diagonal", "place", "put", "putmask", "shuffle"}
_NUMPYS, _HOSTS = (np.ndarray, np.generic), (np.ndarray, memoryview, bytearray)
_CHANGES_SELF = {"partition", "sort"}  # as methods; the functions copy


class Device(NamedTuple):
    id: int


class ndarray(NDArrayOperatorsMixin):
    """An array in "device" memory. `aiogpu.download` and `get` bring it to the host."""

    __slots__ = ("_data", "_block", "__weakref__")

    _data: HostArray
    _block: Block

    def __new__(cls, shape: Any, dtype: Any = float, *, order: Any = "C") -> ndarray:
        array: ndarray = wrap(np.empty(shape, dtype, order))
        return array

    def __getattr__(self, name: str) -> Any:
        if name in _VIEW_ATTRIBUTES:
            return wrap(getattr(self._data, name), (self,))
        method = getattr(np.ndarray, name, None)
        if name.startswith("_") or not callable(method):
            raise AttributeError(f"a device array has no attribute {name!r}")
        if name in _TO_PYTHON:
            return getattr(unwrap(self), name)
        changes = name in _CHANGES_SELF
        return lambda *args, **kwargs: apply(method, (self, *args), kwargs, changes_first=changes)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("real", "imag"):
            getattr(self, name)[...] = value
        else:
            object.__setattr__(self, name, value)

    @property
    def device(self) -> Device:
        return Device(self._block.device)

    def get(self, stream: None = None, order: Any = "C", out: HostArray | None = None) -> HostArray:
        """Copy to the host, blocking until the array is ready."""
        if out is None:
            return unwrap(self).copy(order)
        np.copyto(out, unwrap(self), "equiv")
        return out

    def set(self, arr: HostArray) -> None:
        """Copy from the host."""
        if arr.shape != self.shape:
            raise ValueError(f"Shape mismatch. Old shape: {self.shape}, new shape: {arr.shape}")
        np.copyto(unwrap(self, write=True), arr, "no")

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[ndarray]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        if is_basic_index(key):
            return wrap(self._data[_as_view(key)], (self,))
        return apply(operator.getitem, (self, key), {}, takes_host=True)

    def __setitem__(self, key: Any, value: Any) -> None:
        source = _unwrap_all(value, [], takes_host=False, use=True)
        if is_basic_index(key):
            unwrap(self[key], write=True)[...] = source
        else:
            unwrap(self, write=True)[_unwrap_all(key, [], takes_host=True, use=True)] = source

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return apply(ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return apply(func, args, kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> HostArray:
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed. "
            "Use `await aiogpu.download(array)`, or `array.get()`"
        )

    def __dlpack__(self, **kwargs: Any) -> Any:
        return unwrap(self).__dlpack__(**kwargs)

    def __dlpack_device__(self) -> Any:
        return self._data.__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap, (self.get(order="A"),)

    def __bool__(self) -> bool:
        return bool(unwrap(self))

    def __int__(self) -> int:
        return int(unwrap(self))

    def __float__(self) -> float:
        return float(unwrap(self))

    def __complex__(self) -> complex:
        return complex(unwrap(self))

    def __format__(self, spec: str) -> str:
        return format(unwrap(self), spec)

    def __repr__(self) -> str:
        return repr(unwrap(self))

    def __str__(self) -> str:
        return str(unwrap(self))


def unwrap(array: ndarray, *, write: bool = False) -> HostArray:
    """The array's memory, once this thread may touch it."""
    array._block.use(array._data, write)
    return array._data


def wrap(result: Any, inputs: Collection[ndarray] = (), hosts: Collection[Any] = ()) -> Any:
    """Turn the NumPy arrays and scalars in `result` into device arrays."""
    if isinstance(result, _NUMPYS):
        data = root = np.asarray(result)
        if hosts and any(np.may_share_memory(data, host) for host in hosts):
            data = root = data.copy("K")
        while isinstance(root.base, np.ndarray):
            root = root.base
        block = None
        for source in inputs:
            if source._data is data:
                return source
            if source._block.root is root:
                block = source._block
        if not data.dtype.isnative:
            data = root = data.astype(data.dtype.newbyteorder("="))
            block = None
        array = object.__new__(ndarray)
        _set_data(array, data)
        _set_block(array, block or Block(root))
        return array
    if isinstance(result, list | tuple):
        items = [wrap(item, inputs, hosts) for item in result]
        return result._make(items) if hasattr(result, "_make") else type(result)(items)
    return result


def apply(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    takes_host: bool = False,
    changes_first: bool = False,
) -> Any:
    """Call a NumPy function on device arrays."""
    found: list[Any] = []
    if type(fn) is np.ufunc and not kwargs and len(args) == fn.nin:
        # The commonest case, which has neither views nor outputs to look out for.
        return wrap(fn(*_unwrap_all(args, found, False, True)))
    name = getattr(fn, "__name__", "")
    first = args[0] if args else None
    use = name not in _NO_ACCESS and not (
        name in _VIEWS_IF_CONTIGUOUS
        and len(kwargs) == 0
        and type(first) is ndarray
        and first._data.flags.c_contiguous
        and not any(isinstance(arg, str | type | np.dtype) for arg in args)
    )
    plain_args = _unwrap_all(args, found, takes_host, use)
    plain_kwargs = {key: _unwrap_all(kwargs[key], found, takes_host, use) for key in kwargs}
    if True:
        out = kwargs.get("out", args[fn.nin :] if isinstance(fn, np.ufunc) else ())
        changed = [first] if changes_first or name in _CHANGES_FIRST else []
        for array in (*changed, *(out if isinstance(out, tuple) else [out])):
            if type(array) is ndarray:
                unwrap(array, write=True)
    result = fn(*plain_args, **plain_kwargs)
    if takes_host:
        hosts = [item for item in found if type(item) is not ndarray]
        return wrap(result, [item for item in found if type(item) is ndarray], hosts)
    return wrap(result, found)


def _unwrap_all(value: Any, found: list[Any], takes_host: bool, use: bool) -> Any:
    kind = type(value)
    if kind is ndarray:
        found.append(value)
        if use:
            value._block.use(value._data, False)
        return value._data
    if kind is float or kind is int:
        return value
    if kind is tuple or kind is list:
        return kind([_unwrap_all(item, found, takes_host, use) for item in value])
    if isinstance(value, _HOSTS):
        if not takes_host:
            raise TypeError(
                f"Unsupported type {kind}. Upload it first: `await aiogpu.upload(host)`"
            )
        found.append(value)
    return value


def _as_view(key: Any) -> tuple[Any, ...]:
    """An index for which NumPy, like CuPy, gives a 0-d view and not a scalar."""
    parts = key if isinstance(key, tuple) else (key,)
    return parts if any(part is ... for part in parts) else (*parts, ...)


for _name in _METADATA:
    setattr(ndarray, _name, property(operator.attrgetter(f"_data.{_name}")))

_set_data = vars(ndarray)["_data"].__set__
_set_block = vars(ndarray)["_block"].__set__
