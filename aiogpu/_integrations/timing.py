"""`%time` and `%timeit` for code that awaits, which IPython's own cannot run.

Such a magic is rewritten as an await of one of these coroutines, before IPython sees it.
"""

import ast
import getopt
import inspect
import re
import time
from types import CodeType
from typing import Any

from aiogpu._api.launch import synchronize
from aiogpu._api.trace.summary import duration
from aiogpu._startup import started

_LINE = re.compile(r"(\s*(?:[\w.]+\s*=\s*)?)%(time|timeit)\s+(.*\bawait\b.*|.*\basync\b.*)\s*")
_OPTIONS = re.compile(r"((?:-[oqtc]*(?:[nrpv]\s*\w+|[oqtc])(?:\s+|$))*)(.*)", re.DOTALL)
_ENOUGH = 0.2  # seconds for each run of %timeit, as in IPython
_TEMPLATE = """
async def timed(_loops, _clock, _settled):
    _setup
    await _settled()
    _began = _clock()
    for _ in range(_loops):
        _statement
    await _settled()
    return _clock() - _began
"""


def rewritten(lines: list[str]) -> list[str]:
    if lines and (head := re.fullmatch(r"%%timeit\b(.*)\s*", lines[0])):
        options, setup = _split(head[1].strip())
        if _awaits(body := "".join(lines[1:])) or _awaits(setup):
            return [_call("timeit", body, options, setup)]
    return list(map(_rewritten_line, lines))


def _rewritten_line(line: str) -> str:
    if magic := _LINE.fullmatch(line):
        before, name, rest = magic.groups()
        options, code = _split(rest) if name == "timeit" else ("", rest)
        if _awaits(code):
            return before + _call(name, code, *([options] if options else []))
    return line


def _split(line: str) -> tuple[str, str]:
    """A magic's options, and its code."""
    options, code = _OPTIONS.fullmatch(line).groups()  # type: ignore[union-attr]
    return options, code


def _call(name: str, *texts: str) -> str:
    arguments = ", ".join(map(repr, texts))
    module = "__import__('aiogpu')._integrations.timing"
    return f"await {module}.{name}_(globals(), locals(), {arguments})\n"


def _compile(code: Any, mode: str = "exec") -> CodeType:
    compiled: CodeType = compile(code, "<timed code>", mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    return compiled


def _awaits(code: str) -> bool:
    try:
        return bool(_compile(code).co_flags & inspect.CO_COROUTINE)
    except SyntaxError:
        return False


async def _settled() -> None:
    if started():
        await synchronize()


async def time_(scope: dict[str, Any], local: dict[str, Any], code: str) -> Any:
    tree = ast.parse(code)
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)  # type: ignore[attr-defined]
    parts = _compile(tree), _compile(ast.fix_missing_locations(ast.Expression(last)), "eval")
    await _settled()
    began = time.perf_counter()
    for part in parts:
        value = eval(part, scope, local)
        if part.co_flags & inspect.CO_COROUTINE:
            value = await value
    await _settled()
    print(f"Wall time: {duration(time.perf_counter() - began)}")
    return value


async def timeit_(
    scope: dict[str, Any], local: dict[str, Any], code: str, flags: str = "", setup: str = ""
) -> Any:
    from IPython.core.magics.execution import TimeitResult

    options = dict(getopt.getopt(flags.split(), "n:r:p:v:oqtc")[0])
    template: Any = ast.parse(_TEMPLATE)
    body = template.body[0].body
    body[3].body = ast.parse(code).body or [ast.Pass()]
    body[:1] = ast.parse(setup).body
    names = {**scope, **local}
    exec(_compile(ast.fix_missing_locations(template)), names, made := {})  # type: ignore[var-annotated]
    clock = time.process_time if "-c" in options else time.perf_counter

    loops = int(options.get("-n", 0))
    if not loops:
        for loops in (10**n for n in range(10)):
            if await made["timed"](loops, clock, _settled) >= _ENOUGH:
                break
    runs = [await made["timed"](loops, clock, _settled) for _ in range(int(options.get("-r", 7)))]
    best, worst, digits = min(runs) / loops, max(runs) / loops, int(options.get("-p", 3))
    result = TimeitResult(loops, len(runs), best, worst, runs, 0.0, digits)
    if "-q" not in options:
        print(result)
    if "-v" in options:
        scope[options["-v"]] = result
    return result if "-o" in options else None
