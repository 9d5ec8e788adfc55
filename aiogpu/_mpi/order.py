"""Keeps calls in the order in which they were made, though tasks begin theirs a turn later."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Coroutine
from typing import Any, TypeAlias

Caller: TypeAlias = "weakref.ref[Coroutine[Any, Any, Any]]"
"""The coroutine that a call has returned."""

_last: dict[object, Place] = {}


def has_ended(caller: Caller) -> bool:
    """Also if it was dropped, or cancelled before its first step, which no `except` in it sees."""
    return getattr(caller(), "cr_frame", None) is None


class Place:
    """A call's place among those with one key. It is lost if the call does not begin in a turn."""

    def __init__(self, key: object) -> None:
        self._key, self._ahead = key, _last.get(key)
        self._has_begun, self._left = False, asyncio.Event()
        _last[key] = self

    async def __aenter__(self) -> None:
        self._has_begun = True
        try:
            while ahead := self._ahead:
                if not ahead._has_begun:
                    await asyncio.sleep(0)
                if ahead._has_begun:
                    await ahead._left.wait()
                self._ahead = ahead._ahead
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *error: object) -> None:
        self._left.set()
        # One that was cancelled in line stays, to lead the next to those ahead of it.
        if _last.get(self._key) is self and not self._ahead:
            del _last[self._key]
