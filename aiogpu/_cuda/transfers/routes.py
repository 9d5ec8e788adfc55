"""Copies between host and device. Each takes the first of three routes that fits.

1. An array of up to a few MiB goes through a pinned buffer, which the loop fills or empties.
2. Pinned memory in the right layout is copied by the stream itself.
3. Anything else is work for threads.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from aiogpu._compiler.ir import HostArray
from aiogpu._cuda.cupy.arrays import add_uses, data_of
from aiogpu._cuda.cupy.scopes import on_device
from aiogpu._cuda.deferring import defer, queueing, would_block
from aiogpu._cuda.host_work import ThreadWork, conflicts, unfinished
from aiogpu._cuda.streams import CudaStream
from aiogpu._cuda.transfers import pieces
from aiogpu._cuda.transfers.copiers import Copiers
from aiogpu._cuda.transfers.pieces import queue_copy
from aiogpu._cuda.transfers.pinned import Lease, PinnedPool, is_pinned
from aiogpu._runtime.backend import SMALL, Caller, is_medium
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.layouts import (
    address_of,
    bytes_of_fields,
    has_gaps,
    has_the_same_bytes,
    upload_layout,
)
from aiogpu._runtime.observers import observers
from aiogpu._runtime.streams import Event, poll

STAGING_LIMIT = 64 << 20
RESULTS_LIMIT = 1 << 30

_FAILURES = (MemoryError, runtime.CUDARuntimeError)  # of the launch, and not of the call


class Transfers:
    def __init__(self) -> None:
        self.copiers = Copiers()
        self.staging = PinnedPool(STAGING_LIMIT, 4 * SMALL, lambda pages: pages.fill(0))
        # Large downloads are handed out in pinned memory: faulting in fresh pages to copy them
        # to would take longer than the transfer.
        self.results = PinnedPool(RESULTS_LIMIT, 16 << 20, self.copiers.touch)

    def upload(
        self, state: Caller, outcome: Outcome, uses: list[Use], host: HostArray, out: Any, now: bool
    ) -> None:
        stream: Any = outcome.segment.stream
        is_plain = out is not None and _is_dense(out)
        dtype, order = (out.dtype, "C") if is_plain else upload_layout(host, out)
        source = host.T if order == "F" else host
        keep: Any
        if not (nbytes := host.size * dtype.itemsize):
            keep, pointer = None, 0
        elif now and host.nbytes <= SMALL and (keep := self._stage(stream, nbytes)):
            pointer = keep.address
            keep.view(source.shape, dtype)[...] = source
        elif now and is_medium(source, dtype) and (keep := self._stage(stream, nbytes)):
            pointer = None  # it is staged as it goes
        elif not now and _is_direct(stream, source, dtype, write=False):
            keep, pointer = source, address_of(source)
        else:
            self._upload_by_threads(
                state, outcome, uses, source.copy() if now else source, out, (dtype, order)
            )
            return

        state.begin(uses)
        try:
            array = outcome.value = (
                cupy.ndarray(host.shape, dtype, None, None, order) if out is None else out
            )
            is_dense = (
                out is None or is_plain or _is_dense(target := out.T if order == "F" else out)
            )
            landing = array if is_dense else cupy.empty(target.shape, dtype)
            if pointer is None:
                pieces.upload(stream, data_of(landing).ptr, keep, source)
            else:
                queue_copy(stream, data_of(landing).ptr, pointer, nbytes)
            if not is_dense:
                _assign(target, landing)
        except _FAILURES as error:
            outcome.fail(error)
        finally:
            stream.reclaimer.hold(outcome.segment, keep)
            state.end()

    def download(
        self, state: Caller, outcome: Outcome, uses: list[Use], array: Any, out: HostArray | None
    ) -> None:
        stream: Any = outcome.segment.stream
        outcome.value = out
        if stream.context.unqueued and would_block(stream, uses):  # as behind a compilation
            with _failing(outcome):
                copy = cupy.empty(array.shape, array.dtype)
                add_uses(uses, (copy,), True)
                defer(state, outcome, uses, queueing(lambda _: _assign(copy, array), array))
                self._download_by_threads(stream, outcome, copy, out)
            return
        state.begin(uses)
        try:
            self._download(stream, outcome, array, out)
        except _FAILURES as error:
            outcome.fail(error)
        finally:
            state.end()

    def copy(self, state: Caller, outcome: Outcome, uses: list[Use], array: Any, out: Any) -> None:
        device = data_of(array).device_id
        with _failing(outcome):
            if not array.size or device == state.place.device:
                outcome.value = cupy.empty(array.shape, array.dtype) if out is None else out
                _assign(outcome.value, array)
                return
            with on_device(device):
                array = array if array._c_contiguous else _dense_copy(array)
            landing = cupy.empty(array.shape, array.dtype)
            add_uses(uses, (array,), False)
            stream: Any = state.begin(uses)
            try:
                queue_copy(stream, data_of(landing).ptr, data_of(array).ptr, array.nbytes)
                if out is not None:
                    _assign(out, landing)
                outcome.value = landing if out is None else out
            finally:
                state.end()

    def fixed(
        self, uses: list[Use], array: Any, host: HostArray, up: bool
    ) -> Callable[[Caller, Outcome], None]:
        """Takes the second route, with no checks at each launch."""
        ends = data_of(array).ptr, address_of(host)
        (target, source), nbytes = ends if up else ends[::-1], host.nbytes

        def queue(state: Caller, outcome: Outcome) -> None:
            outcome.segment = state.prepare()  # an earlier part of the launch may be deferred
            stream: Any = outcome.segment.stream
            if not up and would_block(stream, uses):
                return self.download(state, outcome, list(uses), array, host)
            state.begin(uses)
            try:
                queue_copy(stream, target, source, nbytes)
                stream.reclaimer.hold(outcome.segment, host)
            except _FAILURES as error:
                outcome.fail(error)
            finally:
                state.end()

        return queue

    def close(self) -> None:
        self.copiers.close()
        self.staging.close()
        self.results.close()

    def _stage(self, stream: CudaStream, nbytes: int) -> Lease | None:
        if lease := self.staging.lease(nbytes, grow=False):
            return lease
        stream.reclaimer.let_go()
        return self.staging.lease(nbytes, grow=True)

    def _upload_by_threads(
        self,
        state: Caller,
        outcome: Outcome,
        uses: list[Use],
        source: HostArray,
        out: Any,
        layout: tuple[np.dtype[Any], str],
    ) -> None:
        dtype, order = layout
        stream: Any = state.prepare().stream
        target = out if out is None or order == "C" else out.T
        # The threads' streams cannot write to `out` while earlier work may be using it.
        idle = target is not None and _is_dense(target) and not stream.busy()
        # Only the device writes to pinned memory behind the host's back.
        written = stream.record() if is_pinned(source) else None
        earlier = stream.host_progress if conflicts(stream.host_progress, source, False) else {}
        outcome.value = out

        def copy(twin: CudaStream, waits: list[Event]) -> Event | None:
            poll(lambda: (written and written.pending()) or unfinished(earlier))
            in_place = idle and not any(event.pending() for event in waits)
            landing = target if in_place else cupy.empty(source.shape, dtype)
            self.copiers.upload(source, landing)
            if target is None:
                outcome.value = landing.T if order == "F" else landing
            if target is None or in_place:
                return None
            return queueing(lambda _: _assign(target, landing), (target, landing))(twin, waits)

        work = ThreadWork(outcome)
        work.host = source
        defer(state, outcome, uses, copy, work)

    def _download(
        self, stream: CudaStream, outcome: Outcome, array: Any, out: HostArray | None
    ) -> None:
        target = out
        if target is not None and target.flags.fnc:
            array, target = array.T, target.T
        shape, dtype, nbytes = array.shape, array.dtype, array.nbytes
        if not nbytes:
            outcome.value = np.empty(shape, dtype) if out is None else out
            return
        source = array if array._c_contiguous else _dense_copy(array)

        if target is None and nbytes > SMALL:
            stream.reclaimer.let_go()
            direct = outcome.value = self.results.take(shape, dtype, grow=False)
        else:
            direct = (
                target if target is not None and _is_direct(stream, target, dtype, True) else None
            )
        if direct is not None:
            queue_copy(stream, address_of(direct), data_of(source).ptr, nbytes)
            stream.reclaimer.hold(outcome.segment, direct)
        elif target is None and nbytes <= SMALL and (lease := self._stage(stream, nbytes)):
            queue_copy(stream, lease.address, data_of(source).ptr, nbytes)
            outcome.value, lease.staged = lease, lease.view(shape, dtype)
            stream.reclaimer.hold(outcome.segment, lease)
        elif (
            target is not None
            and (target.nbytes <= SMALL or is_medium(target, dtype))
            and (lease := self._stage(stream, nbytes))
        ):
            pieces.download(stream, target, lease, data_of(source).ptr, dtype)
        else:
            try:
                # Later work may change the array before the threads get to it.
                snapshot = _dense_copy(source) if source is array else source
            except MemoryError:
                observers.about_to_block()
                self._download_by_threads(stream, outcome, source, target).join()
            else:
                self._download_by_threads(stream, outcome, snapshot, target)

    def _download_by_threads(
        self, stream: CudaStream, outcome: Outcome, source: Any, target: HostArray | None
    ) -> ThreadWork:
        written = stream.record()

        def copy() -> None:
            written.block()
            stream.context.backend.check()
            into = target
            if into is None and source.nbytes > SMALL:
                outcome.value = pinned = self.results.take(source.shape, source.dtype, grow=True)
                if pinned is not None:
                    return self.copiers.download_to_pinned(source, pinned)
            if into is None:
                into = outcome.value = np.empty(source.shape, source.dtype)
            return self.copiers.download(source, into)

        work = ThreadWork(outcome).of(copy)
        work.host, work.writes_host = target, True
        stream.add_host_work(work)
        return work


@contextlib.contextmanager
def _failing(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        outcome.fail(error)


def _is_dense(array: Any) -> bool:
    """Whether a plain copy of bytes fills it, and touches nothing else."""
    return array._c_contiguous and not has_gaps(array.dtype)


def _assign(target: Any, source: Any) -> None:
    """CuPy's kernels refuse many kinds of record, but take their bytes."""
    if not source.dtype.names:
        cupy.copyto(target, source)
    elif source.dtype == target.dtype and not has_gaps(target.dtype):
        cupy.copyto(target.view(raw := f"V{source.itemsize}"), source.view(raw))
    else:
        places = zip(bytes_of_fields(target.dtype), bytes_of_fields(source.dtype), strict=True)
        into, given = target[..., None].view("B"), source[..., None].view("B")
        if cupy.may_share_memory(into, given):  # or one field could overwrite the next one's source
            given = given.copy()
        for ours, theirs in places:
            into[..., ours.start : ours.stop] = given[..., theirs.start : theirs.stop]


def _dense_copy(array: Any) -> Any:
    _assign(copy := cupy.empty(array.shape, array.dtype), array)
    return copy


def _is_direct(stream: CudaStream, host: HostArray, dtype: np.dtype[Any], write: bool) -> bool:
    """Whether the stream itself can copy to or from this memory."""
    is_plain = has_the_same_bytes(host, dtype)
    return is_plain and is_pinned(host) and not conflicts(stream.host_progress, host, write)
