"""Threads, signal handlers and finalizers that use a function's objects while it is captured."""

import asyncio
import collections
import contextlib
import copy
import functools
import gc
import queue
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import aiogpu
from aiogpu._api.graph import alone
from tests.api.graph.both_ways import plain, replayed, seen
from tests.helpers import python

recording = pytest.importorskip("aiogpu._cuda.graphs.recording")  # which needs CuPy
pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.backends("cuda")]


@pytest.fixture
def company():
    """A capture looks after threads only if there are some when it starts."""
    (idle := threading.Timer(60, int)).start()
    yield
    idle.cancel()
    idle.join()


class Solver:
    def __init__(self, xp):
        self.u, self.dt, self.steps, self.log = xp.zeros(2), 1.0, 0, []

    async def step(self):
        self.u = self.u + self.dt
        self.dt *= 2
        self.steps += 1
        self.log.append("step")
        await asyncio.create_task(asyncio.sleep(0), name="interruption")

    def state(self):
        return seen([self.u, self.dt, self.steps, self.log])


@contextlib.contextmanager
def in_each_rehearsal(interrupt):
    """A task factory is not taken for a part of the function."""

    def factory(loop, coro, **options):
        if coro.__name__ == "sleep":
            interrupt()
        return asyncio.Task(coro, loop=loop, **options)

    (loop := asyncio.get_running_loop()).set_task_factory(factory)
    try:
        yield
    finally:
        loop.set_task_factory(None)


@contextlib.contextmanager
def in_each_replay(interrupt, monkeypatch):
    """Between its checks and its assignments."""
    launch = recording.graphLaunch
    with monkeypatch.context() as patch:
        patch.setattr(recording, "graphLaunch", lambda *args: (interrupt(), launch(*args)))
        yield


async def expected(xp, change, calls):
    """The state if the change comes after each of some calls."""
    solver = Solver(xp)
    for _ in range(calls):
        await solver.step()
        change(solver)
    return solver.state()


def control(solver):
    assert type(solver.dt) is float and type(solver.log) is list
    solver.dt = 0.25
    solver.steps += 100
    solver.log.append(solver.u.get().tolist())


def in_one_line(solver, wake):
    solver.dt = wake.get()


@pytest.mark.parametrize("start", ["waiting", "new", "to_thread"])
async def test_a_threads_changes_are_neither_lost_nor_repeated(xp, start, company):
    def job():
        wake.get()
        control(solver)

    def interrupt():
        wake.put(None)
        if start == "new" and not thread.ident:
            thread.start()
        time.sleep(0.01)

    solver, step = Solver(xp), aiogpu.graph(Solver.step)
    for _ in range(2):  # the second capture has stand-ins
        wake, thread = queue.SimpleQueue(), threading.Thread(target=job)
        if start == "waiting":
            thread.start()
        elif start == "to_thread":
            task = asyncio.create_task(aiogpu.to_thread(job))
            await asyncio.sleep(0.01)
        with in_each_rehearsal(interrupt):
            await step(solver)
        await task if start == "to_thread" else thread.join()
    await step(solver)
    control(solver)
    assert solver.state() == await expected(xp, control, 3)
    assert (step.stats.captures, step.stats.plain_runs) == (2, 0)


async def test_a_thread_stops_in_the_middle_of_a_line_and_of_a_librarys_code(xp):
    solver, step, wake = Solver(xp), aiogpu.graph(Solver.step), queue.SimpleQueue()
    first, timer = solver.u, threading.Timer(60, solver.log.append, ["timer"])
    timer.finished.wait = lambda _: wake.get()
    threads = timer, threading.Thread(target=in_one_line, args=(solver, wake))
    for thread in threads:
        thread.start()
    time.sleep(0.01)
    with in_each_rehearsal(lambda: (wake.put(0.25), wake.put(0.25), time.sleep(0.01))):
        await step(solver)
    for thread in threads:
        thread.join()
    assert (solver.dt, solver.log) == (0.25, ["step", "timer"])
    solver.dt, solver.steps, solver.log = 1.0, 0, []
    solver.u = first
    await step(solver)
    assert (solver.dt, solver.log, step.stats.captures) == (2.0, ["step"], 1)


async def test_a_thread_that_never_rests_sees_only_whole_steps(xp):
    def watch():
        sys.settrace(tracer)
        while not done:
            views.append(copy.copy(solver))
            solver.log.append("look")
        views.append(sys.gettrace() if (lambda: True)() else None)

    def tracer(*_):
        return None

    solver, step, views, done = Solver(xp), aiogpu.graph(Solver.step), [], []
    (thread := threading.Thread(target=watch)).start()
    try:
        with in_each_rehearsal(lambda: time.sleep(0.001)):
            for _ in range(4):
                await step(solver)
    finally:
        done.append(True)
        thread.join()
    assert views.pop() is tracer and not step.stats.plain_runs
    assert collections.Counter(solver.log) == {"step": 4, "look": len(views)}
    assert {(type(view.dt), type(view.log)) for view in views} == {(float, list)}
    assert (steps := [view.steps for view in views]) == sorted(steps)
    for u in {id(view.u): view.u for view in views}.values():
        assert float(u[0]) in (0, 1, 3, 7, 15)


async def test_a_thread_that_calls_nothing_is_not_left_traced(xp):
    def wait():
        wake.get()
        tracers.append((sys.gettrace(), sys._getframe().f_trace))

    wake, tracers = queue.SimpleQueue(), []
    (thread := threading.Thread(target=wait)).start()
    time.sleep(0.01)
    await aiogpu.graph(Solver.step)(Solver(xp))
    wake.put(None)
    thread.join()
    assert tracers == [(None, None)] or threading.gettrace()  # as under coverage


async def test_a_threads_own_tracer_misses_no_call_or_return(xp, company):
    def tracer(frame, event, arg):
        if frame.f_code.co_name == "wait" and event != "line":
            events.append(event)
        return tracer

    def wait():
        wake.get()

    def job():
        sys.settrace(tracer)
        for _ in range(2):
            wait()

    events, wake = [], queue.SimpleQueue()
    (thread := threading.Thread(target=job, name="aiogpu-goes-on")).start()
    time.sleep(0.01)
    with in_each_rehearsal(lambda: (wake.put(None), wake.put(None), time.sleep(0.01))):
        await aiogpu.graph(Solver.step)(Solver(xp))
    thread.join()
    assert events == ["call", "return"] * 2


def test_a_program_without_threads_of_its_own_is_not_stepped():
    done = python(
        """
        import aiogpu, numpy
        from aiogpu._api.graph import alone

        @aiogpu.graph
        async def double(x):
            return x + x

        async def main():
            await double(await aiogpu.upload(numpy.ones(600_000)))
            assert double.stats.captures == 1

        alone.stepping = None
        aiogpu.run(main())
        """,
        AIOGPU_BACKEND="cuda",
    )
    assert done.returncode == 0, done.stderr


async def test_a_capture_that_waits_for_a_thread_does_not_hang(xp, monkeypatch, company):
    def interrupt():
        (thread := threading.Thread(target=lambda: None)).start()
        thread.join()

    monkeypatch.setattr(alone, "PATIENCE", 0.01)
    solver, step = Solver(xp), aiogpu.graph(Solver.step)
    with in_each_rehearsal(interrupt), pytest.warns(RuntimeWarning, match="wait for another"):
        await step(solver)
    assert solver.state() == await expected(xp, id, 1)


@pytest.mark.parametrize("inside", ["a call that keeps captures off", "generated code"])
async def test_a_thread_is_not_stopped_where_the_capture_needs_it(xp, monkeypatch, inside):
    @aiogpu.graph
    async def double(x):
        return x * 2

    def dawdle():
        begun.set()
        for _ in range(30):
            time.sleep(0.01)

    def begin(made, original=recording.CudaRecording._begin):
        with lock:
            return original(made)

    begun, lock = threading.Event(), threading.Lock()
    work = recording.between_captures(dawdle)
    if inside == "generated code":  # as a named tuple's constructor is, under a lock of CuPy's
        names = {"__name__": "namedtuple_Place", "begun": begun, "time": time}
        inner = eval("lambda: [begun.set(), *(time.sleep(0.01) for _ in range(30))]", names)
        names = {"__name__": "cupy", "lock": lock, "inner": inner}
        work = eval("lambda: (lock.acquire(), inner(), lock.release())", names)
    x = xp.ones(4)
    monkeypatch.setattr(alone, "PATIENCE", 1.0)
    monkeypatch.setattr(recording.CudaRecording, "_begin", begin)
    (thread := threading.Thread(target=work)).start()
    begun.wait()
    assert (await double(x)).get().tolist() == [2] * 4
    thread.join()
    assert double.stats.plain_runs == 0


async def test_a_signals_handler_runs_after_the_capture(xp):
    def interrupt():
        if not raised:
            raised.append(signal.raise_signal(signal.SIGUSR1))

    solver, step = Solver(xp), aiogpu.graph(Solver.step)
    before = signal.signal(signal.SIGUSR1, handler := lambda *_: control(solver))
    try:
        for _ in range(2):
            raised = []
            with in_each_rehearsal(interrupt):
                await step(solver)
    finally:
        assert signal.signal(signal.SIGUSR1, before) is handler
    assert solver.state() == await expected(xp, control, 2) and not step.stats.plain_runs


async def test_a_signals_handler_waits_for_another_threads_capture(xp):
    def interrupt():
        wake.put(None)
        time.sleep(0.01)  # the main thread has stopped by now
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.01)

    async def capture():
        with in_each_rehearsal(interrupt):
            await step(solver)

    solver, step, wake = Solver(xp), aiogpu.graph(Solver.step), queue.SimpleQueue()
    before = signal.signal(signal.SIGUSR1, lambda *_: control(solver))
    try:
        (thread := threading.Thread(target=aiogpu.run, args=[capture()])).start()
        wake.get()
        thread.join()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert solver.state() == await expected(xp, control, 1) and not step.stats.plain_runs


@pytest.mark.parametrize("kind", ["garbage", "held for the device"])
async def test_a_finalizer_does_not_run_inside_a_capture(xp, kind):
    solver, step = Solver(xp), aiogpu.graph(Solver.step)
    first, reclaimer = solver.u, solver.u.data.mem.reclaimer
    weakref.finalize(dropped := functools.partial(int), lambda: solver.log.append("finalizer"))
    if kind == "garbage":
        dropped.cycle = dropped
    else:
        latch = aiogpu.testing.Latch()
        reclaimer.active.hold(dropped)
    del dropped

    def run_out_of_memory():
        if kind != "garbage":
            latch.release()
            time.sleep(0.02)
        reclaimer.let_go()
        gc.collect()

    with in_each_rehearsal(run_out_of_memory):
        await step(solver)
    gc.collect()
    assert sorted(solver.log) == ["finalizer", "step"]
    solver.u, solver.dt, solver.steps, solver.log = first, 1.0, 0, []
    await step(solver)
    assert (solver.log, step.stats.captures) == (["step"], 1)


@plain("has a __del__")
async def test_an_object_with_a_finalizer_is_made_once(graph, xp):
    class Buffer:
        def __del__(self):
            freed.append(1)

    @graph
    async def allocate(buffers):
        buffers.append(Buffer())  # here

    freed, buffers = [], []
    await allocate(buffers)
    gc.collect()
    yield len(freed), len(buffers)


@replayed(captures=3)
async def test_the_finalizer_of_an_object_that_it_drops_runs_once(graph, xp):
    class Buffer:
        def __del__(self):
            freed.append(1)

    @graph
    async def drop(state):
        state["buffer"] = None

    freed = []
    for _ in range(5):
        await drop({"buffer": Buffer()})
        yield len(freed)


async def test_a_change_during_a_replay_is_kept(xp, monkeypatch):
    @aiogpu.graph
    async def step(state, commands, jobs):
        state["u"] = state["u"] + state["kick"] + commands.popleft() + jobs.pop(0)
        state["kick"] = 0.0
        for _ in range(2):
            state["count"] += 1

    def interrupt():
        state["kick"] = 5.0
        state["count"] += 100
        commands.append(2.0)
        jobs.append(3.0)

    state, commands, jobs = {"u": xp.zeros(2), "count": 0}, collections.deque(), []
    for n in range(3):
        state["kick"] = n + 1.0
        commands.append(1.0)
        jobs.append(1.0)
        with in_each_replay(interrupt if n == 2 else int, monkeypatch):
            await step(state, commands, jobs)
    assert (state["kick"], state["count"], [*commands], jobs) == (5.0, 106, [2.0], [3.0])
    assert np.array_equal(state["u"].get(), [12, 12]) and not step.stats.plain_runs
