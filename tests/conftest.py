"""Runs one suite on every backend, and on every kind of loop where that matters."""

import asyncio
import functools
import gc
import logging
import os
import sys
from unittest import mock

import pytest

import aiogpu
from aiogpu import _startup
from aiogpu._runtime.runtime import Runtime
from tests import softgpu
from tests.helpers import load_kernels
from tests.softgpu.install import why_not

pytest_plugins = ["tests.softgpu.plugin"]

BACKENDS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ABOUT_LOOPS = {"asyncio", "integrations"}  # folders whose tests always run on each kind of loop


def eager_loop():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


LOOPS = {"asyncio": asyncio.new_event_loop}
if sys.platform != "win32":
    import uvloop

    LOOPS["uvloop"] = uvloop.new_event_loop
if sys.version_info >= (3, 12):
    LOOPS["eager"] = eager_loop


def pytest_addoption(parser):
    parser.addoption("--all-loops", action="store_true", help="run every test on each kind of loop")
    parser.addoption("--all-of-cupy", action="store_true", help="try each of CuPy's functions")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Only the whole suite gains from workers, and on a real GPU they would take turns."""
    whole = config.args_source != config.ArgsSource.ARGS and not config.option.keyword
    return 2 if whole and (softgpu.active() or not _startup.driver_version()) else 0


def pytest_asyncio_loop_factories(config, item):
    about_loops = item.path.parent.name in ABOUT_LOOPS or item.get_closest_marker("every_loop")
    wanted = about_loops or config.option.all_loops
    if wanted and not item.get_closest_marker("one_loop"):
        return LOOPS
    return {"asyncio": LOOPS["asyncio"]}


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("backends")
        chosen = [b for b in BACKENDS if not marker or getattr(b, "values", [b])[0] in marker.args]
        metafunc.parametrize("backend", chosen, indirect=True)


@functools.cache
def why_no_gpu():
    if softgpu.active():
        return None  # a backend that does not start on it must fail its tests
    try:
        _startup.start("cuda").close()
    except aiogpu.AiogpuError as error:
        return f"needs a GPU, but {error}" + (f", and {why_not()}" if why_not() else "")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and why_no_gpu():
            item.add_marker(pytest.mark.skip(why_no_gpu()))


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(request, tmp_path_factory):
    cache = getattr(request.config, "cache", None)
    folder = cache.mkdir("kernels") if cache else tmp_path_factory.mktemp("kernels")
    with mock.patch.dict(os.environ, AIOGPU_CACHE_DIR=str(folder)):
        yield


@pytest.fixture
def backend(request, monkeypatch):
    """A fresh backend."""
    marker = request.node.get_closest_marker("devices")
    devices = marker.args[0] if marker else 1
    monkeypatch.setenv("AIOGPU_CPU_DEVICES", str(devices))
    made = _startup.start(request.param)
    _startup.replace(Runtime(made))
    try:
        if made.device_count < devices:
            pytest.skip(f"needs {devices} GPUs")
        load_kernels(made.xp)
        aiogpu.memory()  # frees what that dropped
        yield made
    finally:
        _startup.replace(None)


@pytest.fixture
async def installed(backend):
    """Hooks the loop before the test's own task is made."""
    aiogpu.install()


@pytest.fixture
def set_fault(backend):
    """Call it to give softgpu a sticky error, which lasts until the test ends."""
    gc.collect()
    gc.disable()  # CuPy's own destructors raise after a fault
    yield softgpu.set_fault
    softgpu.set_fault(0)
    gc.enable()


@pytest.fixture
def xp(backend):
    return backend.xp


@pytest.fixture(params=LOOPS)
def loop_factory(request):
    return LOOPS[request.param]


@pytest.fixture(autouse=True)
def nothing_logged(caplog):
    """An error that is only logged fails the test, unless the test takes it out of `caplog`."""
    yield
    records = [r for r in caplog.get_records("call") if r.levelno >= logging.WARNING]
    assert not records, "\n".join(map(logging.Formatter().format, records))
