"""Debug mode."""

import asyncio
import inspect

import pytest

import aiogpu
from aiogpu._runtime.observers import observers
from aiogpu.testing import delay
from tests.helpers import SLOW, old_array

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def reports(caplog, monkeypatch):
    monkeypatch.setenv("AIOGPU_DEBUG", "1")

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


def test_follows_asyncios_debug_mode_and_leaves_nothing_behind(caplog):
    async def main():
        x = await old_array(())
        delay(SLOW)
        x.get()
        assert not caplog.text
        with aiogpu.trace():
            asyncio.get_running_loop().set_debug(True)
        delay(SLOW)
        x.get()

    before = list(observers.blocking)
    aiogpu.run(main())
    assert "blocks the event loop" in caplog.text
    assert (observers.blocking, observers.tracer) == (before, None)
    caplog.clear()
