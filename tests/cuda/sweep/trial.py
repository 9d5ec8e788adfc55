"""Tries a line of plain CuPy among tasks that use the same arrays, and says what went wrong.

Each array that the line names is filled by a task just before it, and is saved and overwritten by
another just after it. A third task reads those that the line does not change.
"""

import asyncio
import contextlib

import numpy as np

import aiogpu
from aiogpu.testing import delay
from tests import softgpu
from tests.helpers import turns

RACES, IS_WRONG, WAITS = "races", "gives other values", "waits for a reader"

_random = np.random.default_rng(0)
ARRAYS = {
    "x": _random.random((8, 8)) + 1,
    "o": _random.random((8, 8)) + 1,
    "y": _random.random((8, 8)) + 1,
    "s": np.cov(_random.random((8, 16))) + np.eye(8),  # symmetric and positive definite
    "t": _random.random((2, 8, 8)) + 4 * np.eye(8),
    "v": np.sort(_random.random(8)),
    "w": _random.random(8),
    "u": _random.random(8),
    "c": np.array(1.5),
    "z": _random.random((8, 8)) + 1j,
    "i": _random.permutation(8),
    "j": _random.permutation(8),
    "k": _random.integers(0, 4, (8, 8)),
    "m": _random.random((8, 8)) > 0.5,
}


class Refused(Exception):
    """The line does not run even by itself."""


async def faults_of(line, names):
    """Some of `RACES`, `IS_WRONG` and `WAITS`."""
    xp, code = aiogpu.xp, compile(line, line, "eval")
    values = {name: ARRAYS[name] for name in code.co_names if name in ARRAYS}

    def uploaded():
        return {name: xp.asarray(value) for name, value in values.items()}

    def evaluate():
        """Its result may be one of the arrays, and must not change with them."""
        results = [array.copy() for array in _arrays_in(eval(code, names | arrays))]
        return [*results, xp.zeros(1)]  # some work, so that the task keeps its stream

    # Alone first. That also loads its kernels, which waits for every stream.
    arrays = uploaded()
    xp.random.seed(0)
    try:
        expected = _on_host([*evaluate(), *arrays.values()])
    except Exception as error:
        raise Refused(line) from error
    unchanged = [name for name in values if np.array_equal(arrays[name].get(), values[name])]

    sources = uploaded()
    arrays = {name: xp.zeros_like(array) for name, array in sources.items()}
    saved = {name: xp.empty_like(array) for name, array in arrays.items()}
    copies = {name: xp.empty_like(arrays[name]) for name in unchanged}
    xp.random.seed(0)
    xp.cuda.get_current_stream().synchronize()
    tasks, races = [], _races()

    async def in_a_task(work, *args):
        async def step():
            streams.append(aiogpu.current_stream())
            return work(*args)

        streams = []
        tasks.append(asyncio.create_task(step()))
        await turns(1)
        return streams[0]

    def fill(name):
        if not softgpu.active():
            delay(0.005)
        arrays[name][...] = sources[name]

    def read():
        for name, copy in copies.items():
            copy[...] = arrays[name]

    def overwrite(name):
        saved[name][...] = arrays[name]
        arrays[name][...] = sources[name]

    with softgpu.lazy() if softgpu.active() else contextlib.nullcontext():
        for name in values:
            await in_a_task(fill, name)
        readers = await in_a_task(read)
        own, trial = await in_a_task(evaluate), tasks[-1]
        for name in values:
            await in_a_task(overwrite, name)
        own.synchronize()
        waited = softgpu.active() and unchanged and readers.done
    await asyncio.wait(tasks)
    got = _on_host([*trial.result(), *saved.values()])
    found = {RACES: _races() > races, IS_WRONG: not _same(got, expected), WAITS: waited}
    return [fault for fault, seen in found.items() if seen]


def _races():
    return softgpu.races() if softgpu.active() else 0


def _arrays_in(result):
    if isinstance(result, list | tuple):
        return [array for part in result for array in _arrays_in(part)]
    if isinstance(result, float):
        return [np.asarray(result)]
    return [result] if isinstance(result, aiogpu.xp.ndarray | np.ndarray) else []


def _on_host(arrays):
    return list(map(aiogpu.xp.asnumpy, arrays))


def _same(got, expected):
    return len(got) == len(expected) and all(
        a.shape == b.shape and np.allclose(a, b, equal_nan=True)
        for a, b in zip(got, expected, strict=True)
    )
