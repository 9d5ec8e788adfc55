"""Checks what a graph's kernels read of Python: their arguments' fields, and their constants."""

import dataclasses
import functools
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

from aiogpu._api.graph import libraries
from aiogpu._api.graph.reads import Reads
from aiogpu._compiler.watching import Path, Reader, Watches, same
from aiogpu._runtime.traced import Traced, trace


class Kernels:
    """The compiler knows how to read each constant again, so its readers go into the script."""

    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self._script = reads.script
        self._watches: dict[Watches, Any] = {}  # and the kernel of each
        self._numbers: dict[tuple[Path, str], tuple[Any, Reader, Any]] = {}
        self._fixed: list[tuple[Any, Reader]] = []  # numbers that were not traced
        self.token = _Token()
        """The kernels keep their readers for as long as this lives."""

    def arguments(self, args: tuple[Any, ...]) -> None:
        """Use all that a launch takes out of these."""
        reads, pending, seen = self._reads, list(args), set()
        while pending:
            if id(value := pending.pop()) in seen:
                continue
            seen.add(id(value))
            kind = type(value)
            if issubclass(kind, tuple):
                pending += value
            elif dataclasses.is_dataclass(kind):
                for name in (*(f.name for f in dataclasses.fields(kind)), *_attributes(value)):
                    reads.attributes.use(name, ())
                    pending.append(getattr(value, name))
            elif kind is MethodType:
                pending += value.__func__, value.__self__
            elif kind is functools.partial:
                pending += value.func, *value.args, *value.keywords.values()
            elif kind is FunctionType and not libraries.is_library(value.__module__):
                code = value.__code__
                for name in code.co_freevars if reads.functions.enter(code) else ():
                    reads.functions.use_cell(code, name, ())
                pending += (cell.cell_contents for cell in value.__closure__ or ())
                pending += *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()

    def number(self, kernel: Any, path: Path, reader: Reader, value: Any) -> Any:
        """For a constant that has been seen to change, and so is passed at each launch."""
        if type(value) is Traced:
            return value
        if (key := (path, repr(value))) not in self._numbers:
            script, subject = self._script, _subject(kernel)
            if (origin := hash(key[0])) in script.frozen:
                self._fixed.append((kernel, reader))
                self._numbers[key] = kernel, reader, value
            else:
                source = script.assign(f"{self._kept(kernel, reader)}()", subject)
                self._numbers[key] = kernel, reader, trace(value, script, source, subject, origin)
        return self._numbers[key][2]

    def constants(self, kernel: Any, watches: Watches) -> None:
        self._watches[watches] = kernel

    def overwritten(self) -> set[Any]:
        """Call this before the function's writes are undone, and pass the result to `finish`."""
        return {key for holder in self._reads.holders.values() for key in holder.changes()}

    def finish(self, overwritten: set[Any]) -> None:
        """What the function wrote itself follows from its reads. The rest must be as it is now."""
        script = self._script
        for (path, _), (_, reader, number) in self._numbers.items():
            if type(number) is Traced and (
                path[-1] in overwritten or not same(reader(), number.value)
            ):
                number.freeze()
        for kernel, reader in self._fixed:
            source = script.assign(f"{self._kept(kernel, reader)}()", _subject(kernel))
            script.require_value(source, reader(), _subject(kernel))
        for watches, kernel in self._watches.items():
            script.require(f"{self._kept(kernel, watches.anew().hold)}()", _subject(kernel))
            for reader in watches.objects.values():
                source = script.assign(f"{self._kept(kernel, reader)}()", _subject(kernel))
                self._reads.tell_apart(reader(), source, _subject(kernel))

    def _kept(self, kernel: Any, reader: Reader) -> str:
        """A reader leads to the kernel's closure, and so perhaps to an object that is dropped."""
        readers = vars(kernel).setdefault("_read_by_graphs", WeakKeyDictionary())
        readers.setdefault(self.token, []).append(kept := functools.partial(reader))
        return self._script.weak(kept)


class _Token:
    pass


def _attributes(value: Any) -> list[str]:
    return list(getattr(value, "__dict__", ()))


def _subject(kernel: Any) -> str:
    return f"a constant of the kernel {kernel.__name__}"
