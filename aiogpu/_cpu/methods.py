"""The device array's operators and methods: NumPy's behaviour, with CuPy's boundary to the host."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aiogpu._compiler.ir import HostArray
from aiogpu._cpu import jobs
from aiogpu._cpu.adapters import adapted
from aiogpu._cpu.arrays import ndarray, uses_of, view_of
from aiogpu._cpu.elementwise import SCALARS, Ufunc, assign
from aiogpu._cpu.jobs import NOT_NOW
from aiogpu._cpu.operations import Operation, read
from aiogpu._cpu.proxies import Method, operation_for
from aiogpu._cpu.refusals import check_name
from aiogpu._cpu.traits import Traits
from aiogpu._runtime import watchers
from aiogpu._runtime.current import current
from aiogpu._runtime.layouts import is_basic_index

_NUMPYS = """
    all any argmax argmin argpartition argsort astype byteswap choose clip compress conj conjugate
    copy cumprod cumsum diagonal dot fill flatten max mean min nonzero partition prod put ravel
    repeat reshape round searchsorted sort squeeze std sum swapaxes take trace transpose var view
"""
_TO_PYTHON = "dump dumps tobytes tofile tolist __bool__ __complex__ __float__ __format__"
_TO_PYTHON += " __int__ __str__"
_UNARY: Any = {"abs": np.absolute, "invert": np.invert, "neg": np.negative, "pos": np.positive}
_COMPARISONS: Any = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}
_BINARY: Any = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide}
_BINARY |= {"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "divmod": np.divmod}
_BINARY |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_BINARY |= {"lshift": np.left_shift, "rshift": np.right_shift, "matmul": np.matmul}


def _operation(function: Callable[..., Any], exact: bool) -> Operation:
    traits = Traits(function, "operator")
    traits.exact = exact
    return Operation(adapted(function), traits)


def _flat_getitem(array: HostArray, key: Any) -> Any:
    return array.flat[key]


def _flat_setitem(out: HostArray, key: Any, value: Any) -> None:
    out.flat[key] = value


# An index with a mask or with a long slice gives a shape that trials cannot be sure of.
_get = {exact: _operation(operator.getitem, exact) for exact in (False, True)}
_set = {exact: _operation(operator.setitem, exact) for exact in (False, True)}
_get_flat, _set_flat = _operation(_flat_getitem, False), _operation(_flat_setitem, False)
_array, _empty = operation_for(np.array), Operation(np.empty, Traits(np.empty, "numpy"))


class flatiter:
    """An array's elements in C order, as `x.flat`."""

    def __init__(self, base: Any) -> None:
        self.base, self._next = base, 0

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> flatiter:
        return self

    def __next__(self) -> Any:
        if self._next >= len(self):
            raise StopIteration
        self._next += 1
        return self[self._next - 1]

    def __getitem__(self, key: Any) -> Any:
        return _get_flat(self.base, _flat_index(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        _set_flat(self.base, _flat_index(key), value)

    def copy(self) -> Any:
        return self.base.flatten()


class Methods:
    """These are copied to `ndarray`, which the modules that they use have to import."""

    def __new__(cls, shape: Any, dtype: Any = float, *, order: Any = "C") -> Any:
        return _empty(shape, dtype, order)

    def get(
        self: Any, stream: None = None, order: Any = "C", out: Any = None, blocking: bool = True
    ) -> Any:
        """Copy to the host, blocking until the array is ready."""
        if out is None:
            return read(self, lambda data: data.copy(order))
        _check_shape(self, out)
        read(self, lambda data: np.copyto(out, data, "equiv"))
        return out

    def set(self: Any, arr: HostArray, stream: None = None) -> None:
        """Copy from the host."""
        _check_shape(self, arr)
        assign(self, arr.astype(self.dtype, casting="no"))

    def item(self: Any) -> Any:
        """Its only element as a Python number, blocking until that is ready."""
        return read(self, np.ndarray.item)

    @property
    def T(self: Any) -> ndarray:
        return view_of(self, self._data.T)

    @property
    def mT(self: Any) -> ndarray:
        return view_of(self, self._data.mT)

    @property
    def real(self: Any) -> Any:
        return view_of(self, self._data.real) if self.dtype.kind == "c" else self

    @real.setter
    def real(self: Any, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self: Any) -> Any:
        return view_of(self, self._data.imag) if self.dtype.kind == "c" else np.zeros_like(self)

    @imag.setter
    def imag(self: Any, value: Any) -> None:
        if self.dtype.kind != "c":
            raise TypeError("array does not have imaginary part to set")
        self.imag[...] = value

    @property
    def flat(self) -> flatiter:
        return flatiter(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        flatiter(self)[:] = value

    def ptp(self: Any, *args: Any, **kwargs: Any) -> Any:
        return np.ptp(self, *args, **kwargs)

    def __iter__(self: Any) -> Iterator[ndarray]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self: Any, key: Any) -> Any:
        if type(key) is str:
            return view_of(self, self._data[key])
        if is_basic_index(key):
            # With an ellipsis NumPy, like CuPy, gives a 0-d view and not a scalar.
            parts = key if isinstance(key, tuple) else (key,)
            parts = parts if ... in parts else (*parts, ...)
            try:
                return view_of(self, self._data[parts])
            except TypeError:
                return view_of(self, self._data[tuple(map(_with_host_bounds, parts))])
        key, exact = _index(key)
        return _get[exact](self, key)

    def __setitem__(self: Any, key: Any, value: Any) -> None:
        if watchers.adopters:
            watchers.offer(self, key)
        if not (type(key) is str or is_basic_index(key)):
            key, exact = _index(key)
            _set[exact](self, key, _array(value) if isinstance(value, np.ndarray) else value)
            return
        target = self[key]
        if type(value) is not ndarray:
            is_record = target.dtype.names and type(value) is tuple
            if type(value) not in SCALARS and not is_record and np.ndim(value):
                raise ValueError(
                    "a host array or a list cannot be assigned to a view on a GPU, so the CPU "
                    "backend refuses it too. Write xp.asarray(values), or upload(values, out=view)"
                )
            host = np.empty((), target.dtype)
            host[...] = value
            value = host
        assign(target, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if ufunc in _COMPARISONS.values():  # `scalar < array` makes a 0-d host array of the scalar
            args = tuple([a[()] if type(a) is np.ndarray and not a.ndim else a for a in args])
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return operation_for(function).start(args, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        try:
            check_name(func.__module__, func.__name__)
        except AttributeError as error:
            raise TypeError(*error.args) from None
        return operation_for(func).start(args, kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> HostArray:
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed. "
            "Use `await aiogpu.download(array)`, or `array.get()`"
        )

    def __dlpack__(self: Any, **kwargs: Any) -> Any:
        # The consumer has no stream of ours, and may read or write at once.
        state, block = current.state or current.find(), self._block
        # The first export changes the addresses by which the block's regions are known.
        uses = uses_of([self], True) if block.exported else [(block, None, True)]
        view = jobs.wait_for(state, watchers.partly(uses), lambda: block.export(self._data))
        state.expose(uses_of([self], True))
        return view.__dlpack__(**kwargs)

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return _unpickle, (self.get(order="A"),)

    def __copy__(self: Any) -> Any:
        return self.copy()

    def __deepcopy__(self: Any, memo: object) -> Any:
        return self.copy()

    def __repr__(self: Any) -> str:
        return f"{read(self, repr)[:-1]}, device='cpu:{self._block.device}')"


def _unpickle(host: HostArray) -> Any:
    return _array(host)


def _check_shape(array: ndarray, host: HostArray) -> None:
    if host.shape != array.shape:
        raise ValueError(f"Shape mismatch: {array.shape} on the device, {host.shape} on the host")


def _with_host_bounds(part: Any) -> Any:
    """CuPy waits for a slice's bounds, as in `x[: mask.sum()]`."""
    if type(part) is not slice:
        return part
    bounds = part.start, part.stop, part.step
    return slice(
        *[read(bound, np.ndarray.item) if type(bound) is ndarray else bound for bound in bounds]
    )


def _flat_index(key: Any) -> Any:
    if type(key) is not slice and type(key) is not int and not isinstance(key, np.integer):
        raise IndexError("`flat` takes an integer or a slice, as on a GPU: use take() or put()")
    return _with_host_bounds(key)


def _index(key: Any) -> tuple[Any, bool]:
    """An index with its host arrays on the device, and whether its shapes give the result's."""
    parts, exact = [], True
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, list | tuple | np.ndarray | range):
            names = isinstance(part, list) and part and type(part[0]) is str
            if not names:
                part = _array(part, None if isinstance(part, np.ndarray) or part else np.intp)
        if type(part) is ndarray:
            exact = exact and part._block.root.dtype != bool
        elif type(part) is slice:
            part = _with_host_bounds(part)
            ends = [end or 0 for end in (part.start, part.stop)]
            exact = exact and part.step is None and all(abs(end) <= 4 for end in ends)
        parts.append(part)
    return (tuple(parts) if isinstance(key, tuple) else parts[0]), exact


def _to_python(name: str) -> Callable[..., Any]:
    def convert(self: ndarray, *args: Any, **kwargs: Any) -> Any:
        return read(self, lambda data: getattr(data, name)(*args, **kwargs))

    convert.__name__, convert.__doc__ = name, getattr(np.ndarray, name).__doc__
    return convert


def _operators(ufunc: np.ufunc) -> list[Callable[[Any, Any], Any]]:
    """The plain one, the reflected one and the one in place."""
    operation = Ufunc(ufunc)
    apply = operation.apply if operation.inputs == 2 else lambda *_: NOT_NOW

    def general(args: tuple[Any, Any], other: Any, **out: Any) -> Any:
        if type(other) is ndarray or not hasattr(other, "__array_ufunc__"):
            return operation.start(args, out)
        return NotImplemented if other.__array_ufunc__ is None else ufunc(*args, **out)

    def plain(self: ndarray, other: Any) -> Any:
        result = apply((self, other))
        return general((self, other), other) if result is NOT_NOW else result

    def reflected(self: ndarray, other: Any) -> Any:
        result = apply((other, self))
        return general((other, self), other) if result is NOT_NOW else result

    def in_place(self: ndarray, other: Any) -> Any:
        result = apply((self, other), self)
        return general((self, other), other, out=self) if result is NOT_NOW else result

    return [plain, reflected, in_place]


def _unary(ufunc: np.ufunc) -> Callable[[ndarray], Any]:
    start = Ufunc(ufunc).start
    return lambda self: start((self,), {})


def _members() -> Iterator[tuple[str, Any]]:
    for name, member in vars(Methods).items():
        if name not in ("__dict__", "__doc__", "__module__", "__weakref__"):
            yield name, member
    for name in _NUMPYS.split():
        method = getattr(np.ndarray, name)
        yield name, Method(method, operation_for(method))
    for name in _TO_PYTHON.split():
        yield name, _to_python(name)
    for name, ufunc in _UNARY.items():
        yield f"__{name}__", _unary(ufunc)
    for name, ufunc in _COMPARISONS.items():
        yield f"__{name}__", _operators(ufunc)[0]
    for name, ufunc in _BINARY.items():
        for prefix, member in zip(("", "r", "i"), _operators(ufunc), strict=True):
            yield f"__{prefix}{name}__", member


for _name, _member in _members():
    setattr(ndarray, _name, _member)
