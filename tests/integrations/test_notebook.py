"""Cells on a real ipykernel."""

import json
import re

import pytest

from tests.helpers import ROOT

pytest.importorskip("ipykernel")
from tests.integrations.kernel_client import notebook

START = """
%load_ext aiogpu
import asyncio, aiogpu
from aiogpu import xp
from aiogpu.testing import Latch, delay, fail
x = xp.zeros(4)
x.fill(1.0), x + x
await delay(0)
"""


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def chosen(request):
    return {"AIOGPU_BACKEND": request.param}


@pytest.fixture(scope="module")
def cells(chosen):
    with notebook(**chosen) as running:
        assert running.run(START).error is None
        yield running


def test_cells_follow_one_another_on_the_device(cells):
    assert cells.run("latch = Latch(); aiogpu.launch(x.fill, 3.0);").error is None
    assert cells.run("y = aiogpu.download(x); y").text == "<Launch download pending>"
    assert cells.run("latch.release(); print(await y)").text == "[3. 3. 3. 3.]\n"


@pytest.mark.parametrize(
    "cell",
    [
        "%%time\ndelay(0.2);",
        "%time delay(0.2);",
        "%%time\nawait asyncio.sleep(0)\ndelay(0.2);",
        "%timeit -n1 -r1 delay(0.2)",
        "%time await asyncio.sleep(0); delay(0.2); None",
        "%timeit -n 1 -r1 await delay(0.1); delay(0.1)",
        "%%timeit -n1 -r1 seconds = await asyncio.sleep(0, 0.2)\ndelay(seconds)",
    ],
)
def test_timings_include_the_device(cells, cell):
    number, unit = re.search(r"(?:Wall time: |^)([\d.]+) (\S+)", cells.run(cell).text).groups()
    assert unit == "s" or (unit == "ms" and float(number) >= 199)


def test_timed_code_keeps_its_scope_and_its_value(cells):
    cells.run("def f(local):\n    value = %time local + 1\n    return value")
    assert cells.run("f(41)").text.endswith("42")
    cells.run(
        "async def g(local):\n    value = %time await aiogpu.launch(abs, local)\n    return value"
    )
    assert cells.run("await g(-42)").text.endswith("42")
    assert cells.run("%time y = await aiogpu.launch(abs, -7)\ny").text.endswith("7")
    assert cells.run("a, b = %time await aiogpu.launch(divmod, 7, 2)\na, b").text.endswith("(3, 1)")
    assert cells.run("%%time\nz = %pwd\nawait delay(0)\ntype(z)").text.endswith("str")
    assert "Launch" not in cells.run("%%time\nawait delay(0)\ndelay(0);").text
    assert cells.run("t = %timeit -oq -n3 -r2 await delay(0)\nt.loops, t.repeat").text == "(3, 2)"
    assert cells.run("%timeit await fail(KeyError(7))").error == "KeyError: 7"


def test_a_string_that_looks_like_a_magic_stays_text(cells):
    assert cells.run('print("""\n%time await x\n""")').text == "\n%time await x\n\n"


def test_background_tasks_run_on_and_hold_no_cell_up(cells):
    cells.run("""
async def background():
    global held
    await delay(0.01)
    await (held := Latch())
task = asyncio.create_task(background())
""")
    while cells.run("held").error:  # cells that do not await
        pass
    assert cells.run("%time x + x;\nawait aiogpu.download(x)\nprint(held.done())").text.endswith(
        "False\n"
    )
    assert cells.run("held.release(); await task").error is None


@pytest.mark.parametrize(
    "wait", ["await latch", "await asyncio.sleep(0)", "await asyncio.Event().wait()"]
)
def test_an_interrupt_ends_the_wait_and_nothing_else(cells, wait):
    cell = f"latch = Latch(30)\nasyncio.get_running_loop().call_later(0.1, print, 'now')\n{wait}"
    reply = cells.run(cell, interrupt_at="now")
    assert "Cancelled" in reply.error and "_api" not in reply.traceback
    assert cells.run("print(latch.done()); latch.release(); await latch").text == "False\n"


@pytest.mark.parametrize("first", ["", "await asyncio.sleep(0)\n"])
def test_an_error_that_nobody_awaits_fails_a_cell(cells, first):
    errors = [
        cells.run(cell).error
        for cell in (f"{first}fail(KeyError(7));", "await aiogpu.synchronize()", "await delay(0)")
    ]
    assert list(filter(None, errors)) == ["KeyError: 7"] and errors[-1] is None


def test_the_first_cell_can_be_interrupted_and_followed(chosen):
    with notebook(**chosen) as fresh:
        cell = "latch = Latch(30)\nasyncio.get_running_loop().call_later(0.1, print, 'now')\n"
        assert "Cancelled" in fresh.run(f"{START}{cell}await latch", interrupt_at="now").error
        assert fresh.run("aiogpu.synchronize()").text == "<Launch synchronize pending>"
        assert "MiB in use" in fresh.run("aiogpu.memory()").text
        fresh.run("latch.release()")


def test_an_error_that_the_first_cell_leaves_is_not_lost(chosen):
    with notebook(**chosen) as fresh:
        first = "import aiogpu, asyncio\naiogpu.testing.fail(KeyError(7))\nawait asyncio.sleep(0)"
        assert fresh.run(first).error is None
        assert fresh.run("await aiogpu.synchronize()").error == "KeyError: 7"


def test_the_tour(chosen):
    tour = json.loads((ROOT / "examples/tour.ipynb").read_text())
    with notebook(**chosen) as fresh:
        code = ("".join(cell["source"]) for cell in tour["cells"] if cell["cell_type"] == "code")
        replies = [fresh.run(cell.replace("(512, 1)", "(4, 1)")) for cell in code]  # for softgpu
    assert [reply.error for reply in replies] == [None] * len(replies)
    assert not any("Warning" in reply.text or "Task-" in str(reply.shown) for reply in replies)
    shown = [data for reply in replies for data in reply.shown]
    assert any("<svg" in data.get("text/html", "") for data in shown)
    assert len({data["image/png"] for data in shown if "image/png" in data}) > 1
