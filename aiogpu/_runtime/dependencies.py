"""Orders kernels and transfers of different tasks that use the same elements."""

import threading
from collections import OrderedDict, deque

from aiogpu._runtime.backend import Event, Step, Stream
from aiogpu._runtime.footprints import Entries, Entry, Uses

_FEW = 64  # entries that are never worth pruning


class Log:
    """One stream's latest launch for each entry of one allocation."""

    __slots__ = ("events", "_entries")

    def __init__(self) -> None:
        self.events: OrderedDict[Entry, Event] = OrderedDict()  # the oldest first
        self._entries = Entries()

    def add(self, entry: Entry, event: Event) -> None:
        if entry not in self.events:
            self._entries.add(entry)
        self.events[entry] = event
        self.events.move_to_end(entry)

    def drop_finished(self) -> None:
        events = self.events
        while events and not events[oldest := next(iter(events))].pending():
            del events[oldest]
            self._entries.remove(oldest)

    def latest_in_the_way(self, entry: Entry) -> Event | None:
        if (others := self._entries.overlapping(entry)) is None:
            return next(reversed(self.events.values()))
        return max(map(self.events.__getitem__, others), key=lambda e: e.seq, default=None)


class Dependencies:
    """Call `order` before queueing a launch, and `note` after."""

    def __init__(self) -> None:
        # For each allocation, the reads of each stream and the writes of each stream.
        self._uses: dict[object, tuple[dict[Stream, Log], dict[Stream, Log]]] = {}
        self._until_pruning = _FEW  # launches
        # Launches are filed only when another stream needs them, so a lone task pays little.
        self._unfiled: deque[tuple[Event, Uses]] = deque()
        self._latest: dict[Stream, Event] = {}  # of those that are filed
        self._alone: Stream | None = None  # the stream that has no other to look out for
        self._lock = threading.Lock()

    def order(self, state: Step, uses: Uses) -> None:
        """Make the state wait for other streams' launches that are in the way."""
        stream = state.stream or state.claim()
        if stream is self._alone:
            return
        with self._lock:
            self._file()
            footprints, pointers, allocations = uses
            for footprint in footprints:
                if logs := self._uses.get(allocations[footprint.position]):
                    for streams in logs[not footprint.write :]:
                        if len(streams) > (stream in streams):
                            _wait_for(streams, state, (footprint, pointers[footprint.position]))
            self._alone = stream if self._others_are_finished(stream) else None

    def note(self, event: Event, uses: Uses) -> None:
        unfiled = self._unfiled
        unfiled.append((event, uses))
        if len(unfiled) % _FEW == 0:
            with self._lock:
                if len(unfiled) > _FEW // 2:
                    unfiled[-_FEW // 2][0].pending()  # brings the stream's `reached` up to date
                while unfiled and unfiled[0][0].seq <= unfiled[0][0].stream.reached:
                    unfiled.popleft()

    def _file(self) -> None:
        while self._unfiled:
            event, (footprints, pointers, allocations) = self._unfiled.popleft()
            stream = event.stream
            if event.seq <= stream.reached:
                continue
            self._latest[stream] = event
            for footprint in footprints:
                allocation = allocations[footprint.position]
                logs = self._uses.get(allocation) or self._uses.setdefault(allocation, ({}, {}))
                streams = logs[footprint.write]
                log = streams.get(stream) or streams.setdefault(stream, Log())
                log.add((footprint, pointers[footprint.position]), event)
            self._until_pruning -= 1
        if self._until_pruning < 0:
            self._prune()

    def _prune(self) -> None:
        """By launches, not allocations: addresses are reused, and their logs would only grow."""
        self._until_pruning = 4 * _FEW
        for allocation, logs in list(self._uses.items()):
            for streams in logs:
                for stream, log in list(streams.items()):
                    log.drop_finished()
                    self._until_pruning += len(log.events)
                    if not log.events:
                        del streams[stream]
            if not any(logs):
                del self._uses[allocation]

    def _others_are_finished(self, stream: Stream) -> bool:
        ours = self._latest.pop(stream, None)
        while self._latest:
            other = next(iter(self._latest))
            if self._latest[other].seq > other.reached:
                break
            del self._latest[other]
        finished = not self._latest
        if ours:
            self._latest[stream] = ours
        return finished


def _wait_for(streams: dict[Stream, Log], state: Step, entry: Entry) -> None:
    for stream, log in list(streams.items()):
        if stream is not state.stream:
            log.drop_finished()
            if not log.events:
                del streams[stream]
            elif event := log.latest_in_the_way(entry):
                state.acquire((event,))
