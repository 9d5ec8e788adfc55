"""The device and priority that the running code has asked for.

A context variable holds them, so children inherit them. But a generator shares its consumer's
context, and would leave its choice there at each `yield`. So a choice made inside a generator is
kept with the generator's frame, and holds only while that frame is on the stack.
"""

import contextlib
import inspect
import sys
from contextvars import Context, ContextVar, copy_context
from types import FrameType
from typing import Any, NamedTuple

from aiogpu._runtime.frames import is_from


class Place(NamedTuple):
    """Where a stream runs."""

    device: int
    priority: str


PLACE: ContextVar[Place | None] = ContextVar("aiogpu.place", default=None)
chosen_place = PLACE.get  # Python binds an imported object's method anew at each call

in_generators: dict[FrameType, list[dict[str, Any]]] = {}
"""The choices of each generator that is inside a scope, the innermost last."""

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_OPENERS = ("__enter__", "__aenter__")
_YIELD_TO_A_BODY = ("contextlib.", "_pytest.", "pytest_asyncio.", "anyio.pytest_plugin.")


def asked_for(default: Place) -> Place:
    place = PLACE.get() or default
    if in_generators:
        for frame in reversed(_generators_with_scopes(sys._getframe())):
            for choice in in_generators.get(frame, ()):
                place = place._replace(**choice)
    return place


def context_for_child(default: Place) -> Context:
    """A copy of the running context, which also has the choices of the running generators."""
    context, place = copy_context(), asked_for(default)
    context.run(PLACE.set, None if place == default else place)
    return context


class Choice:
    """One change of the place, from a `with` block's start to its end."""

    def __init__(self, default: Place, opener: FrameType | None, choice: dict[str, Any]) -> None:
        self._default = default
        self._choice = choice
        self._generator = opener and _generator_of(opener)
        if self._generator is not None:
            in_generators.setdefault(self._generator, []).append(choice)
        else:
            place = PLACE.get() or default
            self._before = {field: getattr(place, field) for field in choice}
            self._token = PLACE.set(place._replace(**choice))

    def undo(self, closing: bool) -> None:
        """With `closing`, the collector may be closing a coroutine, in some other task's step."""
        if self._generator is not None:
            choices = in_generators[self._generator]
            del choices[next(n for n, choice in enumerate(choices) if choice is self._choice)]
            if not choices:
                del in_generators[self._generator]
        elif closing:
            with contextlib.suppress(ValueError):  # it is another task's context
                PLACE.reset(self._token)
        else:
            place = (PLACE.get() or self._default)._replace(**self._before)
            PLACE.set(None if place == self._default else place)


def _generator_of(frame: FrameType) -> FrameType | None:
    """The generator that a `with` block belongs to, if any."""
    while caller := frame.f_back:
        is_generator = frame.f_code.co_flags & _GENERATOR
        # A context manager or a fixture opens the block on behalf of its caller.
        if is_generator and not is_from(caller, _YIELD_TO_A_BODY):
            return frame
        if not (is_generator or frame.f_code.co_name in _OPENERS or is_from(frame, "contextlib.")):
            break
        frame = caller
    return next(iter(_generators_with_scopes(frame)), None) if in_generators else None


def _generators_with_scopes(frame: FrameType | None) -> list[FrameType]:
    found = []
    while frame is not None:
        if frame in in_generators:
            found.append(frame)
        frame = frame.f_back
    return found
