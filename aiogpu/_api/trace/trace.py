"""The public face of a trace."""

import asyncio
import operator
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aiogpu._api.trace import formats
from aiogpu._api.trace.recorder import Recorder, Span
from aiogpu._api.trace.summary import concurrency, summarise
from aiogpu._asyncio.lookup import current_state
from aiogpu._errors import AiogpuError
from aiogpu._startup import runtime

_tracing = threading.Lock()


class Trace:
    """What `trace()` records. Looking at it never blocks, and shows the work finished by then."""

    __module__ = "aiogpu"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    @property
    def spans(self) -> list[Span]:
        """Each has a `task`, a `kind`, a `name`, and a `start` and an `end` in seconds."""
        return self._recorder.spans()[0]

    @property
    def concurrency(self) -> float:
        """The mean number of tasks at work, over the time in which any is."""
        return concurrency(self.spans)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.json` file for Perfetto, or an `.svg` or `.html` file that stands alone."""
        match Path(path).suffix.lower():
            case ".json":
                text = formats.perfetto(self.spans)
            case ".svg":
                text = formats.svg(self.spans)
            case ".html":
                text = formats.page(self._repr_html_())
            case _:
                raise ValueError(f"a trace is saved as .json, .svg or .html, not as {str(path)!r}")
        Path(path).write_text(text, encoding="utf-8")

    def __repr__(self) -> str:
        return summarise(*self._recorder.spans(), self._recorder.dropped)

    def _repr_html_(self) -> str:
        spans, unfinished = self._recorder.spans()
        return formats.html(spans, summarise(spans, unfinished, self._recorder.dropped))


@contextmanager
def trace(limit: int = 100_000) -> Iterator[Trace]:
    """Record every task's launches, transfers, plain array code and waits, with device times.

    It keeps the first `limit` of them. ::

        with aiogpu.trace() as t:
            await asyncio.gather(*map(job, batches))
        print(t)
        t.save("timeline.html")
    """
    if operator.index(limit) < 1:
        raise ValueError(f"trace() needs a limit of at least 1, not {limit}")
    if asyncio._get_running_loop():
        current_state()
    if not _tracing.acquire(blocking=False):
        raise AiogpuError("another trace is on, and records every task. Use that one")
    try:
        recorder = Recorder(runtime().backend, limit)
        try:
            yield Trace(recorder)
        finally:
            recorder.stop()
    finally:
        _tracing.release()
