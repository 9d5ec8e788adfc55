"""Copies between the host and the device."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from aiogpu._api.launch import Launch
from aiogpu._asyncio.driver import current_state
from aiogpu._asyncio.tasks import TaskState
from aiogpu._compiler.ir import Layout
from aiogpu._runtime.backend import HostArray, is_broadcast
from aiogpu._runtime.capture import refuse_in_a_graph
from aiogpu._runtime.footprints import Uses, whole
from aiogpu._startup import runtime


def upload(host: ArrayLike, out: Any = None) -> Launch[Any]:
    """Copy host data to a new device array, or into `out`, in the task's stream order.

    `host` is a NumPy array in any layout or byte order, or a list. It belongs to the transfer
    until the launch is done, also if an await of it is cancelled. ::

        x = await aiogpu.upload(np.load("signal.npy", mmap_mode="r"))
    """
    refuse_in_a_graph("upload()")
    state = current_state()
    array_type = state.backend.xp.ndarray
    if isinstance(host, array_type) or hasattr(host, "__cuda_array_interface__"):
        raise TypeError(
            "upload() takes host data, and this array is on the device already. "
            "Use it as it is, or write xp.asarray(array) or array.copy()"
        )
    if isinstance(host, np.ma.MaskedArray):
        raise TypeError("upload() would lose the mask: write upload(array.filled(fill_value))")
    source = np.asarray(host)
    _check_supported(source.dtype, "upload")
    if out is not None:
        if not isinstance(out, array_type):
            raise TypeError(
                f"upload(out=) takes a device array, not a {_type_name(out)}: "
                "make one with xp.empty(shape, dtype)"
            )
        if isinstance(host, list | tuple | int | float | complex) and _holds(out.dtype, source):
            source = np.asarray(host, out.dtype)  # Python's numbers have no width of their own
    return _queue(state, "upload", _uses(state, "upload", out, source), source, out)


def download(array: Any, out: HostArray | None = None) -> Launch[HostArray]:
    """Copy a device array to a new NumPy array, or into `out`, in the task's stream order.

    `out` belongs to the transfer until the launch is done, also if an await of it is cancelled. ::

        result = await aiogpu.download(xp.abs(x))
    """
    refuse_in_a_graph("download()")
    state = current_state()
    if not issubclass(type(array), state.backend.xp.ndarray):
        hint = "await it first" if isinstance(array, Launch) else "write xp.asarray(array)"
        if isinstance(array, np.ndarray):
            hint = "it is on the host already"
        raise TypeError(f"download() takes a device array, not a {_type_name(array)}: {hint}")
    if out is not None:
        if not isinstance(out, np.ndarray) or isinstance(out, np.ma.MaskedArray):
            raise TypeError(
                f"download(out=) takes a NumPy array, not a {_type_name(out)}: "
                "make one with aiogpu.empty_pinned(shape, dtype)"
            )
        if not out.flags.writeable:
            raise ValueError("download(out=) cannot write to a read-only array: leave out `out`")
    return _queue(state, "download", _uses(state, "download", array, out), array, out)


def copy(array: Any, out: Any = None) -> Launch[Any]:
    """Copy an array of any device to a new one on the task's device, or into `out` there.

    Cancelling an await does not stop the copy. ::

        with aiogpu.device(1):
            y = await aiogpu.copy(x)
    """
    state = current_state()
    arrays = (array,) if out is None else (array, out)
    for value in arrays:
        if not issubclass(type(value), state.backend.xp.ndarray):
            raise TypeError(
                f"copy() takes device arrays, not a {_type_name(value)}: "
                "use upload() or download() for host data"
            )
    kinds, pointers, allocations = state.backend.describe(arrays)
    if out is not None:
        _check_device(state, Layout(*kinds[1]), "copy")
        _check_out(Layout(*kinds[0]), Layout(*kinds[1]), "copy")
    footprints = [whole(position, kind, position == 1) for position, kind in enumerate(kinds)]
    return _queue(state, "copy", (footprints, pointers, allocations), array, out)


def empty_pinned(shape: int | Iterable[int], dtype: DTypeLike = float) -> HostArray:
    """An uninitialised NumPy array that the device copies to and from at full speed.

    Making one is slow, so keep it for many transfers. ::

        buffer = aiogpu.empty_pinned(x.shape, x.dtype)
        await aiogpu.download(x, out=buffer)
    """
    sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if any(size < 0 for size in sizes):
        raise ValueError(f"empty_pinned() needs sizes of 0 or more, not {sizes}")
    _check_supported(np.dtype(dtype), "empty_pinned")
    return runtime().backend.empty_pinned(sizes, np.dtype(dtype))


def _uses(state: TaskState, call: str, array: Any, host: Any) -> Uses:
    """Check that an upload's or a download's two sides match, and say what it uses."""
    if array is None:
        return [], [], []
    up = call == "upload"
    (kind,), pointers, allocations = state.backend.describe((array,))
    layout = Layout(*kind)
    _check_device(state, layout, call)
    if host is not None:
        _check_out(host if up else layout, layout if up else host, call)
    return [whole(0, kind, up)], pointers, allocations


def _queue(state: TaskState, call: str, uses: Uses, source: Any, out: Any) -> Launch[Any]:
    queued: Launch[Any] = Launch(call, state)
    dependencies = state.pools.runtime.dependencies
    dependencies.order(state, uses)
    getattr(state.begin_work(), call)(queued, source, out)
    dependencies.note(queued.event, uses)
    return queued


def _check_supported(dtype: np.dtype[Any], call: str) -> None:
    if dtype.kind not in "biufcV" or dtype.char in "gG" or dtype.hasobject or not dtype.itemsize:
        raise TypeError(
            f"{call}() cannot put dtype {dtype} on a device. It takes booleans, integers, and "
            "floats and complex numbers of up to 64 bits a part: convert with array.astype()"
        )


def _holds(dtype: np.dtype[Any], values: HostArray) -> bool:
    integers = values.dtype.kind == "i" and dtype.kind == "u"
    return integers or not values.size or np.can_cast(values.dtype, dtype, "same_kind")


def _check_device(state: TaskState, layout: Layout, call: str) -> None:
    if layout.device != state.place.device and all(layout.shape):
        raise ValueError(
            f"the array is on device {layout.device}, and this task on {state.place.device}: "
            f"call {call}() inside `with aiogpu.device({layout.device}):`"
        )


def _check_out(source: Any, out: Any, call: str) -> None:
    if out.shape != source.shape:
        raise ValueError(f"{call}(out=) needs shape {source.shape}, and `out` has {out.shape}")
    if not np.can_cast(source.dtype, out.dtype, "equiv"):
        raise TypeError(
            f"{call}(out=) needs dtype {source.dtype}, and `out` has {out.dtype}: "
            f"write {call}(array.astype(out.dtype), out=out)"
        )
    if is_broadcast(out):
        raise ValueError(f"{call}(out=) cannot write to a broadcast array: leave out `out`")


def _type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
