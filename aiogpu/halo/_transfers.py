"""A channel's copies between device and host, on the task's stream or beside it."""

import asyncio
from collections.abc import Sequence
from typing import Any

import aiogpu
from aiogpu._asyncio.lookup import current_state
from aiogpu._asyncio.tasks import TaskState
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.footprints import uses_of_arrays
from aiogpu._runtime.state import State
from aiogpu._runtime.streams import Event, Stream


class Beside(State):
    """A task's second stream, of high priority. Only data orders it with the first.

    A task of its own would give an exchange the same, for as much of the host's time again.
    """

    __slots__ = ()

    label = "halo exchange"

    def __init__(self, task: TaskState) -> None:
        super().__init__(task.pools)
        self.place = task.place._replace(priority="high")
        self.failures = task.failures
        if (running := asyncio.current_task()) is not None:
            running.add_done_callback(lambda _: self.vacate())

    def enter(self) -> None:
        """The task stays entered, which costs far less than leaving it for each copy."""

    def claim(self) -> Stream:
        if self.stream is None:
            self.stream = self._lease().stream
        return self.stream


class Transfer:
    """Copies between parts of a device buffer and pinned memory that only a channel uses."""

    def __init__(self, pairs: Sequence[tuple[Any, Any]], *, up: bool) -> None:
        backend = current_state().backend
        self._name = "upload" if up else "download"
        self._copies = [
            backend.fixed_transfer(uses_of_arrays(backend, [device], write=up), device, host, up)
            for device, host in pairs
        ]

    def on(self, beside: Beside) -> Event:
        """Launch it on the task's second stream."""
        task = current_state()
        queued: aiogpu.Launch[Any] = aiogpu.Launch(self._name, task)
        task.enter()  # for its device
        (stream := beside.claim()).enter()
        try:
            beside.launch(queued, "transfer", self.queue)
        finally:
            stream.leave()
        if beside.sharing:
            beside.vacate()
        return queued.event

    def queue(self, state: State, outcome: Outcome) -> None:
        """Add it to a launch that is under way."""
        for copy in self._copies:
            copy(state, outcome)
