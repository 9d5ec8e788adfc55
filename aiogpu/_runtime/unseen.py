"""Orders work whose memory we cannot see, such as another library's kernel.

Such work can only use addresses that it has been told. So it counts as writing every block of its
device that has *escaped*: whose address code outside CuPy has taken, or that was never ours.
Nothing here takes time for each escaped block, and a program with no such work pays nothing.

Devices are kept apart, or one rank of a collective would wait for another to finish it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from weakref import WeakSet

from aiogpu._runtime import hazards
from aiogpu._runtime.addresses import FOREIGN
from aiogpu._runtime.blocks import Block, Parts, Segment, Use, conflicts
from aiogpu._runtime.streams import Stream


class _Segments(dict[Stream, list[Segment]]):
    """The latest of each stream. An open one may yet end last, so nothing replaces it."""

    def add(self, new: Segment) -> None:
        kept = [old for old in self.get(new.stream, ()) if old.owner and old is not new]
        self[new.stream] = [*kept, new]

    def unfinished(self, but: Stream) -> Iterator[Segment]:
        for stream, segments in list(self.items()):
            if stream is but:
                continue
            if any(map(Segment.pending, segments)):
                yield from segments
            else:
                del self[stream]

    def forget_closed(self, but: Stream) -> None:
        for stream, segments in list(self.items()):
            if stream is not but and not any(each.owner for each in segments):
                del self[stream]


class _Device:
    def __init__(self) -> None:
        self.escaped: WeakSet[Block] = WeakSet()
        self.new: WeakSet[Block] = WeakSet([FOREIGN])  # escaped since the last unseen work
        self.earlier: list[Segment] = []  # uses of those, from before they reported here
        self.seen = _Segments()  # the uses of escaped blocks that the tracker sees
        self.unseen = _Segments()
        self.settled: Segment | None = None  # unseen work that has nothing new to follow

    def before_unseen_work(self, segment: Segment) -> Iterator[Segment]:
        if segment is self.settled:
            return
        for block in list(self.new) if self.new else ():
            self.earlier += conflicts(block, None, True)
            parts = block.parts = block.parts or Parts()
            parts.follows = partial(_before_a_use, getattr(block, "device_id", None))
            block.mark = None
            self.new.discard(block)
        if self.earlier:
            self.earlier = [each for each in self.earlier if each.pending()]
            yield from self.earlier
        yield from self.seen.unfinished(segment.stream)
        # With no array of CuPy's at stake, libraries that use only their own memory may overlap.
        if self.escaped or _older_arrays:
            yield from self.unseen.unfinished(segment.stream)
            self.earlier = []  # whoever follows this segment now follows all those too
            self.seen.forget_closed(segment.stream)
            self.unseen.forget_closed(segment.stream)
            self.seen.add(segment)
        self.unseen.add(segment)
        self.settled = segment


_devices: defaultdict[int, _Device] = defaultdict(_Device)
_older_arrays = False  # whether the escaped blocks include arrays from before the backend started


def _before_a_use(number: int | None, segment: Segment) -> Iterator[Segment]:
    device = _devices[segment.stream.place.device if number is None else number]
    yield from device.unseen.unfinished(segment.stream)
    device.seen.add(segment)
    if device.settled is not None and device.settled.stream is not segment.stream:
        device.settled = None


_MARKER = Block()
_MARKER.parts = Parts(lambda s: _devices[s.stream.place.device].before_unseen_work(s))

UNSEEN: Use = (_MARKER, None, False)
"""Among an operation's uses, it stands for a write of every escaped block."""


def start(older_arrays: bool) -> None:
    """We cannot know who has the addresses of arrays that are older than the backend."""
    global _older_arrays
    _older_arrays = older_arrays
    _devices.clear()


def escape(block: Block, device: int) -> None:
    with hazards.lock:
        if block not in (known := _devices[device]).escaped:
            known.escaped.add(block)
            known.new.add(block)
            known.settled = None


def within_a_graph(uses: Sequence[Use], escaped: Block) -> Iterator[Use]:
    """The same rule among a graph's branches, where one block stands for all escaped ones."""
    for block, _, _ in uses:
        if block is _MARKER:
            yield escaped, None, True
        elif has_escaped(block):
            yield escaped, None, False


def has_escaped(block: Block) -> bool:
    return block is FOREIGN or any(block in each.escaped for each in list(_devices.values()))
