"""Importing, choosing a backend, and processes."""

import os
import re
import sys

import pytest

import aiogpu
from aiogpu import _startup
from tests.helpers import python


def test_the_public_names_are_exactly_those_listed():
    public = {name for name in vars(aiogpu) if name[0].isalpha()} - {"halo", "mpi"}
    assert public | {"xp"} == set(aiogpu.__all__)


def test_importing_only_sets_the_number_of_connections(monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS")
    program = """
        import asyncio, os, sys, threading
        put = asyncio.Queue.put_nowait
        import aiogpu
        assert "cupy" not in sys.modules and threading.active_count() == 1
        assert asyncio.Queue.put_nowait is put
        print(os.environ["CUDA_DEVICE_MAX_CONNECTIONS"])
    """
    assert python(program).stdout == "32\n"
    assert python(program, CUDA_DEVICE_MAX_CONNECTIONS="4").stdout == "4\n"


class TestChoosingABackend:
    @pytest.fixture(autouse=True)
    def machine(self, monkeypatch):
        monkeypatch.delenv("AIOGPU_BACKEND", raising=False)
        monkeypatch.setattr(_startup.importlib.util, "find_spec", lambda name: None)
        return lambda version: monkeypatch.setattr(_startup, "driver_version", lambda: version)

    def test_without_a_driver(self, machine):
        machine(None)
        assert _startup.choose().name == "cpu"

    @pytest.mark.parametrize("version", [12, 13])
    def test_a_driver_but_no_cupy(self, machine, version):
        machine(version)
        with pytest.warns(RuntimeWarning, match=f"pip install 'cupy-cuda{version}x"):
            assert _startup.choose().name == "cpu"

    @pytest.mark.parametrize(
        ("value", "version", "cause"),
        [
            ("cuda", None, "no NVIDIA driver"),
            (" CUDA ", 13, "CuPy is not installed"),
            ("gpu", 13, "'gpu'; set it to 'cuda' or 'cpu'"),
        ],
    )
    def test_a_choice_that_cannot_be_met(self, machine, monkeypatch, value, version, cause):
        machine(version)
        monkeypatch.setenv("AIOGPU_BACKEND", value)
        with pytest.raises(aiogpu.AiogpuError, match=cause):
            _startup.choose()

    @pytest.mark.parametrize("count", ["0", "-1", "two"])
    def test_a_bad_number_of_devices(self, machine, monkeypatch, count):
        machine(None)
        monkeypatch.setenv("AIOGPU_CPU_DEVICES", count)
        with pytest.raises(aiogpu.AiogpuError, match="AIOGPU_CPU_DEVICES"):
            _startup.choose()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_to_spawn():
    result = python(
        """
        import os, aiogpu

        async def main():
            await aiogpu.launch(int)
            if os.fork() == 0:
                for call in (lambda: aiogpu.launch(int), aiogpu.memory):
                    try:
                        call()
                    except aiogpu.AiogpuError as error:
                        print(error, flush=True)
                os._exit(0)
            os.wait()
            print(await aiogpu.launch(str, "the parent goes on"))

        aiogpu.run(main())
        """
    )
    assert len(re.findall(r"get_context\('spawn'\)", result.stdout)) == 2
    assert result.stdout.endswith("the parent goes on\n")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_workers_that_are_forked_before_any_array_work(name):
    program = """
        import asyncio, multiprocessing, aiogpu
        from concurrent.futures import ProcessPoolExecutor
        from aiogpu import lang, xp

        DTYPE, _ = xp.float64, (aiogpu.backend(), aiogpu.device_count(), aiogpu.stats())
        budget = aiogpu.Budget(1)

        @aiogpu.batch
        async def double(items: list[xp.ndarray]):
            async with budget.reserve(1):
                return await aiogpu.download(await aiogpu.upload(items) + xp.ones(1, DTYPE))

        def work(n):
            return aiogpu.run(double(n))

        def fork():
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                print(*pool.map(work, [1.0, 2.0]), flush=True)

        async def main():
            fork()

        fork()
        aiogpu.run(main())
        work(0.0)
        fork()
    """
    result = python(program, AIOGPU_BACKEND=name)
    assert result.stdout == "2.0 3.0\n" * 2, result.stderr
    assert "forked after array work" in result.stderr


@pytest.mark.softgpu
def test_starting_the_backend_leaves_cuda_uninitialised(monkeypatch):
    """softgpu needs no initialising, so this pretends that it does."""
    from aiogpu._cuda import backend, devices

    def initialise():
        raise AssertionError("no forked child could use CUDA now")

    async def nothing():
        pass

    count = backend.runtime.getDeviceCount()
    monkeypatch.setattr(devices, "count_if_initialised", int)
    monkeypatch.setattr(backend.runtime, "getDeviceCount", initialise)
    monkeypatch.setattr(backend.CudaBackend, "current_device", initialise)
    monkeypatch.setenv("AIOGPU_BACKEND", "cuda")
    try:
        assert (
            aiogpu.xp.__name__ == "cupy" and aiogpu.device_count() == len(aiogpu.stats()) == count
        )
        aiogpu.run(nothing())
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert devices.count() == 0
    finally:
        _startup.replace(None)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
def test_ctrl_c_does_not_wait_for_the_device():
    result = python(
        """
        import os, signal, threading, aiogpu

        async def main():
            global latch
            latch = aiogpu.testing.Latch(60)
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            await latch

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        try:
            aiogpu.run(main())
        except KeyboardInterrupt:
            print("interrupted", latch.done())
            latch.release()
        """
    )
    assert (result.stdout, result.stderr) == ("interrupted False\n", "")


def test_under_trio():
    pytest.importorskip("trio")
    result = python(
        """
        import anyio, aiogpu

        async def main():
            await aiogpu.launch(int)

        anyio.run(main, backend="trio")
        """
    )
    assert "It does not support trio" in result.stderr


def test_with_no_loop_trio_is_not_blamed(backend):
    pytest.importorskip("trio")
    with pytest.raises(aiogpu.AiogpuError, match=r"running asyncio loop in this thread\. Call it"):
        aiogpu.launch(int)


def test_the_command_says_what_it_finds():
    program = "import runpy; runpy.run_module('aiogpu', run_name='__main__')"
    output = python(program, AIOGPU_BACKEND="cpu").stdout
    assert "The GPU is not used: AIOGPU_BACKEND is 'cpu'" in output
    assert re.search(r"4 tasks overlap \d", output)
    refused = python(program, AIOGPU_BACKEND="tpu")
    assert refused.returncode == 1 and "Traceback" not in refused.stderr and "tpu" in refused.stderr


def test_the_pytest_fixture(tmp_path):
    (tmp_path / "test_users.py").write_text("""if True:
        import pytest
        import aiogpu

        pytestmark = pytest.mark.asyncio

        @pytest.mark.parametrize("aiogpu_xp", ["cuda", "cpu"], indirect=True)
        async def test_choice(aiogpu_xp, request):
            assert aiogpu.backend() in request.node.name and aiogpu_xp is aiogpu.xp

        async def test_nobody_awaits(aiogpu_xp):
            aiogpu.testing.delay(0.01)
            aiogpu.testing.fail(ZeroDivisionError("lost"))
    """)
    arguments = [
        "-p",
        "aiogpu._integrations.pytest_plugin",
        "-p",
        "pytest_asyncio.plugin",
        "-rA",
        str(tmp_path),
    ]
    program = f"import pytest; pytest.main({arguments})"
    output = python(program, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", COLUMNS="300").stdout
    assert re.search(r"PASSED .*test_choice\[cpu\]", output)
    assert re.search(r"PASSED .*test_choice\[cuda\]|SKIPPED .*needs a GPU", output)
    assert re.search(r"FAILED .*test_nobody_awaits - ZeroDivisionError: lost", output)


def test_free_threaded_python_is_refused():
    done = python("""
        import sysconfig, aiogpu
        sysconfig.get_config_vars()["Py_GIL_DISABLED"] = 1
        aiogpu.backend()
    """)
    assert "not free-threaded" in done.stderr
