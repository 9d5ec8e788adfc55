"""The two halves of every hand-off: `release` says what was queued, `acquire` waits for it."""

from collections.abc import Callable
from typing import Any

from aiogpu._runtime.backend import Event, Events, Stream, current

_PRUNE_ABOVE = 16  # events in a set; asking the device about fewer costs more than keeping them


def release() -> Events:
    """The unfinished work that the running task or callback is ordered after."""
    if current.muted:
        return ()
    state = current.state
    return (current.carried or ()) if state is None else state.frontier()


def acquire(events: Events) -> None:
    """Order the running task or callback after `events`."""
    if state := current.state or current.find_lane():
        state.acquire(events)
    elif current.carried is not None:
        current.carried = merge(current.carried, events)


def carry(events: Events, callback: Callable[..., object], *args: Any) -> None:
    """Run a plain callback, which passes `events` on to whatever it wakes."""
    outer, current.carried = current.carried, events
    try:
        callback(*args)
    finally:
        current.carried = outer


def merge(some: Events, more: Events) -> Events:
    """The newest event of each stream."""
    if not some or not more:
        return some or more
    newest: dict[Stream, Event] = {event.stream: event for event in some}
    for event in more:
        if event.seq >= newest.get(event.stream, event).seq:
            newest[event.stream] = event
    if len(newest) > _PRUNE_ABOVE:
        return tuple(event for event in newest.values() if event.pending())
    return tuple(newest.values())
