"""Combines the ranks' numbers and arrays, with NumPy's results on any number of ranks."""

from __future__ import annotations

import contextlib
import functools
import numbers
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import aiogpu
from aiogpu._mpi import datatypes
from aiogpu._mpi.meetings import Meeting, Team
from aiogpu._mpi.requests import Polled, Request
from aiogpu._mpi.values import Form, Sharing, Snapshot
from aiogpu._mpi.world import MPI

_NAMES = ("sum", "prod", "min", "max", "any", "all")
_BITWISE = ("MPI.BAND", "MPI.BOR", "MPI.BXOR")
_LOGICAL = ("any", "all", "MPI.LXOR")
# Each op as mpi4py's users spell it, as MPI runs it on what we encode, and as Python runs it.
_OPERATIONS: dict[str, tuple[str, str, Any]] = {
    "sum": ("SUM", "SUM", operator.add),
    "prod": ("PROD", "PROD", operator.mul),
    "min": ("MIN", "MIN", min),
    "max": ("MAX", "MAX", max),
    "any": ("LOR", "MAX", None),
    "all": ("LAND", "MIN", None),
    "MPI.LXOR": ("LXOR", "BXOR", None),
    "MPI.BAND": ("BAND", "BAND", operator.and_),
    "MPI.BOR": ("BOR", "BOR", operator.or_),
    "MPI.BXOR": ("BXOR", "BXOR", operator.xor),
}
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
            op = getattr(MPI, _OPERATIONS[self._op][1]) if isinstance(self._op, str) else self._op
            joined = np.concatenate([t.data for t in terms]) if terms[1:] else terms[0].data
            start = 0
            for term in terms:
                term.data = joined[start : (start := start + term.data.size)]
            requests += [
                Request(self._team.comm.Iallreduce(MPI.IN_PLACE, piece, op), piece)
                for piece in datatypes.pieces(joined)
            ]
        if any(term.is_mixed for term in self._terms):
            # Only a number's own rank knows whether it fits the dtype of the others' arrays.
            problem = next((term.problem for term in self._terms if term.problem), None)
            requests.append(
                Meeting(self._team, "allreduce", problem=problem, continues=self._meeting)
            )
        return requests


class _Term:
    """A number or an array. `form` is first what this rank gave, and then that of the result."""

    data: NDArray[Any]  # what MPI works on
    is_mixed = False  # whether it is a number on some ranks, and an array on others
    problem: Exception | None = None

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
        if op in _BITWISE and self.form.dtype.kind not in "biu" and type(self.number) is not int:
            kind = self.form.dtype if self._snapshot else type(self.number).__name__
            raise TypeError(f"{op} takes integers or bools, not {kind}")
        if not isinstance(op, str) and self.form.dtype == object:
            raise TypeError(f"an MPI.Op of your own cannot take {value!r}: MPI has no such type")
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
        self.is_mixed = bool(arrays and dtypes)
        if self._op in _LOGICAL:
            dtype = np.dtype(bool)
        elif self._op in ("sum", "prod") and dtype.kind == "b":
            dtype = np.dtype(np.int64)
        self.form = (self.form if self._snapshot else model)._replace(dtype=dtype)

    def encode(self) -> NDArray[Any]:
        given = self._snapshot.flat() if self._snapshot else [self._fitting_number()]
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

    def _fitting_number(self) -> Any:
        """Zero if it does not fit, since this rank must take part before it can tell the others."""
        if not self.is_mixed:
            return self.number
        dtype = self.form.dtype
        with contextlib.suppress(ArithmeticError, TypeError, ValueError), np.errstate(over="raise"):
            cast = np.array(self.number, dtype).item()
            if dtype.kind not in "iu" or cast == self.number:
                return cast
        self.problem = OverflowError(
            f"allreduce() cannot fit {self.number!r} into the {dtype} of another rank's array: "
            "pass a number on every rank, or give the array a wider dtype"
        )
        return 0

    def _is_ordered_as_integers(self) -> bool:
        return self._op in ("min", "max") and self.form.dtype.kind == "f"


def _operation(op: Any) -> Any:
    """A key of `_OPERATIONS`, or an op that the user has made with `MPI.Op.Create`."""
    if MPI and isinstance(op, MPI.Op):
        if op and not op.is_predefined:
            return op
        for name, (spelling, _, _) in _OPERATIONS.items():
            if op == getattr(MPI, spelling):
                return name
        raise ValueError(
            "allreduce() takes MPI's arithmetic, logical and bitwise ops, or one of your own. "
            "For MPI.MAXLOC, write max(await mpi.allgather((value, mpi.rank())))"
        )
    if not isinstance(op, str) or op not in _NAMES:
        raise ValueError(f"unknown op {op!r}: it is one of {', '.join(_NAMES)}")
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
    if op in ("min", "max") and (nans := [number for number in column if number != number]):
        return nans[0]
    return functools.reduce(_OPERATIONS[op][2], column)


def _order_keeping(bits: NDArray[Any]) -> NDArray[Any]:
    """Turns the bits of floats into integers of the same order, and back. Both ends are NaN."""
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _describe(form: Form) -> str:
    return "a number" if form.kind == "number" else f"{form.dtype} of shape {form.shape}"
