"""Debug mode."""

import asyncio
import inspect

import pytest

import aiogpu
from aiogpu._runtime import debug
from aiogpu._runtime.state import Lane
from aiogpu.testing import delay
from tests.helpers import SLOW, old_array, turns

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def reports(caplog, monkeypatch):
    monkeypatch.setenv("AIOGPU_DEBUG", "1")
    monkeypatch.setattr(debug, "_LIBRARIES", (*debug._LIBRARIES, "tests.simulated."))

    def run(main):
        aiogpu.run(main())
        messages = [record.getMessage() for record in caplog.records if record.name == "aiogpu"]
        caplog.clear()
        return messages

    return run


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


@pytest.mark.parametrize("call", ["float", "get"])
def test_names_the_line_that_blocks_once(reports, call):
    lines = []

    async def main():
        x = await old_array(())
        for _ in range(2):
            delay(SLOW)
            lines.append(next_line())
            float(x) if call == "float" else x.get()

    (report,) = reports(main)
    assert report.startswith(f"{lines[0]} blocks the event loop")


def test_says_nothing_of_calls_that_do_not_block_the_loop(reports):
    async def main():
        x = await old_array(())
        assert float(x) == 0
        delay(SLOW)
        await aiogpu.to_thread(float, x)
        delay(SLOW)
        await aiogpu.download(x)

    assert reports(main) == []


def race(lines, *, ordered=False, parts=(..., ...), writes=True):
    async def main():
        xp = aiogpu.xp
        x, done = await old_array(), asyncio.Event()

        def write():
            lines.append(next_line())
            xp.add(x[parts[0]], 1.0, out=x[parts[0]] if writes else None)

        def read():
            lines.append(next_line())
            return x[parts[1]] * 2.0

        async def writer():
            delay(SLOW)
            aiogpu.launch(write)
            done.set()

        async def reader():
            await (done.wait() if ordered else turns())
            await aiogpu.launch(read)

        await asyncio.gather(
            asyncio.create_task(writer(), name="writer"),
            asyncio.create_task(reader(), name="reader"),
        )

    return main


def test_reports_a_race_with_both_tasks_and_lines(reports, backend):
    lines = []
    (report,) = reports(race(lines))
    write, read = sorted(lines, key=lambda line: int(line.rpartition(":")[2]))
    assert f"task 'writer' writes it at {write}, and task 'reader' reads it at {read}" in report
    if hasattr(backend, "gpu"):
        assert backend.gpu.violations.pop() and not backend.gpu.violations


@pytest.mark.parametrize(
    "options",
    [{"ordered": True}, {"parts": (slice(0, 4, 2), slice(1, 4, 2))}, {"writes": False}],
    ids=["synchronised", "disjoint", "readers"],
)
def test_reports_no_race_where_there_is_none(reports, options):
    assert reports(race([], **options)) == []


def test_follows_asyncios_debug_mode_and_leaves_nothing_behind(caplog):
    plain = Lane.leave

    async def main():
        x = await old_array(())
        assert Lane.leave is plain
        asyncio.get_running_loop().set_debug(True)
        delay(SLOW)
        x.get()

    aiogpu.run(main())
    assert "blocks the event loop" in caplog.text
    assert Lane.leave is plain
    caplog.clear()
