"""Carries numbers, arrays and other objects to every rank."""

from __future__ import annotations

import math
import pickle
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

import aiogpu
from aiogpu._mpi import datatypes
from aiogpu._mpi.meetings import Meeting, Team
from aiogpu._mpi.requests import Request


class Form(NamedTuple):
    """What another rank must know to make a value from its bytes."""

    kind: Literal["device", "host", "number", "pickle"]
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    async def make(self, data: NDArray[Any]) -> Any:
        if self.kind == "pickle":
            return pickle.loads(data.data)
        array = data.view(self.dtype).reshape(self.shape)
        if self.kind == "device":
            return await aiogpu.upload(array)
        return array.item() if self.kind == "number" else array


class Snapshot:
    """A value as it is now, which later work cannot change."""

    def __init__(self, value: Any) -> None:
        self.after: list[aiogpu.Launch[NDArray[Any]]] = []
        if isinstance(value, aiogpu.xp.ndarray):
            self.form = Form("device", value.dtype, value.shape)
            self.after.append(aiogpu.download(value))
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            self.form = Form("host", value.dtype, value.shape)
            self._host = value.copy()
        else:
            self._host = np.frombuffer(pickle.dumps(value), np.uint8)
            self.form = Form("pickle", self._host.dtype, self._host.shape)

    def flat(self) -> NDArray[Any]:
        """Its elements in C order, once `after` is done."""
        return (self.after[0].result() if self.after else self._host).ravel()


class Sharing:
    """Gives every rank the values of some: of `root`, or else of all."""

    def __init__(
        self, team: Team, name: str, value: Any, root: int | None, continues: Meeting | None = None
    ) -> None:
        self._team = team
        self._arrivals: list[tuple[Form, NDArray[Any]]] = []
        self._ours = problem = None
        try:
            if root in (None, team.rank):
                self._ours = Snapshot(value)
        except Exception as error:  # pickling runs the user's code
            problem = error
        form, after = (self._ours.form, self._ours.after) if self._ours else (None, [])
        self.meeting = Meeting(
            team, name, form, after=after, start=self._start, problem=problem, continues=continues
        )

    async def values(self) -> list[Any]:
        await self.meeting
        return [await form.make(data) for form, data in self._arrivals]

    def _start(self, forms: list[Form | None]) -> list[Request]:
        team = self._team
        sizes = [form.size * form.dtype.itemsize if form else 0 for form in forms]
        room = [-(-size // 16) * 16 for size in sizes]  # so that every array is aligned
        starts = np.cumsum([0, *room]).tolist()
        joined = np.empty(starts.pop(), np.uint8)
        parts = [joined[start : start + size] for start, size in zip(starts, sizes, strict=True)]
        if self._ours:
            parts[team.rank][:] = self._ours.flat().view(np.uint8)
        self._arrivals = [(form, part) for form, part in zip(forms, parts, strict=True) if form]
        if team.size == 1:
            return []
        if all(forms) and joined.size <= datatypes.MOST:
            ours = parts[team.rank].copy()
            return [Request(team.comm.Iallgatherv(ours, [joined, (sizes, starts)]), (ours, joined))]
        return [
            Request(team.comm.Ibcast(piece, rank), piece)
            for rank, part in enumerate(parts)
            for piece in datatypes.pieces(part)
        ]
