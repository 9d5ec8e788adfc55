"""Launches for tests of asynchronous code: ones that take time, wait to be released, or fail."""

import math
from typing import Self

from aiogpu._api.launch import Launch, launch
from aiogpu._asyncio.lookup import current_state
from aiogpu._errors import KernelError
from aiogpu._runtime.capture import refuse_in_a_graph
from aiogpu._runtime.state import State

__all__ = ["Latch", "delay", "fail"]


def delay(seconds: float) -> Launch[None]:
    """Keep the task's stream busy for a time, without using up the device.

    ::

        await asyncio.gather(delay_in_a_task(), delay_in_a_task())  # the delays overlap
    """
    _check_duration(seconds)
    state = current_state()
    queued: Launch[None] = Launch("delay", state)
    state.launch(queued, "launch", lambda state, _: state.claim().occupy(seconds, None))
    return queued


class Latch(Launch[None]):
    """Keeps the task's stream busy until it is released, which makes "not done yet" certain.

    Leaving its `with` block releases it. If it is still held `timeout` seconds after it began
    to run, it lets go and fails with `KernelError`. ::

        with Latch() as latch:
            later = aiogpu.launch(xp.sin, x)
            assert not later.done()
        await later
    """

    __slots__ = ("_release",)

    def __init__(self, timeout: float = 10.0) -> None:
        _check_duration(timeout)
        refuse_in_a_graph("a Latch")
        state = current_state()
        super().__init__("Latch", state)
        state.launch(self, "launch", self._hold, timeout)

    def _hold(self, state: State, _: object, timeout: float) -> None:
        message = f"a Latch was not released within {timeout} s"
        self._release = state.claim().occupy(timeout, lambda: self.fail(KernelError(message)))

    def release(self) -> None:
        """Let the stream go on. Any task or thread may call this, any number of times."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()


def fail(error: Exception | type[Exception]) -> Launch[None]:
    """A launch that fails with `error`, in stream order.

    ::

        with pytest.raises(ZeroDivisionError):
            await fail(ZeroDivisionError())
    """
    if not issubclass(error if isinstance(error, type) else type(error), Exception):
        raise TypeError(f"fail() takes an exception, not {error!r}: write fail(ValueError('why'))")

    def fail() -> None:
        raise error

    return launch(fail)


def _check_duration(seconds: float) -> None:
    if not (math.isfinite(seconds) and 0 <= seconds <= 86400):
        raise ValueError(f"a duration must be from 0 to 86400 seconds, not {seconds}")
