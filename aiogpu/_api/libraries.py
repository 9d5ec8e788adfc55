"""What `_integrations` does for the API, which cannot import it."""

from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from aiogpu._asyncio.tasks import TaskState
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.state import State
from aiogpu._runtime.streams import Event


class PyTorch:
    """Each is called only if `"torch" in sys.modules`."""

    launch: Callable[[TaskState, Outcome, Any, tuple[Any, ...], dict[str, Any]], None]
    """Takes the place of `State.launch` for a user's function."""
    in_turn: Callable[[State, Future[None], Any, Any, Any], Awaitable[Callable[[], Any]]]
    """Waits until a thread may make a call, which the future ends, and wraps it."""
    exported: Callable[[Any, bool], Any]
    """A tensor made ready for DLPack, given whether the tracker will order its use."""
    written: Callable[[Any], None]
    """Tells autograd that a tensor has been written through DLPack."""
    watch: Callable[[TaskState, Event], None]
    """Until the event, makes plain code wait for the CPU backend's work on its tensors."""


pytorch = PyTorch()
