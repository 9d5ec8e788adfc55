"""Uploads that read their host array later, since to copy it at once would block the loop."""

import asyncio
from collections.abc import Callable, Generator
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from aiogpu._api import host_arrays, host_views
from aiogpu._api.host_order import is_due, use_host
from aiogpu._api.launch import Launch
from aiogpu._asyncio.poller import Follow
from aiogpu._asyncio.tasks import TaskState
from aiogpu._compiler.ir import HostArray
from aiogpu._errors import AiogpuError
from aiogpu._runtime import spoilage
from aiogpu._runtime.blocks import Block, Use
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.state import State

HELD_UPLOADS: ContextVar[Callable[[Launch[Any]], object] | None]
HELD_UPLOADS = ContextVar("aiogpu.held_uploads", default=None)
"""Who is told of each upload that reads its host array later."""


class _HeldUpload(Launch[Any]):
    """It keeps the array read-only until it has read it."""

    __slots__ = ("hold", "sample", "source")

    hold: host_arrays.ReadOnly
    sample: bytes  # of the array at the call, since other tasks may have older views of it
    source: HostArray | None  # until it has been read

    def __await__(self) -> Generator[Any, None, Any]:
        # Its task cannot change the array now, and other tasks may be filling the array's base.
        self.hold.release(only_larger=True)
        try:
            return (yield from super().__await__())
        except asyncio.CancelledError:
            if (source := self.source) is not None:  # the task goes on, and the upload too
                self.hold.add(filter(host_arrays.can_be_held, host_views.views_in_reach(source)[0]))
            raise
        finally:
            del self  # the traceback holds this frame

    def queue(self, state: State, _: Outcome, uses: list[Use], host: HostArray, out: Any) -> None:
        try:
            use_host(state, host, write=False)
            state.backend.upload(state, self, uses, host, out, False)
        finally:
            let_go = partial(self._let_go, state.runtime.host, host)
            spoilage.check_later(self, state.claim(), let_go)

    def _let_go(self, memory: Block, host: HostArray) -> None:
        has_changed = self.sample and host_arrays.sample(host) != self.sample
        self.hold.release()
        self.source = None
        if has_changed and not is_due(memory, host):
            raise AiogpuError(
                "upload()'s host array was changed through another view while it was read: "
                "await the upload first, or upload a copy"
            )


def upload_later(
    state: TaskState, uses: list[Use], host: Any, source: HostArray, out: Any, is_behind: bool
) -> Launch[Any] | None:
    """None if the task could change it meanwhile. `is_behind` if a download has yet to fill it."""
    arrays, is_safe = _to_hold(host, source)
    if not (is_safe or is_behind):
        return None
    held = _HeldUpload("upload", state)
    held.hold, held.source = host_arrays.ReadOnly(source.nbytes), source
    held.hold.add(arrays)
    held.sample = b"" if is_behind else host_arrays.sample(source)
    state.launch(held, "transfer", held.queue, uses, source, out)
    Follow(state.driver.poller, held.event)
    if listener := HELD_UPLOADS.get():
        listener(held)
    return held


def _to_hold(host: Any, source: HostArray) -> tuple[list[HostArray], bool]:
    """The arrays to make read-only, and whether the task then cannot change `source`."""
    # We cannot stop writes to what NumPy only borrows, such as a bytearray or a tensor.
    if not (isinstance(host, np.ndarray) or source.flags.owndata):
        return [], False
    arrays, is_safe = [host if isinstance(host, np.ndarray) else source], True
    if not (isinstance(host, list | tuple) or host_views.is_awaited_at_once()):
        views, is_safe = host_views.views_in_reach(source)
        arrays += views
        is_safe = is_safe and not host_views.is_filled_meanwhile(source)
    lockable = list(filter(host_arrays.can_be_held, arrays))
    return lockable, is_safe and len(lockable) == len(arrays)
