"""Straight-line Python, which a capture writes and each later call runs.

A call checks dozens of values before it replays. As source, each check costs a few bytecodes.
"""

import re
import threading
from collections.abc import Callable
from typing import Any
from weakref import ref

from aiogpu._compiler.watching import same

_VARIABLE = re.compile(r"\bv[\d_]+\b")


class Script:
    """The body of a function of `args` and `kwargs`, which returns early if a check fails."""

    def __init__(self, frozen: set[int]) -> None:
        self.frozen = frozen  # the origins of the numbers that cannot be traced
        self.lines: list[str] = []
        self.subjects: list[str] = []  # what each line is about, as the user would write it
        self._assigned: dict[str, str] = {}  # each variable's source
        self._thread: int | None = threading.get_ident()
        self._constants: dict[str, Any] = {"same": same}

    def is_being_written(self) -> bool:
        return self._thread == threading.get_ident()

    def close(self) -> None:
        self._thread, self._constants = None, {}

    def constant(self, value: object) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def weak(self, value: object) -> str:
        """As `constant`, for what may lead to a user's object, which a capture must not keep."""
        if not type(value).__weakrefoffset__:
            return self.constant(value)
        return f"{self.constant(ref(value))}()"

    def add(self, line: str, subject: str) -> None:
        self.lines.append(line)
        self.subjects.append(subject)

    def assign(self, source: str, subject: str) -> str:
        """The name of a new variable."""
        name = f"v{len(self.lines)}"
        self.add(f"{name} = {source}", subject)
        self._assigned[name] = source
        return name

    def formula(self, result: str, variable: str) -> str:
        """A function that computes `result` from another value of `variable`, if it follows it."""
        steps: dict[str, list[str]] = {}
        pending = [result]
        while pending:
            if (name := pending.pop()) not in steps and name != variable:
                steps[name] = _VARIABLE.findall(self._assigned.get(name, ""))
                pending += steps[name]
        following = {variable: variable}
        for name in sorted(steps.keys() & self._assigned.keys(), key=lambda name: int(name[1:])):
            if not following.keys().isdisjoint(steps[name]):
                following[name] = f"{name} := {self._assigned[name]}"
        if result not in following:
            return ""
        return f"(lambda {variable}: [{', '.join(following.values())}][-1])"

    def require(self, condition: str, subject: str) -> None:
        self.add(f"if not ({condition}): return {len(self.lines)}", subject)

    def require_value(self, source: str, value: object, subject: str) -> None:
        name = self.constant(value)
        self.require(f"{source} is {name} or same({source}, {name})", subject)

    def require_identity(self, source: str, value: object, subject: str) -> None:
        self.require(f"{source} is {self.weak(value)} is not None", subject)

    def compile(self) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        """The function returns the number of the line that fails or raises, if one does."""
        body = "".join(f"        {line}\n" for line in self.lines)
        handler = "    except Exception as error:\n        return error.__traceback__.tb_lineno - 3"
        source = f"def check(args, kwargs):\n    try:\n{body}{handler}"
        names: dict[str, Any] = {}
        exec(compile(source, "<aiogpu.graph>", "exec"), self._constants, names)
        check: Callable[..., Any] = names["check"]
        return check
