"""The tracker: gives many streams the values of one, by ordering the uses of each block.

A read waits for the last write. A write waits for that too, and for the reads since. Every
operation on either backend comes through `order` before it is queued.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable

from aiogpu._runtime.blocks import (
    Block,
    Failure,
    Latest,
    Owner,
    Parts,
    Segment,
    Usage,
    Use,
    conflicts,
    failures_about,
    unfinished,
)
from aiogpu._runtime.layouts import Region
from aiogpu._runtime.streams import Event, Stream

lock = threading.RLock()
"""Guards every block's usage. Nothing blocks while it is held."""

_PRUNE_EVERY = 256  # readers of one block. Users' own streams come and go without bound


class Busy(Exception):
    """Another thread has ordered a conflicting operation, and has yet to queue it."""

    def __init__(self, owner: Owner) -> None:
        self.owner = owner


def order(segment: Segment, uses: Iterable[Use], waits: list[Event]) -> None:
    """Note an operation's uses under `segment`, and add the events that it must wait for."""
    stream = segment.stream
    for block, region, write in uses:
        writer, readers = block.writer, block.readers
        if readers and not (write or region) and read_again(block, segment):
            continue
        # A block has no mark while it is being ordered, which keeps `read_again` off it.
        mark, block.mark = block.mark, None
        if writer is not None and writer is not segment:
            if writer.stream is not stream:
                left = _follow(writer, stream, waits)
                if block.writer is writer:  # or a signal handler has written it since
                    block.writer = left
            if writer.failure is not None:
                _inherit_failure(segment, writer, write)
        if write and readers and len(readers) > (stream in readers):
            _follow_all(readers, stream, waits)
        if block.parts is not None:
            _follow_parts(block, block.parts, region, write, segment, waits)

        usage: Usage = block
        if region is None:
            mark = segment
            if (parts := block.parts) is not None:
                if parts.follows is not None:
                    mark = None  # it must hear of every use
                if write:
                    block.parts = None if parts.follows is None else Parts(parts.follows)
        else:
            parts = block.parts = block.parts or Parts()
            usage = parts.usage(region)
            (parts.writers if write else parts.readers)[stream] = segment
        if write:
            usage.writer, usage.readers = segment, None
        elif (readers := usage.readers) is None:
            usage.readers = {stream: segment}
        else:
            if stream not in readers and len(readers) % _PRUNE_EVERY == 0:
                readers = usage.readers = unfinished(readers)
            readers[stream] = segment
        if mark is segment and block.watcher is None and block.share is None:
            block.mark = segment


def read_again(block: Block, segment: Segment) -> bool:
    """Note a read of a whole block, if the stream has read it since it was last written.

    That needs no waits, and is what a loop does in each step. It makes no call, so no other thread
    runs in the middle, and it needs no lock.
    """
    readers, writer = block.readers, block.writer
    if (
        readers
        and segment.stream in readers
        and block.mark is not None
        and block.parts is None
        and (writer is None or writer.failure is None)
    ):
        block.mark = readers[segment.stream] = segment
        return True
    return False


def only_follow(last: Segment | None, stream: Stream, uses: Iterable[Use]) -> bool:
    """Whether `order` would find nothing but this finished segment of the stream's own."""
    if last is None or last.stream is not stream or not last.event:
        return False
    for block, _, write in uses:
        if block.mark is not last or (write and block.writer is not last):
            return False
    return last.event.seq <= stream.reached


def in_the_way(uses: Iterable[Use]) -> list[Segment]:
    """The segments that these uses would follow. It notes nothing."""
    found: list[Segment] = []
    for block, region, write in uses:
        if write or block.parts is not None:
            with lock:
                found += conflicts(block, region, write)
        elif (writer := block.writer) is not None:
            found.append(writer)
    return found


def marks_inherited(stream: Stream, uses: Iterable[Use]) -> list[Failure | None]:
    """The marks that `order` would pass to a segment with these uses."""
    marks: list[Failure | None] = []
    for block, region, write in uses:
        whole = block.parts is None
        for writer in (block.writer,) if whole else in_the_way([(block, region, False)]):
            if writer and (mark := writer.failure) and (not write or writer.stream is stream):
                marks.append(mark)
    return marks


def _follow_parts(
    block: Block,
    parts: Parts,
    region: Region | None,
    write: bool,
    segment: Segment,
    waits: list[Event],
) -> None:
    stream, writers = segment.stream, parts.writers
    if parts.follows is not None:
        for earlier in parts.follows(segment):
            if earlier.stream is not stream:
                _follow(earlier, stream, waits)
    others = len(writers) > (stream in writers)
    others = others or (write and len(parts.readers) > (stream in parts.readers))
    if not others and not failures_about:
        return
    usages = None if region is None else parts.overlapping(region)
    if usages is None:
        for writer in writers.values():
            _inherit_failure(segment, writer, write)
        _follow_all(writers, stream, waits)
        if write:
            _follow_all(parts.readers, stream, waits)
        if not (writers or parts.readers or parts.follows):
            block.parts = None
        return
    for usage in usages:
        if (last := usage.writer) is not None:
            if last.stream is not stream:
                left = _follow(last, stream, waits)
                if usage.writer is last:
                    usage.writer = left
            _inherit_failure(segment, last, write)
        if write and usage.readers:
            _follow_all(usage.readers, stream, waits)


def _follow_all(latest: Latest, stream: Stream, waits: list[Event]) -> None:
    for other, earlier in list(latest.items()):
        if other is not stream and _follow(earlier, stream, waits) is None:
            latest.pop(other, None)


def _follow(earlier: Segment, stream: Stream, waits: list[Event]) -> Segment | None:
    """Wait for another stream's segment, and return what is still to be remembered of it."""
    if earlier.follower is stream:
        return earlier
    if (owner := earlier.owner) is not None:
        # It is still open, so it is another thread's. All that it has queued will do.
        if owner.depth and not owner.blocked:
            raise Busy(owner)
        failure = earlier.failure
        earlier = Segment(earlier.stream, None, earlier.stream.record())
        earlier.failure = failure
    event = earlier.event
    assert event is not None
    if not event.pending():
        return None if earlier.failure is None else earlier
    earlier.follower = stream
    waits.append(event)
    return earlier


def _inherit_failure(segment: Segment, writer: Segment, write: bool) -> None:
    """What is computed from garbage is garbage.

    A write may leave most of it too. But another task's is taken to start afresh, as on scratch.
    """
    failure = writer.failure
    if not failure or failure is segment.failure:
        return
    if not write or writer.stream is segment.stream:
        failure.spoil(segment)
