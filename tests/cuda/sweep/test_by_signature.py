"""Every public function of CuPy's is in order, with each output and flag that it declares.

It compiles about a thousand kernels, so it runs only with --all-of-cupy.
"""

import importlib
import inspect

import numpy as np
import pytest

import aiogpu
from tests.cuda.sweep.trial import WAITS, Refused, faults_of

pytestmark = [
    pytest.mark.usefixtures("installed"),
    pytest.mark.backends("cuda"),
    pytest.mark.one_loop,
    pytest.mark.softgpu,  # some guesses are out of bounds, which a GPU need not survive
    pytest.mark.skipif("not config.option.all_of_cupy", reason="needs --all-of-cupy"),
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.timeout(600),
]

# With how many of its functions must take one of the guesses.
MODULES = {
    "cupy.ndarray": 35,
    "cupy": 200,
    "cupy.linalg": 7,
    "cupy.fft": 16,
    "cupy.random": 40,
    "cupyx": 5,
    "cupyx.scipy.fft": 30,
    "cupyx.scipy.fftpack": 9,
    "cupyx.scipy.linalg": 12,
    "cupyx.scipy.ndimage": 60,
    "cupyx.scipy.signal": 75,
    "cupyx.scipy.sparse": 15,
    "cupyx.scipy.special": 10,
    "cupyx.scipy.stats": 5,
    "cupyx.scipy.interpolate": 3,
}
GUESSES = [
    *("x", "v", "k", "i", "z", "[x, o]", "x, size=3", "x, 1, size=3"),
    *("x, o", "v, w", "x, 3", "x, 1", "v, 3", "i, j", "x, i", "x, v", "m, x", "k, k", "v, i"),
    *("x, (4, 16)", "3, v", "x, 0.5", "[x, o], 0", "x, float", "v, cp.greater"),
    *("x, o, y", "v, w, u", "x, i, 1", "x, 3, 1", "x, 1, 0", "v, 3, 1", "v, w, 3", "m, x, o"),
    *("x, m, o", "x, k, 0", "v, w, x", "x, 1, 3", "x, 3, 0.5", "v, 0.5, 3"),
    *("x, o, y, s", "v, w, u, v", "x, k, o, 0", "x, 3, 1, 1", "v, w, u, 3"),
]
OUTPUTS = "yucjkmz"
FLAGS = {"copy": False, "overwrite": True, "inplace": True}
# These change a setting, use a file, or return memory that nothing has written.
LEFT_OUT = ("set_", "seterr", "seed", "clear_", "save", "load", "from", "gen", "empty", "dump")
LEFT_OUT += ("tofile", "show_", "who")
# These give away an address, or may write although these values stay as they are.
MAY_WAIT = ("toDlpack", "byte_bounds", "copy=False", "overwrite")


def functions_of(module):
    for name in dir(module):
        function = getattr(module, name)
        ours = not (getattr(function, "__module__", None) or "").startswith("numpy")
        # All ufuncs go through one hook.
        wanted = callable(function) and not isinstance(function, type | aiogpu.xp.ufunc)
        if ours and wanted and not name.startswith(("_", *LEFT_OUT)):
            yield name, function


def options_of(function, given):
    """For each output and flag, the ways that it might be passed."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        parameters = ["out"]
    for name in parameters:
        if name in ("out", "output"):
            yield [f"{name}={array}" for array in OUTPUTS if array not in given]
        elif (flag := name.partition("_")[0]) in FLAGS:
            yield [f"{name}={FLAGS[flag]}"]


@pytest.mark.parametrize("path", MODULES)
async def test_gives_the_values_of_one_stream(xp, path):
    if xp.__version__.startswith("14.2."):
        pytest.skip("under CuPy 14.2, a call that softgpu lacks ends the process")
    module = xp.ndarray if path == "cupy.ndarray" else importlib.import_module(path)
    found = {}

    async def first_that_runs(name, guesses):
        for guess in guesses:
            line = f"module.{name}({guess})"
            try:
                faults = await faults_of(line, {"module": module, "cp": xp, "np": np})
            except Refused:
                continue
            if any(word in line for word in MAY_WAIT):
                faults = [fault for fault in faults if fault != WAITS]
            found[line] = faults
            return guess
        return None

    ran = 0
    for name, function in functions_of(module):
        if given := await first_that_runs(name, GUESSES):
            ran += 1
            for ways in options_of(function, given):
                await first_that_runs(name, [f"{given}, {way}" for way in ways])
    assert {line: faults for line, faults in found.items() if faults} == {}
    assert ran >= MODULES[path]
