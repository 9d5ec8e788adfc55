"""Queues device work from a thread, when the loop cannot wait until it is ready to be queued.

To the tracker it is a use like any other, on a stream of its own. Later work on other memory goes
ahead of it. Later work on its memory is either deferred too, or blocks until this is queued.
"""

from collections.abc import Callable, Sequence

from aiogpu._cuda.host_work import ThreadWork
from aiogpu._cuda.streams import CudaStream, Unqueued
from aiogpu._runtime import hazards
from aiogpu._runtime.backend import Caller
from aiogpu._runtime.blocks import Segment, Use
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.marks import Doubt
from aiogpu._runtime.streams import Event


def would_block(stream: CudaStream, uses: Sequence[Use]) -> bool:
    """Whether these uses conflict with work that is not queued yet."""
    return bool(stream.context.unqueued) and any(
        type(earlier.event) is Unqueued and earlier.event.work.running()
        for earlier in hazards.in_the_way(uses)
    )


def defer(
    state: Caller,
    outcome: Outcome,
    uses: Sequence[Use],
    call: Callable[[CudaStream, list[Event]], Event | None],
    work: ThreadWork | None = None,
) -> None:
    """Have the stream's thread make `call`, with the stream and the events that it must follow.

    It returns the end of the device work that it has queued, if any.
    """
    stream: CudaStream = state.prepare().stream  # type: ignore[assignment]
    twin, unqueued = stream.twin(), stream.context.unqueued
    work = work or ThreadWork(outcome)
    outcome.segment = Segment(twin, None, Unqueued(twin, work))
    waits: list[Event] = []
    try:
        state.order(outcome.segment, uses, waits)
    except BaseException:
        work.abandon()
        raise
    unqueued.add(work)
    work.doubt = Doubt(outcome.segment)
    work.then(lambda: unqueued.discard(work))
    stream.add_host_work(work.of(lambda: call(twin, waits)))


def queueing(
    queue: Callable[[CudaStream], object], keep: object, prepare: Callable[[], object] = bool
) -> Callable[[CudaStream, list[Event]], Event]:
    """The usual `call`: `prepare`, then `queue` on the stream. `keep` lives until that is done."""

    def call(stream: CudaStream, waits: list[Event]) -> Event:
        prepare()
        for event in waits:
            stream.wait(event)
        stream.host_progress = {}  # which may include this very call
        stream.enter()
        try:
            queue(stream)
        finally:
            stream.leave()
        return stream.hold(keep)

    return call
