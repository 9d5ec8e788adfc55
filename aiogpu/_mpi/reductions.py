"""Combines the ranks' numbers and arrays, with NumPy's results on any number of ranks."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

import aiogpu
from aiogpu._mpi import datatypes
from aiogpu._mpi.meetings import Meeting, Team
from aiogpu._mpi.requests import Polled, Request
from aiogpu._mpi.values import Form, Sharing, Snapshot
from aiogpu._mpi.world import MPI

_OPERATIONS = {"sum": "SUM", "prod": "PROD", "min": "MIN", "max": "MAX", "any": "MAX", "all": "MIN"}
_SMALL = 1 << 40  # a sum of such integers fits in 64 bits


class Reduction:
    """One call of `allreduce`. A tuple or a list is reduced item by item."""

    def __init__(self, team: Team, value: Any, op: Any, problem: Exception | None = None) -> None:
        self._team, self._op = team, _operation(op)
        self._container = type(value) if isinstance(value, tuple | list) else None
        self._terms: list[_Term] = []
        self._exact: Sharing | None = None  # of the numbers that MPI cannot combine
        try:
            if problem is None:
                self._terms = [_Term(x, self._op) for x in (value if self._container else [value])]
        except TypeError as error:
            problem = error
        self._meeting = Meeting(
            team,
            f"allreduce(op={self._op if isinstance(self._op, str) else 'an MPI.Op'})",
            [term.form for term in self._terms],
            after=[launch for term in self._terms for launch in term.after],
            start=self._start,
            problem=problem,
        )

    async def result(self) -> Any:
        await self._meeting
        if self._exact:
            exact = [term for term in self._terms if term.form.dtype == object]
            columns = zip(*await self._exact.values(), strict=True)
            for term, column in zip(exact, columns, strict=True):
                term.number = _exactly(self._op, column)
        results = [await term.result() for term in self._terms]
        if self._container is None:
            return results[0]
        return getattr(self._container, "_make", self._container)(results)

    async def number(self) -> Any:
        """The result of an array with no axes, without the trip back to the device."""
        await self._meeting
        (term,) = self._terms
        term.form = term.form._replace(kind="number")
        return await term.result()

    def _start(self, everybodys: list[list[Form]]) -> list[Polled]:
        if len(lengths := set(map(len, everybodys))) > 1:
            raise ValueError(
                f"allreduce() needs as many values on each rank, not {sorted(lengths)}"
            )
        batches: dict[np.dtype[Any], list[_Term]] = {}
        for term, forms in zip(self._terms, zip(*everybodys, strict=True), strict=True):
            term.agree(forms)
            if term.form.dtype != object:
                batches.setdefault(term.encode().dtype, []).append(term)
        requests: list[Polled] = []
        if exact := [term.number for term in self._terms if term.form.dtype == object]:
            self._exact = Sharing(self._team, "allreduce", exact, None, self._meeting)
            requests.append(self._exact.meeting)
        for terms in batches.values() if self._team.size > 1 else ():
            op = getattr(MPI, _OPERATIONS[self._op]) if isinstance(self._op, str) else self._op
            joined = np.concatenate([t.data for t in terms]) if terms[1:] else terms[0].data
            start = 0
            for term in terms:
                term.data = joined[start : (start := start + term.data.size)]
            requests += [
                Request(self._team.comm.Iallreduce(MPI.IN_PLACE, piece, op), piece)
                for piece in datatypes.pieces(joined)
            ]
        return requests


class _Term:
    """A number or an array. `form` is first what this rank gave, and then that of the result."""

    data: NDArray[Any]  # what MPI works on

    def __init__(self, value: Any, op: Any) -> None:
        self._op = op
        self._snapshot: Snapshot | None = None
        self.number: Any = None
        if isinstance(value, aiogpu.xp.ndarray) or type(value) in (np.ndarray, np.memmap):
            self._snapshot = Snapshot(np.asarray(value) if type(value) is np.memmap else value)
            self.form = self._snapshot.form._replace(dtype=value.dtype.newbyteorder("="))
            if value.dtype.kind not in "biufc":
                raise TypeError(f"allreduce() takes arrays of numbers, not of {value.dtype}")
        elif isinstance(value, numbers.Number | np.bool_) and not isinstance(value, np.timedelta64):
            self.number = value.item() if isinstance(value, np.generic) else value
            self.form = Form("number", _dtype_of(self.number, op), ())
        else:
            raise TypeError(
                "allreduce() takes a number, an array, or a tuple or list of those, "
                f"not a {type(value).__name__}: mpi.allgather() takes any object"
            )
        if op in ("min", "max") and self.form.dtype.kind == "c":
            raise TypeError(f"complex numbers have no {op}: reduce their abs()")
        if op in ("min", "max") and self.form.dtype.itemsize > 8:
            raise TypeError(f"allreduce() has no {op} of {self.form.dtype}: convert it to float64")
        self.after = self._snapshot.after if self._snapshot else []

    def agree(self, forms: tuple[Form, ...]) -> None:
        """Numbers are promoted, also where one meets an array with no axes."""
        arrays = [(rank, form) for rank, form in enumerate(forms) if form.kind != "number"]
        first, model = arrays[0] if arrays else (0, forms[0])
        for rank, form in enumerate(forms) if arrays else ():
            if form.kind == "number":
                fits = not model.shape
            else:
                fits = form.dtype == model.dtype and _lie_alike(form, model)
            if not fits:
                raise ValueError(
                    "allreduce() needs arrays of the same size, shape and dtype on every rank, "
                    f"and has {_describe(model)} on rank {first} "
                    f"but {_describe(form)} on rank {rank}"
                )
        dtypes = {form.dtype for form in forms if form.kind == "number"}
        if arrays:  # which decide the width, as they do in NumPy
            dtype = np.result_type(model.dtype, *(np.zeros((), d).item() for d in dtypes))
        else:
            dtype = np.result_type(*dtypes)
        if self._op in ("any", "all"):
            dtype = np.dtype(bool)
        elif self._op in ("sum", "prod") and dtype.kind == "b":
            dtype = np.dtype(np.int64)
        self.form = (self.form if self._snapshot else model)._replace(dtype=dtype)

    def encode(self) -> NDArray[Any]:
        given = self._snapshot.flat() if self._snapshot else [self.number]
        data = np.asarray(given, self.form.dtype)
        if self._is_ordered_as_integers():
            # MPI leaves open what the greater of a number and NaN is. Integers have no such gap.
            unordered, data = np.isnan(data), _order_keeping(data.view(f"i{data.itemsize}"))
            data[unordered] = getattr(np.iinfo(data.dtype), self._op)
        elif data.dtype == np.float16:
            data = data.astype(np.float32)
        elif data.dtype == bool and isinstance(self._op, str):
            data = data.view(np.uint8)
        self.data = data
        return data

    async def result(self) -> Any:
        if self.form.dtype == object:
            return self.number
        if self._is_ordered_as_integers():
            return await self.form.make(_order_keeping(self.data))
        return await self.form.make(self.data.astype(self.form.dtype, copy=False))

    def _is_ordered_as_integers(self) -> bool:
        return self._op in ("min", "max") and self.form.dtype.kind == "f"


def _operation(op: Any) -> Any:
    if MPI and isinstance(op, MPI.Op):
        named = {"sum": MPI.SUM, "prod": MPI.PROD, "min": MPI.MIN, "max": MPI.MAX}
        return next((name for name, known in named.items() if op == known), op)
    if not isinstance(op, str) or op not in _OPERATIONS:
        raise ValueError(f"unknown op {op!r}: it is one of {', '.join(_OPERATIONS)}")
    return op


def _dtype_of(number: Any, op: Any) -> np.dtype[Any]:
    """`object` for those that Python must combine, since 64 bits might not hold the result."""
    if type(number) is int and isinstance(op, str) and (op == "prod" or abs(number) >= _SMALL):
        return np.dtype(object)
    return np.asarray(number).dtype


def _lie_alike(a: Form, b: Form) -> bool:
    """One may be flat, or have more axes of length 1. A transposed one would be mixed up."""
    first, second = ([size for size in form.shape if size != 1] for form in (a, b))
    return a.size == b.size and (first == second or min(len(first), len(second)) == 1)


def _exactly(op: str, column: tuple[Any, ...]) -> Any:
    if op in ("min", "max"):
        nans = [number for number in column if number != number]
        return nans[0] if nans else min(column) if op == "min" else max(column)
    return sum(column) if op == "sum" else math.prod(column)


def _order_keeping(bits: NDArray[Any]) -> NDArray[Any]:
    """Turns the bits of floats into integers of the same order, and back. Both ends are NaN."""
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _describe(form: Form) -> str:
    return "a number" if form.kind == "number" else f"{form.dtype} of shape {form.shape}"
