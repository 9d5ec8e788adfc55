"""Where kernels can be called, defined and sent."""

import concurrent.futures
import os
import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest

import aiogpu
from aiogpu import KernelError, lang
from aiogpu.testing import delay
from tests.helpers import ROOT, SLOW, old_array, python, read, run_kernel

pytestmark = pytest.mark.one_loop


@aiogpu.kernel
def add(x, amount):
    x[lang.index()] += amount


async def test_in_a_launched_function_and_in_threads(installed):
    x = await old_array()
    delay(SLOW)
    aiogpu.launch(lambda: [add(x, 1), add(x, 1)])
    await aiogpu.to_thread(lambda: add(x, 10).wait())
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(add, x, 100).result()
    assert await read(x) == 112


def test_with_no_loop(xp):
    x = xp.zeros(4)
    for _ in range(5):
        add(x, 1)
    assert add(x, 1).wait() is None and x.get().tolist() == [6] * 4
    for _ in range(5):
        with pytest.raises(KernelError, match="index 4 is out of bounds"):
            add(x, 1, ndrange=5).wait()


async def test_waiting_is_refused_on_a_loop(installed):
    with pytest.raises(aiogpu.AiogpuError, match="await"):
        add(await old_array(), 1).wait()


async def test_pickling_before_and_after_the_first_call(installed, xp):
    def helper(value):
        return xp.square(value) * factor

    @aiogpu.kernel(check_bounds=False)
    def local(x):
        x[lang.index()] = helper(x[lang.index()])

    factor = 3
    for dumps in (pickle.dumps, cloudpickle.dumps):
        assert pickle.loads(dumps(add)) is add
        for kernel in (pickle.loads(dumps(local)), local):
            assert (await run_kernel(kernel, np.array([2.0])))[0] == 12


DASK = """
import linecache, numpy as np, aiogpu
from aiogpu import lang
from distributed import Client

CELL = '''
OFFSETS = np.array([1.0, 2.0])

def square(value):
    return value * value

@aiogpu.kernel
def transform(x, scale):
    i = lang.index()
    x[i] = scale * square(x[i]) + OFFSETS[i % 2]
'''

def work(host, kernel):
    x = aiogpu.xp.asarray(host)
    kernel(x, 2).wait()
    return x.get().tolist(), aiogpu.backend()

async def awaiting(host):
    transform(x := await aiogpu.upload(host), 2)
    return (await aiogpu.download(x)).tolist(), aiogpu.backend()

linecache.cache["<cell>"] = len(CELL), None, CELL.splitlines(True), "<cell>"
exec(compile(CELL, "<cell>", "exec"))  # so that the worker has no source of its own
with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as client:
    before = client.submit(work, np.arange(3.0), transform).result()
    here = work(np.arange(3.0), transform)
    assert before == here == client.submit(awaiting, np.arange(3.0)).result()
    print(*here)
"""


def test_on_a_dask_worker(backend):
    pytest.importorskip("distributed", reason="needs the extra `dask`")
    ran = python(DASK, AIOGPU_BACKEND=backend.name)
    assert ran.stdout == f"[1.0, 4.0, 9.0] {backend.name}\n", ran.stderr


CELLS = """
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
for cell in (
    "import aiogpu; from aiogpu import lang, xp; x = xp.ones(2)",
    "%load_ext aiogpu" * {extension},
    "%%time\\ndef helper(v):\\n    return 2 * v\\n",
    "%%time\\n@aiogpu.kernel\\ndef k(x):\\n    x[lang.index()] += helper(1)\\n\\nk(x)",
    "%%time\\ndef helper(v):\\n    return 3 * v\\n",
    "k(x); print('got', x.get().tolist())",
):
    shell.run_cell(cell, store_history=True).raise_error()
"""


@pytest.mark.parametrize("extension", [False, True])
def test_in_a_timed_cell(extension, tmp_path):
    pytest.importorskip("IPython")
    ran = python(CELLS.format(extension=extension), AIOGPU_BACKEND="cpu", IPYTHONDIR=str(tmp_path))
    assert "got [6.0, 6.0]" in ran.stdout, ran.stdout + ran.stderr


def test_in_pythons_repl():
    typed = """import aiogpu; from aiogpu import lang, xp
@aiogpu.kernel
def k(x):
    x[lang.index()] = 7

k(x := xp.zeros(1)).wait(); print('got', x.get())
"""
    ran = subprocess.run(
        [sys.executable, "-i"],
        input=typed,
        env={**os.environ, "AIOGPU_BACKEND": "cpu"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    keeps_source = sys.version_info >= (3, 13)
    assert ("got [7.]" if keeps_source else "file or a notebook cell") in ran.stdout + ran.stderr
