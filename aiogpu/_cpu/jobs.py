"""How an operation runs: at once, as a queued job, or while its caller waits."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from typing import Any, TypeVar

import numpy as np

from aiogpu._cpu.calls import detached
from aiogpu._cpu.memory import Block, running
from aiogpu._cpu.streams import CpuStream
from aiogpu._runtime import watchers
from aiogpu._runtime.blocks import Segment, failures_about
from aiogpu._runtime.current import current
from aiogpu._runtime.failures import Clock, Failures, Outcome
from aiogpu._runtime.hazards import in_the_way
from aiogpu._runtime.observers import observers
from aiogpu._runtime.spoilage import culprit_among, suspects
from aiogpu._runtime.state import State
from aiogpu._runtime.threads import Untracked

T = TypeVar("T")
Uses = Sequence[tuple[Any, Any, bool]]  # the runtime's, whose blocks are this backend's

BRIEF = 1 << 15
"""Elements that a simple operation gets through in about the time of a trip to a thread."""
NOT_NOW: Any = object()

_UNTRACKED = Untracked()


class PlainFailure(Outcome):
    """Carries a job's error to its task, for plain array code or a launch that nobody has kept."""

    __slots__ = ()

    def __init__(self, name: str, failures: Failures, number: int, segment: Segment | None) -> None:
        self.name, self._failures, self._number = name, failures, number
        self._awaiters, self._error = 0, None
        # Plain code's blocks are spoilt one by one, so the step's others stay good.
        self.segment = segment or Segment(None, None)  # type: ignore[arg-type]
        self.event = self.segment.event  # type: ignore[assignment]

    def _lost(self) -> bool:
        return False


class Job:
    """A queued operation. It belongs to a launch, or else to the failures of its task."""

    __slots__ = (
        "work",
        "args",
        "name",
        "uses",
        "made",
        "context",
        "launch",
        "segment",
        "failures",
        "number",
        "since",
        "suspects",
    )

    launch: weakref.ref[Outcome] | None  # weak, so that its value does not end with the job
    segment: Segment | None  # the launch's

    def __init__(
        self,
        state: State,
        name: str,
        uses: Uses,
        work: Callable[..., object],
        args: tuple[Any, ...],
        made: Sequence[Block],
    ) -> None:
        self.work, self.args, self.uses, self.made = work, args and detached(args), uses, made
        self.context, self.since = _callers_context(), Clock.now
        # No size may come from garbage, since to ask for one is not a read that could raise.
        is_sized_by_values = failures_about and any(block.guessed for block in made)
        self.suspects = suspects(in_the_way(uses)) if is_sized_by_values else None
        if (launch := running.outcome) is not None:
            self.name, self.launch, self.segment = launch.name, weakref.ref(launch), launch.segment
            self.failures, self.number = launch._failures, launch._number
        else:
            self.name, self.launch, self.segment = name, None, None
            self.failures = failures = state.failures
            self.number = failures.launched = failures.launched + 1

    def __call__(self) -> None:
        failure = _problem(self.uses, self.since)
        lacks_values = failure is not None and any(_is_lost(use[0]) for use in self.uses)
        if self.suspects and (culprit := culprit_among(self.suspects, self.since)):
            failure, lacks_values = culprit, True
        self.uses = [use for use in self.uses if use[2]]  # so that `release` can tell
        if failure is not None:
            if lacks_values and self.launch and failure.segment is not self.segment:
                failure = self._fail(failure.see())  # type: ignore[arg-type]
            elif self.launch and (launch := self.launch()):
                launch.has_read(failure)
            self._spoil(failure, lacks_values)
        if lacks_values:
            return
        try:
            self.context.run(self.work, *self.args)
        except BaseException as error:  # also SystemExit, which would end the thread
            self._spoil(self._fail(error), True)

    def _fail(self, error: BaseException) -> Outcome:
        outcome = (
            (self.launch() if self.launch else None)
            or self.failures.unseen.get(self.number)
            or PlainFailure(self.name, self.failures, self.number, self.segment)
        )
        outcome.fail(error)
        return outcome

    def _spoil(self, failure: Outcome, lost: bool) -> None:
        for block in self.made:
            block.failure, block.lost = failure, lost
        for block, _, _ in self.uses:
            if type(block) is Block and not (block.lost or block.borrowed):
                block.failure = failure


def is_idle(state: State) -> bool:
    """Whether brief work on quiet blocks may skip the tracker. It then holds the tracker's lock."""
    if type(state) is Untracked or state.waits or state.due or state.several_devices:
        return False
    stream = state.stream
    return (stream is None or stream.seq == stream.reached) and observers.tracer is None


def is_quiet(state: State, block: Block, write: bool) -> bool:
    """Whether all that a use would have to follow is over. The state is idle."""
    if block.watcher is not None or block.share is not None:
        return False
    if block.failure is not None or (write and running.outcome is not None):
        return False  # the tracker must know what a launch wrote, in case that fails
    if (writer := block.writer) is not None:
        if writer.is_over():
            block.writer = None
        elif writer.owner is not state or writer.failure is not None:
            return False
    parts = block.parts
    others = list(parts.writers.values()) if parts else []
    if write:
        others += block.readers.values() if block.readers else ()
        if parts:
            others += parts.readers.values()
    for other in others:
        if not other.is_over() and (other.owner is not state or other.failure is not None):
            return False
    return True


def try_now(state: State, uses: Uses, work: Callable[[], T], brief: bool) -> T:
    """Do the work on this thread if it follows nothing unfinished, and keeps no loop waiting.

    Otherwise return `NOT_NOW`.
    """
    if type(state) is Untracked:  # within a job, whose work was ordered when it was queued
        return work()
    if not brief and current.runs_a_loop():
        return NOT_NOW  # type: ignore[no-any-return]
    if brief and state.stream is not None:
        state.stream.let_brief_jobs_finish()  # type: ignore[attr-defined]
    watched = [(use[0], use[0].watcher) for use in uses] if watchers.exist else ()
    stream: CpuStream = state.begin(uses)  # type: ignore[assignment]
    try:
        try:
            # The tracker would not hear of a result that is made at once from garbage.
            is_spoilt = state.segment.failure or _problem(uses, Clock.now)  # type: ignore[union-attr]
            if stream.busy() or is_spoilt or not (brief or stream.take(work)):
                for block, watcher in watched:  # which will hear of it again when it is queued
                    block.watcher = watcher
                return NOT_NOW  # type: ignore[no-any-return]
            if brief:
                return work()
        finally:
            state.end()
        return _as_job(stream, work)
    except BaseException:
        stream.give_back(work)
        raise


def queue(
    state: State,
    name: str,
    uses: Uses,
    work: Callable[..., object],
    args: tuple[Any, ...] = (),
    made: Sequence[Block] = (),
    host_bytes: int = 0,
    *,
    brief: bool,
) -> None:
    """Put `work(*args)` on the state's stream. `made` are the blocks of its results.

    `work` itself must hold none of the caller's arrays: see `detached`.
    """
    job = Job(state, name, uses, work, args, made)
    stream: CpuStream = state.prepare().stream  # type: ignore[assignment]
    held = host_bytes
    for block, _, _ in uses:
        if type(block) is Block and stream not in block.counted_by and block.size > 0:
            block.counted_by |= {stream}
            held += block.size
    stream.make_room()
    stream = state.begin([*uses, *[(block, None, True) for block in made]])  # type: ignore[assignment]
    try:
        stream.push(job, held, brief)
        for block in made:
            block.counted_by = frozenset((stream,))
            if block.guessed:
                block.ready = stream.record()
    finally:
        state.end()


def wait_for(state: State, uses: Uses, work: Callable[[], T]) -> T:
    """Do work in its turn, blocking. Its error, or that of what it reads, is raised here."""
    if type(state) is Untracked:
        return work()
    values: list[T] = []
    errors: list[BaseException] = []
    context, since = copy_context(), Clock.now

    def checked() -> T:
        if (failure := _problem(uses, since)) is not None:
            raise failure.see()  # type: ignore[misc]
        return work()

    def job() -> None:
        try:
            values.append(context.run(checked))
        except BaseException as error:
            errors.append(error)

    stream: CpuStream = state.begin(uses)  # type: ignore[assignment]
    try:
        try:
            if not (taken := stream.take(checked)):
                stream.push(job)
                done = stream.record()
        finally:
            state.end()
        if taken:
            return _as_job(stream, checked)
    except BaseException:
        stream.give_back(checked)
        raise
    observers.about_to_block()
    done.block()
    if errors:
        raise errors.pop()
    return values.pop()


def _as_job(stream: CpuStream, work: Callable[[], T]) -> T:
    """Do work on a stream that this thread has taken."""
    # A warning's hook or a signal handler that did array work here would wait for itself.
    own = current.state
    try:
        current.state = _UNTRACKED
        return work()
    finally:
        current.state = own
        stream.give_back(work)


def _problem(uses: Uses, since: int) -> Outcome | None:
    """The failure that has spoilt what an operation reads. Some blocks are the runtime's own."""
    for block, _, write in uses:
        spoilt = getattr(block, "failure", None) and (block.lost or not write)
        if spoilt and (failure := block.problem(since)):
            return failure  # type: ignore[no-any-return]
    return None


def _is_lost(block: object) -> bool:
    return type(block) is Block and block.lost


def _callers_context() -> Context:
    """It holds `np.errstate`. A `catch_warnings` block will be over by the time that a job runs."""
    context = copy_context()
    if warnings.filters:
        action, message, category, module, _ = warnings.filters[0]
        if action == "ignore" and not (message or module) and issubclass(RuntimeWarning, category):
            quiet: Any = {kind: "ignore" for kind, way in np.geterr().items() if way == "warn"}
            context.run(np.seterr, **quiet)
    return context
