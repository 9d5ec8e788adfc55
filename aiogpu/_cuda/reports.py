"""Finds out whether the kernels of a segment have failed, without an event of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda.runtime import eventQuery

from aiogpu._compiler import ir, log
from aiogpu._cuda.host_work import HostWork
from aiogpu._cuda.streams import NOT_READY
from aiogpu._runtime.blocks import Segment
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.marks import Doubt

LOG_BYTES = 8 * log.HEADER
_LOGS = 64
_ZEROS = bytes(_LOGS * LOG_BYTES)


class Logs(NamedTuple):
    words: ir.HostArray  # pinned, with a row for each launch
    address: int


_spare: list[Logs] = []  # all zeros


def _new_logs() -> Logs:
    try:
        return _spare.pop()
    except IndexError:
        memory = cupy.cuda.alloc_pinned_memory(len(_ZEROS))
        words = np.frombuffer(memory, np.int64, _LOGS * log.HEADER).reshape(_LOGS, -1)
        words.fill(0)
        return Logs(words, memory.ptr)


class Report(HostWork):
    """Reads the logs of one plan's launches once their segment is done, and notes failures."""

    def __init__(
        self, segment: Segment, read_log: Callable[[ir.HostArray], None], logs: Logs | None = None
    ) -> None:
        self.segment = segment
        self.read_log = read_log
        self.logs = logs or _new_logs()
        self.launches: dict[int, Outcome] = {}  # by the address of each one's log
        self.next = self.logs.address
        self.stop = self.next + len(_ZEROS)
        self.open = True  # whether it will wait for a kernel that is queued now
        self._end: Any = None
        self._doubt: Doubt | None = Doubt(segment)

    def only(self, launch: Outcome) -> "Report":
        """For the latest launch, if another thread has asked for this report in the meantime."""
        report = Report(self.segment, self.read_log, self.logs)
        report.next, report.launches[self.next - LOG_BYTES] = report.stop, launch
        return report

    def finished(self) -> bool:
        segment: Any = self.segment
        if self._end is None:  # another thread may ask while the segment is open
            self.open = False
            self._end = segment.event or segment.stream.twin().record()
        if eventQuery(self._end.ptr) == NOT_READY:
            return False
        launches, self.launches, (words, first) = self.launches.copy(), {}, self.logs
        if words.tobytes() != _ZEROS:
            for address, launch in launches.items():
                launch.compute(self.read_log, (words[(address - first) // LOG_BYTES],), {})
        elif self._end is segment.event:
            _spare.append(self.logs)
        if self._doubt is not None:
            doubt, self._doubt = self._doubt, None
            doubt.settle()
        return True
