"""A task's or a thread's side of the device: its stream, and what that stream must wait for."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

from aiogpu._runtime import hazards, spoilage, watchers
from aiogpu._runtime.blocks import Owner, Segment, Use, failures_about
from aiogpu._runtime.capture import Capture
from aiogpu._runtime.failures import Clock, Failures, Outcome
from aiogpu._runtime.hazards import read_again
from aiogpu._runtime.observers import Kind, observers
from aiogpu._runtime.placement import Placement
from aiogpu._runtime.places import in_generators
from aiogpu._runtime.pool import Pools
from aiogpu._runtime.streams import Event, Events, Stream, merge, poll
from aiogpu._runtime.unseen import UNSEEN

T = TypeVar("T")

_APART = SimpleNamespace(run=None)  # as `open_launch`, it sends the next operation to `prepare`
_MOST_STRANDS = 8


class State(Placement):
    """Puts operations on a stream, in the order that the tracker asks for.

    Plain array code brackets each operation with `begin` and `end`. `launch` gives a piece of
    work an event of its own. Operations in between share the event of a segment, which is closed
    by a launch, by waking another task, and at the end of the step.
    """

    __slots__ = (
        "failures",
        "capture",
        "open_launch",
        "latest_launch",
        "strands",
        "last",
        "due",
        "blocked",
        "contenders",
        "closes_each_operation",
        "has_told",
    )

    def __init__(self, pools: Pools, capture: Capture | None = None) -> None:
        Placement.__init__(self, pools)
        self.failures = Failures()
        self.capture = capture  # if its work goes into a graph
        # The kernel that ends the open segment. More kernels may join it, but nothing else.
        self.open_launch: Any = None
        self.latest_launch: Segment | None = None
        self.strands: tuple[Segment, ...] = ()  # all that are open, the clean one first, if several
        self.last: Event | None = None  # the end of its own work, but for open segments
        # Waits that the tracker counts as made. Ctrl-C or a signal handler may come first.
        self.due: list[Event] = []
        self.blocked = False  # whether it is waiting for another thread's operation
        self.contenders: tuple[threading.Lock, ...] = ()  # threads that wait for its operation
        self.closes_each_operation = False
        self.has_told = False  # whether watchers know already what its present launch does

    def prepare(self) -> Segment:
        """Put this thread on the state's stream, and return the open segment."""
        if self.open_launch is not None:
            if self.open_launch is not _APART:
                self.close()
            elif not self.depth:
                self._rejoin()
        if self.due:
            self._catch_up()
        runtime = self.runtime
        if runtime.active is not self or (
            self.several_devices and self.backend.current_device() != self.place.device
        ):
            self.enter()
            stream = self.stream
            if stream is None or self.waits or self.sharing:
                stream = self.claim()
            stream.activate()
            # While a generator has a scope open, the place depends on who makes each call.
            runtime.active = None if in_generators else self
        segment = self.segment
        if segment is None:
            segment = self.segment = Segment(self.stream, self)  # type: ignore[arg-type]
            if observers.tracer is not None:
                observers.tracer.working(self, segment.stream)
        return segment

    def begin(self, uses: Sequence[Use]) -> Stream:
        """Begin an operation: its stream now waits for all that conflicts with `uses`.

        Queue the work and call `end`. Other threads that use the same memory wait in between,
        so run no code of the user's there. Operations may nest.
        """
        segment = self.segment
        if (
            segment is None
            or self.runtime.active is not self
            or self.several_devices
            or self.open_launch is not None
            or self.due
        ):
            segment = self.prepare()
        self.depth += 1  # before the marks are read: another thread clears one, then reads this
        for block, region, write in uses:
            if block.mark is not segment or (write and block.writer is not segment):
                if not (write or region or self.user_streams) and read_again(block, segment):
                    continue
                try:
                    self.order(segment, uses)
                except BaseException:
                    self.end()
                    raise
                break
        return segment.stream

    def join(self, uses: Sequence[Use]) -> bool:
        """Begin an operation of the open launch's segment, if it needs no ordering at all."""
        segment = self.segment
        self.depth += 1  # before the marks are read, as in `begin`
        if self.runtime.active is self and not self.due:
            for block, _, write in uses:
                if block.mark is not segment or (write and block.writer is not segment):
                    break
            else:
                return True
        self.end()
        return False

    def end(self) -> None:
        self.depth -= 1
        if not self.depth:
            if self.closes_each_operation:
                self.close()
            while self.contenders:
                self._give_way()

    def expose(self, uses: Sequence[Use]) -> Stream:
        """Order memory that code beyond our sight may use at any time until the step ends."""
        if watchers.exist:
            watchers.vouch_for(uses)  # MPI may well put all ranks' sum there
            uses = watchers.partly(uses)
        stream = self.begin(uses if self.depth else ())
        try:
            if self.depth == 1:
                exposure = self.exposure = self.exposure or Segment(stream, self)
                self.order(exposure, (*uses, UNSEEN) if self.lent else uses)
        finally:
            self.end()
        return stream

    def lend(self) -> None:
        """Another library has the stream, so each step from now on counts as unseen work."""
        self.lent = True
        self.expose(())

    def order(
        self, segment: Segment, uses: Sequence[Use], later: list[Event] | None = None
    ) -> None:
        """Note `uses` under a segment, and wait for what they follow, or add that to `later`."""
        if watchers.exist and not self.has_told and self.depth < 2:  # an outer one has told
            watchers.tell(uses)
        if self.capture is not None:
            uses = self.capture.shadows(uses)
        elif self.user_streams and segment.stream.takes_into_graph(uses):
            return
        if failures_about and segment is self.segment:
            segment = self._set_apart(segment, uses)
        waits = self.due if later is None else later
        try:
            with hazards.lock:
                hazards.order(segment, uses, waits)
        except hazards.Busy as busy:
            owner: Owner | None = busy.owner
            while owner is not None:
                self._catch_up()  # the uses noted so far count at once
                owner = self._order_after(owner, segment, uses, waits)
        if self.due:
            self._catch_up()

    def launch(self, outcome: Outcome, kind: Kind, queue: Callable[..., None], *args: Any) -> None:
        """Call `queue(self, outcome, *args)`, and give the outcome an event after its work."""
        if self.segment is not None:
            self.close()
        exposed = self.exposure is not None
        if (tracer := observers.tracer) is not None:
            tracer.launching(self, self.claim(), kind, outcome.name)
        try:
            outcome.segment = self.latest_launch = self.prepare()
            queue(self, outcome, *args)
        finally:
            if tracer is not None:
                tracer.launched()
            if (stream := self.stream) is not None:
                event = outcome.event = self._record(stream, not (exposed or self.lent))
                stream.note_launch(event.seq, outcome.name)
        if stream is None:  # the function ended by leaving a scope
            outcome.event = self._record(self.claim(), not (exposed or self.lent))

    def launch_told(self, outcome: Outcome, kind: Kind, queue: Any, *args: Any) -> None:
        """The same, for work whose effect on a grid's fields the caller has seen to."""
        self.has_told = True
        try:
            self.launch(outcome, kind, queue, *args)
        finally:
            self.has_told = False

    def read_back(self, uses: Sequence[Use], read: Callable[[], T]) -> T:
        """Make a blocking read. It raises the error of a launch that failed to write its memory."""
        suspected, since = spoilage.suspects(hazards.in_the_way(uses)), Clock.now
        value = read()
        if suspected and not self.depth:
            if self.stream is not None:
                self.stream.busy()  # which reads the reports of kernels that have finished
            self.close()
            if error := spoilage.error_among(suspected, since):
                raise error
        return value

    def close(self, exposure: bool = False) -> None:
        """Record the event of the open segment, and on request that of the exposure."""
        if self.segment is not None or (exposure and self.exposure is not None):
            if observers.tracer is not None:
                observers.tracer.worked()
            self._record(self.stream or self.claim(), exposure)

    def own_work(self) -> Event | None:
        """The point after the state's own work.

        What it has only inherited is left out: a task that passes items along must not stall on
        the device before it returns.
        """
        if self.segment is not None:
            self.close()
        if self.segment is not None or self.exposure is not None:
            stream = self.stream or self.claim()
            return stream.record() if stream.busy() else self.last
        return self.last

    def frontier(self) -> Events:
        """The unfinished work of this state, and what its next work will wait for."""
        if self.waits:
            self.waits = tuple([event for event in self.waits if event.pending()])
        event = self.own_work()
        return merge(self.waits, (event,)) if event and event.pending() else self.waits

    def hand_over(self) -> Events:
        """The frontier, for one who takes it over: the task need not reach it before it returns."""
        self.close(exposure=True)
        events = self.frontier()
        self.acquire(events)
        self.last = None
        return events

    def everything(self) -> Event:
        """The point after all that the state has queued or is to wait for."""
        if self.waits and len(events := self.frontier()) == 1:
            return events[0]  # tasks that only wait must not use up the streams
        self.close()
        return self.claim().record()

    def _set_apart(self, segment: Segment, uses: Sequence[Use]) -> Segment:
        """Note an operation on garbage under a segment with its mark, so that others stay good.

        These strands of a step share one event. A launch counts as one operation.
        """
        if self.depth != 1 or segment is self.latest_launch or self.open_launch is _APART:
            return segment
        if not (marks := hazards.marks_inherited(segment.stream, uses)):
            return segment
        strands = self.strands or (segment,)
        for strand in strands:
            if strand.stream is segment.stream and marks.count(strand.failure) == len(marks):
                break
        else:
            strands += (strand := Segment(segment.stream, self),)
        self.segment, self.strands, self.open_launch = strand, strands, _APART
        return strand

    def _rejoin(self) -> None:
        clean = self.strands[0]
        if clean.stream is self.stream and len(self.strands) < _MOST_STRANDS:
            self.segment, self.open_launch = clean, None
        else:
            self.close()

    def _catch_up(self) -> None:
        for event in self.due:
            self.wait(event)
        self.due.clear()

    def _record(self, stream: Stream, exposure: bool) -> Event:
        """A signal handler or a finalizer may run meanwhile, and must not join the segment."""
        if self.due:
            self._catch_up()
        # An operation under way has more to queue.
        if (segment := None if self.depth else self.segment) is not None:
            strands, self.strands = self.strands, ()
            self.segment = self.open_launch = None
        event = self.last = stream.record()
        if segment is not None:
            segment.event, segment.owner = event, None
            for strand in strands:
                strand.event, strand.owner = event, None
        if exposure and (segment := self.exposure) is not None:
            segment.event = event
            segment.owner = self.exposure = None
        return event

    def _leave_stream(self, stream: Stream) -> None:
        if observers.tracer is not None:
            observers.tracer.worked()
        self.waits = merge(self.waits, (self._record(stream, True),))

    def _enter_stream(self, stream: Stream) -> None:
        if self.segment is not None:  # CuPy changed the device in the middle of an operation
            self.segment.stream = stream

    def _order_after(
        self, other: Owner, segment: Segment, uses: Sequence[Use], waits: list[Event]
    ) -> Owner | None:
        """Let another thread queue its operation, and try again. Returns the next in the way."""
        turn = threading.Lock()
        with turn:
            with hazards.lock:
                other.contenders += (turn,)
                self.blocked = True
            try:
                poll(lambda: other.depth and not other.blocked)
                with hazards.lock:
                    self.blocked = False
                    hazards.order(segment, uses, waits)
            except hazards.Busy as busy:
                return busy.owner
            finally:
                self.blocked = False
        return None

    def _give_way(self) -> None:
        """Or a thread that uses an array without a pause would starve the others."""
        with hazards.lock:
            contenders, self.contenders = self.contenders, ()
        for turn in contenders:
            with turn:
                pass
