"""Copies between the host and the device."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import DTypeLike

from aiogpu._api import host_arrays, nested
from aiogpu._api.array import Array
from aiogpu._api.dlpack import SupportsDLPack
from aiogpu._api.held_uploads import upload_later
from aiogpu._api.host_order import is_due, is_in_use, use_host
from aiogpu._api.launch import Launch
from aiogpu._api.transfer_checks import (
    as_host_array,
    check_device,
    check_download,
    check_out,
    check_supported,
    type_name,
)
from aiogpu._asyncio.lookup import current_state
from aiogpu._asyncio.tasks import TaskState
from aiogpu._compiler.ir import HostArray, Layout
from aiogpu._runtime import hazards, spoilage
from aiogpu._runtime.backend import SMALL, Later, is_medium
from aiogpu._runtime.blocks import Failure, Segment, Use
from aiogpu._runtime.capture import refuse_in_a_graph
from aiogpu._runtime.failures import Clock, Outcome
from aiogpu._runtime.footprints import uses_of, whole
from aiogpu._runtime.layouts import upload_layout
from aiogpu._runtime.state import State
from aiogpu._startup import runtime

_BRIEF = 64 << 10  # bytes that the device copies in a few microseconds


class _Download(Launch[HostArray]):
    """Raises the error of a launch that failed to write its array, if nobody has seen that."""

    __slots__ = ("suspects", "since", "out")

    suspects: Sequence[Failure | Outcome]
    since: int
    out: HostArray | None

    def queue(self, state: State, _: Outcome, uses: list[Use], array: Any, out: Any) -> None:
        use_host(state, out, write=True)
        state.backend.download(state, self, uses, array, out)

    def has_read(self, garbage: Outcome) -> None:
        self.suspects = (*self.suspects, garbage)

    def _outcome(self) -> BaseException | None:
        if self.out is not None:
            self.value = self.out
        elif isinstance(self.value, Later):
            self.value = self.value.staged.copy()
        if self.suspects and self._error is None:
            self._take_over(spoilage.error_among(self.suspects, self.since))
        self.suspects = ()
        return Launch._outcome(self)


@overload
def upload(
    host: SupportsDLPack | Sequence[complex] | complex, out: Array | None = None
) -> Launch[Array]: ...
@overload
def upload(host: object, out: object = None) -> Launch[Any]: ...
def upload(host: Any, out: Any = None) -> Launch[Any]:
    """Copy host data to a new device array, or into `out`, in the task's stream order.

    `host` is a NumPy array in any layout or byte order, a list of numbers, an array with DLPack,
    or nested dicts, lists, tuples and dataclasses of those. Up to 1 MiB is copied at once. A
    larger NumPy array may be read-only until the launch is done, also if an await is cancelled, and
    so may the task's views of it. ::

        x = await aiogpu.upload(np.load("signal.npy", mmap_mode="r"))
    """
    refuse_in_a_graph("upload()")
    state = current_state()
    source = host
    if type(host) is not np.ndarray or not (out is None or type(out) is state.backend.xp.ndarray):
        if nested.is_special("upload", state, host, out):
            return nested.transfer("upload", _PLAIN, state, host, out)
        source = as_host_array(host, out, state.backend.xp.ndarray)
    elif out is None:
        check_supported(source.dtype, "upload")
    uses = [] if out is None else _uses(state, "upload", out, source)
    memory = state.runtime.host
    behind = memory.parts is not None and is_in_use(memory) and is_due(memory, source)
    is_slow = behind or (source.nbytes > SMALL and not _is_quick(state, source, out))
    if is_slow and (held := upload_later(state, uses, host, source, out, behind)):
        return held
    queued: Launch[Any] = Launch("upload", state)
    state.launch(queued, "transfer", state.backend.upload, uses, source, out, True)
    return queued


@overload
def download(array: SupportsDLPack, out: HostArray | None = None) -> Launch[HostArray]: ...
@overload
def download(array: object, out: object = None) -> Launch[Any]: ...
def download(array: Any, out: Any = None) -> Launch[Any]:
    """Copy a device array to a new NumPy array, or into `out`, in the task's stream order.

    It also takes arrays with DLPack, and keeps the structure of nested containers. `out` belongs
    to the transfer until the launch is done, also if an await of it is cancelled. ::

        result = await aiogpu.download(xp.abs(x))
    """
    refuse_in_a_graph("download()")
    state = current_state()
    array_type = state.backend.xp.ndarray
    if type(array) is not array_type or not (out is None or type(out) is np.ndarray):
        if nested.is_special("download", state, array, out):
            return nested.transfer("download", _PLAIN, state, array, out)
        check_download(array, out, array_type)
    uses = _uses(state, "download", array, out)
    queued = _Download("download", state)
    queued.suspects, queued.since, queued.out = (), Clock.now, out
    sources = hazards.in_the_way(uses)
    for source in sources:
        if source.failure is not None:
            queued.suspects = spoilage.suspects(sources)
            break
    if out is None:
        state.launch(queued, "transfer", state.backend.download, uses, array, None)
    elif not _download_at_once(state, queued, uses, sources, array):
        if (target := host_arrays.writable_view(out)) is None:
            raise ValueError("download(out=) cannot write to a read-only array: leave out `out`")
        state.launch(queued, "transfer", queued.queue, uses, array, target)
    return queued


def _download_at_once(
    state: TaskState, queued: _Download, uses: list[Use], sources: list[Segment], array: Any
) -> bool:
    """A small copy on an idle stream ends sooner than we could arrange to finish it later."""
    out: Any = queued.out
    if out.nbytes > _BRIEF or state.backend.name != "cuda" or not out.flags.writeable:
        return False
    last, poller = state.own_work(), state.driver.poller
    if last and last.pending() and not poller.spin_until_done(last):
        return False
    if state.waits or any(map(Segment.pending, sources)) or is_in_use(state.runtime.host):
        return False
    state.launch(queued, "transfer", state.backend.download, uses, array, None)
    if isinstance(queued.value, Later) and queued.event.spin_until_done():
        out[...], queued.value = queued.value.staged, out
        return True
    return queued._error is not None  # else it is queued again, in the usual way


@overload
def copy(array: SupportsDLPack, out: Array | None = None) -> Launch[Array]: ...
@overload
def copy(array: object, out: object = None) -> Launch[Any]: ...
def copy(array: Any, out: Any = None) -> Launch[Any]:
    """Copy an array of any device to a new one on the task's device, or into `out` there.

    It also takes arrays with DLPack, and keeps the structure of nested containers. Cancelling an
    await does not stop the copy. ::

        with aiogpu.device(1):
            y = await aiogpu.copy(x)
    """
    state = current_state()
    if nested.is_special("copy", state, array, out):
        return nested.transfer("copy", _PLAIN, state, array, out)
    arrays = (array,) if out is None else (array, out)
    for value in arrays:
        if not issubclass(type(value), state.backend.xp.ndarray):
            raise TypeError(
                f"copy() takes device arrays, not a {type_name(value)}: "
                "use upload() or download() for host data"
            )
    kinds, addresses, blocks = state.backend.describe(arrays)
    if out is not None:
        check_device(state, Layout(*kinds[1]), "copy")
        check_out(Layout(*kinds[0]), Layout(*kinds[1]), "copy")
        if array.dtype != out.dtype and not (array.dtype.isnative and out.dtype.isnative):
            raise TypeError("copy(out=) cannot swap a record's bytes: upload() does that")
    footprints = [whole(position, kind, position == 1) for position, kind in enumerate(kinds)]
    queued: Launch[Any] = Launch("copy", state)
    uses = uses_of(footprints, addresses, blocks)
    state.launch(queued, "transfer", state.backend.copy, uses, array, out)
    return queued


_PLAIN: dict[str, nested.Transfer] = {"upload": upload, "download": download, "copy": copy}


def empty_pinned(shape: int | Iterable[int], dtype: DTypeLike = float) -> HostArray:
    """An uninitialised NumPy array that the device copies to and from at full speed.

    Making one is slow, so keep it for many transfers. ::

        buffer = aiogpu.empty_pinned(x.shape, x.dtype)
        await aiogpu.download(x, out=buffer)
    """
    sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if any(size < 0 for size in sizes):
        raise ValueError(f"empty_pinned() needs sizes of 0 or more, not {sizes}")
    check_supported(np.dtype(dtype), "empty_pinned")
    return runtime().backend.empty_pinned(sizes, np.dtype(dtype))


def _uses(state: TaskState, call: str, array: Any, host: Any) -> list[Use]:
    """Check that an upload's or a download's two sides match, and say what it uses."""
    up = call == "upload"
    (kind,), addresses, blocks = state.backend.describe((array,))
    if kind[3] != state.place.device:
        check_device(state, Layout(*kind), call)
    if host is not None:
        may_be_broadcast = 0 in (kind[2] if up else host.strides)
        if may_be_broadcast or host.shape != kind[1] or host.dtype != kind[0]:
            check_out(host if up else Layout(*kind), Layout(*kind) if up else host, call)
    if array.nbytes == blocks[0].size:
        return [(blocks[0], None, up)]
    return uses_of([whole(0, kind, up)], addresses, blocks)


def _is_quick(state: TaskState, host: HostArray, out: Any) -> bool:
    """Whether the loop had better copy it itself. The device reads pinned memory sooner still."""
    dtype, order = upload_layout(host, out)
    return is_medium(host.T if order == "F" else host, dtype) and not state.backend.is_pinned(host)
