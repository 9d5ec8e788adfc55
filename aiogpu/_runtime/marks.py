"""What a segment's `failure` can be. A segment has one mark, which passes to those that read it."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from typing import Any

from aiogpu._runtime.blocks import Segment, failures_about

lock = threading.RLock()  # any thread may fail a launch

_POLL_EVERY = 64  # segments in doubt. A program that never awaits must not pile them up


class Garbage:
    """What failed launches have left, until each one's error has been seen.

    Where two launches' garbage is mixed in one array, they become one.
    """

    __slots__ = ("_unseen", "_last", "_segments", "_part_of", "_ended_at")

    def __init__(self, failed: Any) -> None:
        self._unseen: OrderedDict[Any, None] = OrderedDict.fromkeys([failed])
        self._last: Any = None  # to be seen
        self._segments: list[Segment] = []
        self._part_of: Garbage | None = None
        self._ended_at = math.inf
        failures_about.add(id(self))

    def spoil(self, segment: Segment) -> None:
        with lock:
            whole, earlier = self._whole(), segment.failure
            if not whole._unseen:
                return
            if isinstance(earlier, Garbage):
                earlier.suspect(whole)
            elif not isinstance(earlier, Doubt):
                segment.failure = whole
                whole._segments.append(segment)
            elif earlier.garbage is None or earlier.garbage._whole() is not whole:
                Doubt(segment, earlier).suspect(whole)

    def suspect(self, garbage: Garbage) -> None:
        small, large = sorted((self._whole(), garbage._whole()), key=Garbage._size)
        if small is not large and small._unseen:
            large._unseen.update(small._unseen)
            large._segments += small._segments
            small._part_of = large
            small._empty()

    def culprit(self) -> Any:
        with lock:
            whole = self._whole()
            return next(iter(whole._unseen), whole._last)

    def note_seen(self, failed: Any, now: int) -> None:
        whole = self._whole()
        del whole._unseen[failed]
        if not whole._unseen:
            whole._last, whole._ended_at = failed, now
            for segment in whole._segments:
                if not isinstance(segment.failure, Doubt):
                    segment.failure = None
            whole._empty()

    def ended_at(self) -> float:
        return self._whole()._ended_at

    def _whole(self) -> Garbage:
        while self._part_of is not None:
            self = self._part_of
        return self

    def _size(self) -> int:
        return len(self._unseen) + len(self._segments)

    def _empty(self) -> None:
        self._unseen.clear()
        self._segments.clear()
        failures_about.discard(id(self))


class Doubt:
    """Stands for a failure that the device has yet to report, until `settle`."""

    __slots__ = ("garbage", "_segments", "_heirs", "_unsettled")

    def __init__(self, segment: Segment, cause: Doubt | None = None) -> None:
        """It stands for the segment's mark too. With a `cause`, it settles when that does."""
        self.garbage: Garbage | None = None
        self._segments = [segment]
        self._heirs: list[Doubt] = []
        self._unsettled = 1
        with lock:
            failures_about.add(id(self))
            earlier, segment.failure = segment.failure, self
            if cause is not None:
                cause._heirs.append(self)
            if type(earlier) is Garbage:
                self.garbage = earlier
            elif type(earlier) is Doubt and earlier is not cause:
                earlier._heirs.append(self)
                self._unsettled = 2

    def spoil(self, segment: Segment) -> None:
        with lock:
            if not self._unsettled:
                if self.garbage is not None:
                    self.garbage.spoil(segment)
            elif (earlier := segment.failure) is None:
                segment.failure = self
                self._segments.append(segment)
            elif earlier is not self:
                Doubt(segment, self)
            due = self._segments[:1] if len(self._segments) % _POLL_EVERY == 0 else ()
        for first in due:
            first.pending()

    def suspect(self, garbage: Garbage) -> None:
        if self.garbage is None or self.garbage.ended_at() < garbage.ended_at():
            self.garbage = garbage
        else:
            self.garbage.suspect(garbage)

    def settle(self) -> None:
        """From any thread, before later events count as reached."""
        todo = [self]
        with lock:
            for doubt in todo:
                doubt._unsettled -= 1
                if not doubt._unsettled:
                    todo += doubt._close()

    def culprit(self) -> Any:
        return self.garbage and self.garbage.culprit()

    def _close(self) -> list[Doubt]:
        garbage, heirs = self.garbage, self._heirs
        for segment in self._segments:
            if segment.failure is self:  # otherwise an heir has it
                segment.failure = None
                if garbage is not None:
                    garbage.spoil(segment)
        if garbage is not None:
            for heir in heirs:
                heir.suspect(garbage)
        self._segments, self._heirs = [], []
        failures_about.discard(id(self))
        return heirs
