"""Says why a call is not replayed, or is refused, in terms of the user's function and line."""

import functools
import inspect
import linecache
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aiogpu._api.graph.libraries import is_library
from aiogpu._errors import AiogpuError, Uncapturable, Unreplayable


class Problem(NamedTuple):
    reason: str
    file: str
    line: int
    kind: type[BaseException] = Unreplayable


class Target:
    """The decorated function, which may be a bound method or a partial."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = inner = function
        while isinstance(inner, functools.partial):
            inner = inner.func
        inner = inspect.unwrap(inner)
        code = getattr(inner, "__code__", None)
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        self.where = (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)
        self._module = inner.__module__
        self.parameters = [
            parameter.name
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]

    def problem(self, reason: str) -> Problem:
        return Problem(reason, *self.where)

    def warn(self, problem: Problem) -> None:
        message = (
            f"The graph {self.name} runs at the speed of plain code, because {problem.reason}. "
            "Move that part out of the function, and pass in numbers and device arrays"
        )
        warnings.warn_explicit(message, RuntimeWarning, problem.file, problem.line, self._module)

    def refuse(self, error: BaseException) -> None:
        """If this is about a call that no graph may make, raise an error that shows its line."""
        cause = next((leaf for leaf in _leaves(error) if isinstance(leaf, Uncapturable)), None)
        if cause is None:
            return
        message = (
            f"The graph {self.name} cannot capture {cause}. Do that before or after calling it"
        )
        for frame, number in reversed(list(traceback.walk_tb(cause.__traceback__))):
            if not is_library(frame.f_globals.get("__name__")):
                file = frame.f_code.co_filename
                text = linecache.getline(file, number).strip()
                message += f'\n  File "{file}", line {number}\n    {text}'
                break
        raise AiogpuError(message) from cause


def problem_of(error: BaseException, where: tuple[str, int]) -> Problem:
    error = next(_leaves(error))
    return Problem(_reason(error), *where, type(error))


def _reason(error: BaseException) -> str:
    if isinstance(error, Unreplayable):
        return str(error)
    if isinstance(error, Uncapturable):
        return f"CUDA cannot capture {error}"
    return f"capturing it raised {type(error).__name__}: {error}"


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    else:
        yield error
