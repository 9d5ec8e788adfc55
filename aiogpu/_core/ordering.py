"""The two halves of every hand-off: `release` says what was queued, `acquire` waits for it."""

from collections.abc import Callable
from typing import Any

from aiogpu._backends.protocol import Event, Events, Stream, here

_PRUNE_ABOVE = 16  # events in a set; asking the device about fewer costs more than keeping them


def release() -> Events:
    """The unfinished work that the running task or callback is ordered after."""
    if here.muted:
        return ()
    lane = here.lane
    return (here.carried or ()) if lane is None else lane.frontier()


def acquire(events: Events) -> None:
    """Order the running task or callback after `events`."""
    if lane := here.lane or here.find_lane():
        lane.acquire(events)
    elif here.carried is not None:
        here.carried = merge(here.carried, events)


def carry(events: Events, callback: Callable[..., object], *args: Any) -> None:
    """Run a plain callback, which passes `events` on to whatever it wakes."""
    outer, here.carried = here.carried, events
    try:
        callback(*args)
    finally:
        here.carried = outer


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
