"""Stands in for CuPy's arrays, kernels, FFT plans and random generators.

Like CuPy's compiled code, it reads an array's fields without going through Python attributes.
"""

import ctypes
import functools
import threading
from types import SimpleNamespace

import numpy as np

from tests.simulated import programs
from tests.simulated import runtime as rt

_field = object.__getattribute__
_set_field = object.__setattr__


def _use(array):
    """The allocation and the elements."""
    return _field(array, "_allocation"), _field(array, "_values")


def _is_array(value):
    return issubclass(type(value), _ndarray_base)


def _queue(action, reads=(), writes=(), **options):
    reads, writes = ([_use(a) for a in arrays if _is_array(a)] for arrays in (reads, writes))
    for allocation, values in (*reads, *writes):
        if values.size and allocation.device != rt.gpu.device:
            raise ValueError("The device where the array resides is different from the current")
    reads, writes = ([use for use in uses if use[1].size] for uses in (reads, writes))
    rt.gpu.queue(rt.current_queue(), action, reads=reads, writes=writes, **options)


def _overrides(value):
    return getattr(type(value), "__array_ufunc__", 0) is None


def _values(value):
    if type(value) is np.ndarray or _overrides(value):
        raise TypeError(f"Unsupported type {type(value)}")
    return _use(value)[1] if _is_array(value) else value


class ufunc:
    def __init__(self, function, nin):
        self._function, self.nin, self.__name__ = function, nin, function.__name__

    def __call__(self, *args, out=None):
        for arg in args:
            hasattr(arg, "__cupy_override_elementwise_kernel__")
        inputs, out = args[: self.nin], args[self.nin] if len(args) > self.nin else out
        values = [_values(arg) for arg in inputs]
        if out is None:
            out = ndarray(np.broadcast(*values).shape, np.result_type(*values))
        target = _values(out)

        def compute():
            with np.errstate(all="ignore"):
                target[...] = self._function(*values)

        _queue(compute, inputs, [out])
        return out


class ElementwiseKernel(ufunc):
    pass


class ReductionKernel(ufunc):
    pass


add, multiply, _copy = ufunc(np.add, 2), ufunc(np.multiply, 2), ufunc(np.asarray, 1)


def _of_values(name):
    return property(lambda array: getattr(_values(array), name))


class _ndarray_base:
    __slots__ = ("data", "_allocation", "_values", "__weakref__")

    def __new__(cls, *args, **kwargs):
        array = object.__new__(cls)
        _set_field(array, "data", None)
        return array

    dtype, flags, itemsize = _of_values("dtype"), _of_values("flags"), _of_values("itemsize")
    nbytes, shape, size = _of_values("nbytes"), _of_values("shape"), _of_values("size")
    ndim, strides = _of_values("ndim"), _of_values("strides")

    @property
    def device(self):
        return rt.Device(_field(self, "data").device_id)

    @property
    def T(self):
        return _view(self, _values(self).T)

    def view(self, dtype=None, type=None):
        return _view(self, _values(self).view(dtype or _values(self).dtype))

    def reshape(self, *shape):
        return _view(self, _values(self).reshape(*shape, copy=False))

    def copy(self, order="C"):
        return _copy(self, ndarray(_values(self).shape, _values(self).dtype))

    def fill(self, value):
        _queue(functools.partial(_values(self).fill, value), writes=[self])

    def get(self, stream=None, order="C", out=None, blocking=True):
        values, result = _values(self), np.empty(_values(self).shape, _values(self).dtype)
        with rt.get_current_stream() as current:
            _queue(lambda: np.copyto(result, values), [self])
        current.synchronize()
        return result

    def __getitem__(self, key):
        parts = key if isinstance(key, tuple) else (key,)
        return _view(self, _values(self)[parts if ... in parts else (*parts, ...)])

    def __setitem__(self, key, value):
        _copy(value, _ndarray_base.__getitem__(self, key))

    def __add__(self, other):
        return NotImplemented if _overrides(other) else add(self, other)

    def __mul__(self, other):
        return NotImplemented if _overrides(other) else multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __imul__(self, other):
        return multiply(self, other, self)

    def sum(self):
        values, total = _values(self), ndarray((), _values(self).dtype)
        _queue(functools.partial(np.sum, values, out=_values(total)), [self], [total])
        return total

    def __iadd__(self, other):
        return add(self, other, self)

    def __float__(self):
        return float(type(self).get(self))

    def __len__(self):
        return len(_values(self))

    # These are only hooked.
    __dlpack__ = None
    item = tolist = set = sort = max = mean = min = __bool__ = __int__ = __complex__ = None


class ndarray(_ndarray_base):
    __slots__ = ()

    def __new__(cls, *args, _obj=None, _no_init=False, **kwargs):
        array = _ndarray_base.__new__(cls)
        if not _no_init:
            _allocate(array, *args, **kwargs)
        return array


def _allocate(array, shape, dtype=float, memptr=None, strides=None, order="C"):
    like = np.empty(shape, dtype, order)
    if not like.dtype.isnative:
        raise ValueError(f"Unsupported dtype {like.dtype} with big-endian byte-order")
    data = rt.alloc(like.nbytes)
    allocation, memory = rt.gpu.locate(data.ptr, like.nbytes) if like.size else (None, like)
    _set_field(array, "data", data)
    _set_field(array, "_allocation", allocation)
    _set_field(array, "_values", np.ndarray(like.shape, like.dtype, memory, order=order))


def _view(array, values):
    view = ndarray.__new__(type(array), _obj=array, _no_init=True)
    data = _field(array, "data")
    offset = values.ctypes.data - data.mem.ptr if values.size else 0
    _set_field(view, "data", rt.MemoryPointer(data.mem, offset))
    _set_field(view, "_allocation", _field(array, "_allocation"))
    _set_field(view, "_values", values)
    return view


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def empty_like(prototype):
    return ndarray(prototype.shape, prototype.dtype)


def full(shape, fill_value, dtype=None):
    array = ndarray(shape, dtype or float)
    array.fill(np.array(fill_value))
    return array


def zeros(shape, dtype=float):
    return full(shape, 0, dtype)


def ones(shape, dtype=float):
    return full(shape, 1, dtype)


def arange(start):
    array = ndarray(start, int)
    _queue(functools.partial(np.copyto, _values(array), np.arange(start)), writes=[array])
    return array


def copyto(dst, src):
    _copy(src, dst)


def empty_pinned(shape, dtype=float):
    return np.ndarray(shape, dtype, rt.alloc_pinned_memory(np.empty(shape, dtype).nbytes))


class Function:
    """Knows two kernels: the backend's own, and `copy(source, target)`."""

    def __init__(self, name):
        self._name = name

    def __call__(self, grid, block, args, shared_mem=0, stream=None, enable_cooperative_groups=0):
        if self._name == "copy":
            _queue(functools.partial(np.copyto, *map(_values, args[::-1])), args[:1], args[1:])
            return
        nanoseconds, address = args
        flags = (ctypes.c_int * 2).from_address(int(address)) if address else [0, 0]

        def end():
            flags[1] = not flags[0]

        _queue(end, seconds=nanoseconds / 1e9, released=lambda: flags[0])


class RawKernel:
    enable_cooperative_groups = False

    def __init__(self, code, name):
        self.__name__, self.kernel = name, Function(name)
        self.kernel.ptr = programs.load(code)

    def __call__(self, grid, block, args):
        self.kernel(grid, block, args)


def _scratch(pointer):
    return [rt.gpu.locate(pointer, 1)]


work_areas = {}


class Plan1d:
    gpus = None

    def __init__(self, nx, fft_type, batch):
        self.handle, self.work_area = id(self), rt.alloc(16 * nx)
        work_areas[self.handle] = self.work_area.ptr

    def fft(self, a, out, direction):
        source, target = _use(a), _use(out)
        transform = lambda: np.copyto(target[1], np.fft.fft(source[1]))  # noqa: E731
        writes = [target, *_scratch(work_areas[self.handle])]
        rt.gpu.queue(rt.current_queue(), transform, reads=[source], writes=writes, seconds=5e-3)


class PlanNd(Plan1d):
    pass


class XtPlanNd(Plan1d):
    pass


def _set_work_area(handle, pointer):
    work_areas[handle] = pointer.value


libcufft = SimpleNamespace(cufftSetWorkArea=_set_work_area)


def fft(a):
    plans = vars(rt.gpu.local).setdefault("plans", {})
    plan = plans.get(a.size) or plans.setdefault(a.size, Plan1d(a.size, 0, 1))
    out = empty(a.shape, complex)
    plan.fft(a, out, -1)
    return out


def _draw(state, numbers, size):
    out = empty(size)
    target = _use(out)
    writes = [target, *_scratch(state.ptr)]
    rt.gpu.queue(rt.current_queue(), lambda: numbers.random(out=target[1]), writes=writes)
    return out


class RandomState:
    def __init__(self, seed=None):
        self._lock = threading.Lock()
        self._state, self._numbers = rt._malloc(8), np.random.default_rng(seed)

    def random_sample(self, size=None):
        with self._lock:
            return _draw(self._state, self._numbers, size)


class _cuRANDGenerator:
    def __init__(self, seed=None):
        self._state, self._numbers = rt._malloc(8), np.random.default_rng(seed)
        rt.gpu.queue(rt.current_queue(), bool, writes=_scratch(self._state.ptr))

    def random_raw(self, size=None):
        return _draw(self._state, self._numbers, size)


class Generator:
    def __init__(self, bit_generator):
        self.bit_generator = bit_generator

    def random(self, size=None):
        return _draw(self.bit_generator._state, self.bit_generator._numbers, size)


def default_rng(seed=None):
    return Generator(_cuRANDGenerator(seed))


def asarray(a):
    if _is_array(a):
        return a
    host = np.array(a)
    result = ndarray(host.shape, host.dtype)
    _queue(functools.partial(np.copyto, _values(result), host), writes=[result])
    return result


array = None  # only hooked
