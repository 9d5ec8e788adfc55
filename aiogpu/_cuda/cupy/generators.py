"""A random generator's state is device memory that each draw writes, so it is a block too."""

import threading
from typing import Any

from aiogpu._cuda.cupy.operations import reading
from aiogpu._cuda.cupy.states import running
from aiogpu._errors import Uncapturable
from aiogpu._patches import Function
from aiogpu._runtime.blocks import Block


class GeneratorState(Block):
    """Also the lock that CuPy holds around each draw."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return GeneratorState, ()  # a copy of a generator has a state of its own

    def __enter__(self) -> None:
        state = running()
        if state.capture is not None:
            raise Uncapturable("random numbers")
        self._lock.acquire()
        try:
            state.begin([(self, None, True)])
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *exc_info: object) -> None:
        try:
            running().end()
        finally:
            self._lock.release()


def state_of(generator: Any) -> GeneratorState:
    attributes = vars(generator)
    state: GeneratorState | None = attributes.get("_aiogpu")
    return state or attributes.setdefault("_aiogpu", GeneratorState())


LOCK = property(state_of, lambda generator, lock: vars(generator).update(_lock=lock))
"""A `RandomState` holds its `_lock` around each draw. A property reaches older ones too."""


def drawing(method: Function) -> Function:
    """For a method of a `Generator` or of its bit generator, whose state it advances."""
    ordered = reading(method)

    def draw(generator: Any, *args: Any, **kwargs: Any) -> Any:
        with state_of(getattr(generator, "bit_generator", generator)):
            return ordered(generator, *args, **kwargs)

    return draw
