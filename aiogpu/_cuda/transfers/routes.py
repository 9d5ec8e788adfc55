"""Copies between host and device. Each takes the first of three ways that fits.

1. Pinned memory in the right layout is copied by the stream itself.
2. A small array goes through a pinned buffer, which the loop's thread fills or empties.
3. Anything else is an errand for threads.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np
from cupy.cuda import runtime

from aiogpu._cuda.cupy import guards
from aiogpu._cuda.deferring import defer
from aiogpu._cuda.host_work import Chore, Followup, Progress, conflicts, unfinished
from aiogpu._cuda.transfers.copiers import Copiers
from aiogpu._cuda.transfers.pinned import Lease, PinnedPool, address, is_pinned
from aiogpu._runtime.backend import Event, HostArray, Outcome, current, poll, upload_layout

if TYPE_CHECKING:
    from aiogpu._cuda.streams import CudaStream

SMALL = 1 << 20  # bytes: the loop's thread copies this much in about 0.1 ms
STAGING_LIMIT = 64 << 20
RESULTS_LIMIT = 1 << 30


class Transfers:
    def __init__(self) -> None:
        self.copiers = Copiers()
        self.staging = PinnedPool(STAGING_LIMIT, 4 * SMALL, lambda pages: pages.fill(0))
        # Large downloads are handed out in pinned memory: faulting in fresh pages to copy them
        # to would take longer than the transfer.
        self.results = PinnedPool(RESULTS_LIMIT, 16 << 20, self.copiers.touch)

    def upload(self, stream: CudaStream, outcome: Outcome, host: HostArray, out: Any) -> object:
        """Queue the copy, and return what must live until it is done."""
        dtype, order = upload_layout(host, out)
        source = host.T if order == "F" else host
        pinned = bool(host.size) and is_pinned(host)
        in_the_way = conflicts(stream.errands, host, write=False)
        keep: object
        if not host.size or (pinned and not in_the_way and _is_plain(source)):
            keep, pointer = source, address(source)
        elif not (pinned or in_the_way) and (lease := self._stage(stream, host.nbytes)):
            keep, pointer = lease, lease.address
            lease.view(source.shape, dtype)[...] = source
        else:
            # Only the device writes to pinned memory behind the host's back.
            after = stream.record().block if pinned else _finisher(stream.errands, in_the_way)
            self._upload_by_threads(stream, outcome, source, out, dtype, order, after)
            return None

        array = outcome.value = cupy.empty(host.shape, dtype, order) if out is None else out
        if out is None or (target := out.T if order == "F" else out).flags.c_contiguous:
            _copy(stream, array.data.ptr, pointer, host.nbytes)
        else:
            landing = cupy.empty(target.shape, dtype)
            _copy(stream, landing.data.ptr, pointer, host.nbytes)
            cupy.copyto(target, landing)
        return keep

    def download(
        self, stream: CudaStream, outcome: Outcome, array: Any, out: HostArray | None
    ) -> object:
        """Queue the copy, and return what must live until it is done."""
        target, outcome.value = out, out
        if guards.would_block(array):  # as behind a kernel that is still being compiled
            self._download_later(stream, outcome, array, out)
            return None
        if target is not None and target.flags.fnc:
            array, target = array.T, target.T
        shape, dtype, nbytes = array.shape, array.dtype, array.nbytes
        if not nbytes:
            outcome.value = np.empty(shape, dtype) if out is None else out
            return None
        source = array if array.flags.c_contiguous else array.copy()

        if target is None and nbytes > SMALL:
            stream.reclaimer.let_go()
            direct = outcome.value = self.results.take(shape, dtype, grow=False)
        elif target is not None and _is_plain(target) and is_pinned(target):
            direct = None if conflicts(stream.errands, target, write=True) else target
        else:
            direct = None
        if direct is not None:
            _copy(stream, address(direct), source.data.ptr, nbytes)
        elif lease := self._stage(stream, nbytes):
            if target is None:
                target = outcome.value = np.empty(shape, dtype)
            _copy(stream, lease.address, source.data.ptr, nbytes)
            errand = Followup(stream.record(), lambda: np.copyto(target, lease.view(shape, dtype)))
            errand.host, errand.writes_host = out, True
            stream.add_errand(errand)
        else:
            self._download_by_threads(stream, outcome, source, source is array, target)
        return direct

    def copy(self, stream: CudaStream, outcome: Outcome, array: Any, out: Any) -> None:
        state, source = current.state, array
        if array.size and array.device.id != stream.place.device:
            if not array.flags.c_contiguous:
                state.move(stream.place._replace(device=array.device.id))
                try:
                    array = array.copy()
                finally:
                    state.move(stream.place)
            source = cupy.empty(array.shape, array.dtype)
            _copy(stream, source.data.ptr, array.data.ptr, array.nbytes)
            if out is None:
                outcome.value = source
                return
        outcome.value = cupy.empty(array.shape, array.dtype) if out is None else out
        if array.size:
            cupy.copyto(outcome.value, source)

    def close(self) -> None:
        self.copiers.close()
        self.staging.close()
        self.results.close()

    def _stage(self, stream: CudaStream, nbytes: int) -> Lease | None:
        if nbytes > SMALL:
            return None
        stream.reclaimer.let_go(stream)  # the last buffer is the likeliest to be in the cache
        if lease := self.staging.lease(nbytes, grow=False):
            return lease
        stream.reclaimer.let_go()
        return self.staging.lease(nbytes, grow=True)

    def _upload_by_threads(
        self,
        stream: CudaStream,
        outcome: Outcome,
        source: HostArray,
        out: Any,
        dtype: np.dtype[Any],
        order: str,
        wait_for_source: Callable[[], None],
    ) -> None:
        # The thread gets a view that no guard will be put on.
        target = None if out is None else guards.unwatched(out.T if order == "F" else out)
        # The threads' streams cannot write to `out` while earlier work may be using it.
        in_place = target is not None and target.flags.c_contiguous and not stream.busy()
        outcome.value = out

        def copy() -> Event | None:
            wait_for_source()
            runtime.setDevice(stream.place.device)
            landing: Any = target if in_place else cupy.empty(source.shape, dtype)
            self.copiers.upload(source, landing)
            if target is None:
                outcome.value = landing.T if order == "F" else landing
            if target is None or in_place:
                return None
            alias = stream.alias()
            alias.enter()
            try:
                cupy.copyto(target, landing)
            finally:
                alias.leave()
            alias.hold(target, landing)
            return alias.record()

        chore = Chore(outcome, copy)
        chore.host = source
        stream.add_errand(chore, writes_device=out is not None)
        if out is not None and not guards.guard_target(out, chore) and (queued := chore.join()):
            stream.wait(queued)

    def _download_later(
        self, stream: CudaStream, outcome: Outcome, array: Any, out: HostArray | None
    ) -> None:
        source = guards.unwatched(array)
        copy = guards.unwatched(cupy.empty(source.shape, source.dtype))
        defer(stream, outcome, lambda _: cupy.copyto(copy, source), (array,), bool)
        self._download_by_threads(stream, outcome, copy, False, out)

    def _download_by_threads(
        self,
        stream: CudaStream,
        outcome: Outcome,
        source: Any,
        is_users: bool,
        target: HostArray | None,
    ) -> None:
        must_block = False
        if is_users:
            try:
                source = source.copy()  # later work may change the array before the threads get it
            except MemoryError:
                must_block = True
        source = guards.unwatched(source)
        written = stream.record()

        def copy() -> None:
            written.block()
            stream.backend.check()
            runtime.setDevice(stream.place.device)
            into = target
            if into is None and source.nbytes > SMALL:
                outcome.value = pinned = self.results.take(source.shape, source.dtype, grow=True)
                if pinned is not None:
                    return self.copiers.download_to_pinned(source, pinned)
            if into is None:
                into = outcome.value = np.empty(source.shape, source.dtype)
            return self.copiers.download(source, into)

        chore = Chore(outcome, copy)
        chore.host, chore.writes_host = target, True
        stream.add_errand(chore)
        if must_block:
            stream.backend.about_to_block()
            chore.join()


def _is_plain(host: HostArray) -> bool:
    return host.flags.c_contiguous and host.dtype.isnative


def _finisher(errands: Progress, needed: bool) -> Callable[[], None]:
    return lambda: poll(lambda: needed and unfinished(errands))


def _copy(stream: CudaStream, target: int, source: int, nbytes: int) -> None:
    if nbytes:
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream.ptr)
