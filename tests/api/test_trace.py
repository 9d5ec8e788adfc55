"""`aiogpu.trace`. Only lower bounds on times are asserted, so a slow machine cannot fail these."""

import asyncio
import gc
import json
import time
import weakref
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest

import aiogpu
from aiogpu import lang
from aiogpu._api.trace import formats, summary
from aiogpu._api.trace.recorder import Span
from aiogpu._runtime.observers import observers
from aiogpu.testing import Latch, delay
from tests import softgpu
from tests.helpers import SLOW, fill_slowly, old_array, read, turns

pytestmark = pytest.mark.usefixtures("installed")


@aiogpu.kernel
def increment(x):
    x[lang.index()] += 1


def work_of(trace, task):
    return [(span.kind, span.name) for span in trace.spans if span.task == task]


async def test_every_kind_of_work_of_a_task_that_is_already_running(xp):
    x, go = await old_array(), asyncio.Event()
    await increment(x, ndrange=4)

    async def worker():
        await go.wait()
        y = await aiogpu.upload(np.ones(4))
        await aiogpu.launch(xp.add, x, y, x)
        await increment(x, ndrange=4)
        await aiogpu.download(x * 2.0)

    task = asyncio.create_task(worker(), name="worker")
    await turns()
    with aiogpu.trace() as trace:
        go.set()
        await task
    await aiogpu.launch(xp.add, x, x)
    assert work_of(trace, "worker") == [
        ("transfer", "upload"),
        ("launch", xp.add.__name__),
        ("launch", "increment"),
        ("plain", "array code"),
        ("transfer", "download"),
    ]
    assert len(trace.spans) == 5
    assert await read(x) == 3


async def test_overlap_and_waits(xp):
    async def consumer(after):
        await aiogpu.launch(xp.zeros, 4, after=after)

    async def producer():
        with Latch() as latch:
            task = asyncio.create_task(consumer(latch), name="consumer")
            await turns()
            await asyncio.sleep(SLOW)
        await task

    with aiogpu.trace() as trace:
        await asyncio.gather(*(asyncio.create_task(producer(), name="producer") for _ in "ab"))
    latches = [span for span in trace.spans if span.task == "producer"]
    assert len({span.row for span in latches}) == 2
    assert max(span.start for span in latches) < min(span.end for span in latches)
    assert trace.concurrency > 1
    waits = [span for span in trace.spans if span.kind == "wait" and span.task == "consumer"]
    assert {span.name for span in waits} == {f"{latches[0].name} of producer"}
    assert max(span.end - span.start for span in waits) > SLOW / 2
    assert f"consumer for {latches[0].name} of producer" in str(trace)


async def test_a_launch_that_waits_for_a_new_array_counts_once(xp):
    box = []

    def double(x):
        return x * 2.0

    async def make():
        box.append(xp.empty(4))
        await fill_slowly(box[0])

    async def use():
        await turns()
        await aiogpu.launch(double, box[0])

    with aiogpu.trace() as trace:
        await asyncio.gather(use(), make())
    assert " 1  double" in str(trace)


async def test_it_keeps_no_result_and_follows_a_change_of_name(xp):
    async def worker():
        await delay(0)
        asyncio.current_task().set_name("renamed")
        return await aiogpu.launch(xp.zeros, 4)

    with aiogpu.trace() as trace:
        result = weakref.ref(await asyncio.create_task(worker()))
        await turns()
        aiogpu.memory()  # lets go of what was held for PyTorch, if that is loaded
        assert result() is None
    assert [span.task for span in trace.spans] == ["renamed"] * 2


@pytest.mark.softgpu
@pytest.mark.backends("cuda")
async def test_nvtx_ranges_and_the_drivers_events(xp, monkeypatch):
    nvtx = mock.Mock(wraps=SimpleNamespace(**vars(xp.cuda.nvtx)))
    for name in ("RangePush", "RangePop"):
        monkeypatch.setattr(xp.cuda.nvtx, name, getattr(nvtx, name))
    gc.collect()
    before = softgpu.timed_events()

    async def worker():
        await turns(1)
        await aiogpu.launch(xp.add, xp.zeros(4), 1.0)

    with aiogpu.trace() as trace:
        await asyncio.create_task(worker(), name="a\0b")
    push, pop = mock.call.RangePush, mock.call.RangePop()
    assert nvtx.mock_calls == [push("a\ufffdb: array code"), pop, push("a\ufffdb: cupy_add"), pop]
    assert softgpu.timed_events() > before
    del trace
    gc.collect()
    assert softgpu.timed_events() == before


@pytest.mark.softgpu
@pytest.mark.backends("cuda")
async def test_a_fault_reaches_the_task_and_leaves_the_trace_readable(set_fault):
    async def worker():
        await delay(0)
        assert len(trace.spans) == 1
        set_fault()
        await aiogpu.launch(int)

    with aiogpu.trace() as trace, pytest.raises(aiogpu.DeviceError):
        await asyncio.create_task(worker())
    assert len(trace.spans) == 1


async def test_threads_graphs_and_large_transfers(xp):
    @aiogpu.graph
    async def doubled(x):
        return x * 2.0

    async def worker():
        x = await aiogpu.upload(np.ones(1 << 22))
        assert await read(await doubled(x[:4])) == 2
        await aiogpu.to_thread(lambda: (x + x).get())

    with aiogpu.trace() as trace:
        await asyncio.create_task(worker(), name="worker")
    work = work_of(trace, "worker")
    assert work[0] == ("transfer", "upload") and work[-1] == ("plain", "array code")
    assert trace.spans[0].end - trace.spans[0].start > 32e6 / 1e12  # no bus carries 1 TB/s
    assert ("launch", "doubled") in work or aiogpu.backend() == "cpu"


async def test_looking_never_waits_and_memory_is_bounded(xp):
    with aiogpu.trace(limit=3) as trace, Latch():
        for _ in range(5):
            delay(0)
        assert trace.spans == []
        assert "Not shown: 3" in str(trace) and "Not recorded: 3" in str(trace)
    await aiogpu.synchronize()
    assert len(trace.spans) == 3


async def test_it_leaves_nothing_behind(backend, xp):
    def hooks():
        owners = (backend, xp.ndarray)
        return [{k: v for k, v in vars(owner).items() if callable(v)} for owner in owners]

    before = hooks()
    with pytest.raises(aiogpu.AiogpuError, match="another trace"), aiogpu.trace(), aiogpu.trace():
        pass
    assert hooks() == before and observers.tracer is None
    with aiogpu.trace() as trace:
        assert "No finished device work" in trace._repr_html_()


async def test_names_stay_text_in_every_format(xp, tmp_path):
    name = "</title><script>&\"'\x1b\ud800é"
    shown = name.replace("\x1b\ud800", "\ufffd\ufffd")

    async def worker():
        def function():
            pass

        function.__name__ = name
        await aiogpu.launch(function)

    with aiogpu.trace() as trace:
        await asyncio.create_task(worker(), name=name)
    for suffix in ("json", "svg", "html"):
        trace.save(tmp_path / f"a.{suffix}")
    thread, _, launch = json.loads((tmp_path / "a.json").read_bytes())["traceEvents"]
    assert thread["args"]["name"] == launch["name"] == shown
    assert shown in "".join(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert b"<script" not in (tmp_path / "a.html").read_bytes()
    with pytest.raises(ValueError, match=r"\.json, \.svg or \.html"):
        trace.save(tmp_path / "a.png")


def test_concurrency_leaves_out_gaps_and_waits():
    times = [("launch", 0, 2), ("wait", 0, 9), ("plain", 1, 2), ("launch", 8, 9)]
    spans = [Span(n, "t", kind, "f", *ends) for n, (kind, *ends) in enumerate(times)]
    assert summary.concurrency(spans) == pytest.approx(4 / 3)


def test_a_picture_does_not_grow_with_the_trace():
    spans = [Span(n % 2, "t", "launch", "f", n, n + 0.5) for n in range(20_000)]
    assert formats.svg(spans).count("<rect") < 2000


async def test_the_rows_of_a_map_are_named_after_its_function(xp):
    with aiogpu.trace() as trace:
        assert len([y async for y in aiogpu.map(xp.ones, [1, 2])]) == 2
    assert {span.task for span in trace.spans} == {"ones"}


async def test_a_row_is_named_after_its_coroutine_and_a_thread_has_a_span(xp):
    def model():
        xp.ones(4).get()  # so the device has begun the span
        time.sleep(0.01)

    async def answer():
        await aiogpu.to_thread(model)

    with aiogpu.trace() as trace:
        await asyncio.gather(answer(), answer())
    spans = [span for span in trace.spans if span.kind == "launch"]
    assert [(span.task, span.name) for span in spans] == [("answer", "model")] * 2
    assert spans[0].row != spans[1].row and all(span.end - span.start > 0.009 for span in spans)
