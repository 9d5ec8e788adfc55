"""`%time` and `%timeit` for code that awaits, which IPython's own cannot run.

Such a magic is rewritten as an await of one of these coroutines, once IPython has made it a call.
"""

import ast
import getopt
import inspect
import re
import time
from collections.abc import Callable
from types import CodeType
from typing import Any

from aiogpu._api.launch import synchronize
from aiogpu._api.trace.summary import duration
from aiogpu._startup import started

_MAGIC = re.compile(r"get_ipython\(\)\.run_(?:line|cell)_magic(\('time(?:it)?', .*\))$")
_OPTIONS = re.compile(r"((?:-[oqtc]*(?:[nrpv]\s*\w+|[oqtc])(?:\s+|$))*)(.*)", re.DOTALL)
_ENOUGH = 0.2  # seconds for each run of %timeit, as in IPython
_TEMPLATE = """
async def _timed(_loops, _clock, _settled):
    _setup
    await _settled()
    _began = _clock()
    for _ in range(_loops):
        _statement
    await _settled()
    return _clock() - _began
"""


def rewritten(to_python: Callable[[str], str], lines: list[str]) -> list[str]:
    return [_MAGIC.sub(lambda call: _as_an_await(to_python, call), line) for line in lines]


def _as_an_await(to_python: Callable[[str], str], call: re.Match[str]) -> str:
    try:
        name, line, *cell = ast.literal_eval(call[1])
    except (SyntaxError, ValueError):  # the user wrote this call
        return call[0]
    options, code = "", line
    if name == "timeit" and (parts := _OPTIONS.fullmatch(line)):
        options, code = parts.groups()
    texts = [to_python(text) for text in (*cell, code)]  # a cell's first line is its set-up
    if not any(map(_awaits, texts)):
        return call[0]
    listed = ", ".join(map(repr, (options, *texts) if name == "timeit" else texts[:1]))
    return f"await __import__('aiogpu')._integrations.timing.{name}_(globals(), locals(), {listed})"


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
    last: ast.expr = ast.Constant(None)
    if isinstance(end := tree.body[-1], ast.Expr) and not code.rstrip().endswith(";"):
        last, tree.body = end.value, tree.body[:-1]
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
    scope: dict[str, Any], local: dict[str, Any], flags: str, code: str, setup: str = ""
) -> Any:
    from IPython.core.magics.execution import TimeitResult

    options = dict(getopt.getopt(flags.split(), "n:r:p:v:oqtc")[0])
    template: Any = ast.parse(_TEMPLATE)
    body = template.body[0].body
    body[3].body = ast.parse(code).body or [ast.Pass()]
    body[:1] = ast.parse(setup).body
    names = {**scope, **local}
    exec(_compile(ast.fix_missing_locations(template)), names)
    timed = names["_timed"]
    clock = time.process_time if "-c" in options else time.perf_counter

    loops = int(options.get("-n", 0))
    if not loops:
        for loops in (10**n for n in range(10)):
            if await timed(loops, clock, _settled) >= _ENOUGH:
                break
    runs = [await timed(loops, clock, _settled) for _ in range(int(options.get("-r", 7)))]
    best, worst, digits = min(runs) / loops, max(runs) / loops, int(options.get("-p", 3))
    result = TimeitResult(loops, len(runs), best, worst, runs, 0.0, digits)
    if "-q" not in options:
        print(result)
    if "-v" in options:
        scope[options["-v"]] = result
    return result if "-o" in options else None
