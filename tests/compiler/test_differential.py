"""A kernel gives what its Python gives: the same types, and the same bits.

AIOGPU_TEST_KERNELS=100 tries that many seeds for each combination of types.
"""

import contextlib
import os
import warnings

import numpy as np
import pytest

import aiogpu
from aiogpu import KernelError
from tests.compiler.programs import DTYPES, VectorWriter, Writer, define, guarded, values

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.one_loop]

SEEDS = int(os.environ.get("AIOGPU_TEST_KERNELS", 1))
FUNCTIONS, ITEMS = 12, 60
KINDS = (bool, int, float, complex, *DTYPES)
KERNEL = """
def record(kinds, whole, inexact, at, value):
    for n, kind in enumerate(KINDS):
        if type(value) is kind:
            kinds[at] = n
    if isinstance(value, (int, np.integer, np.bool_)):
        whole[at] = np.uint64(value)
    else:
        inexact[at] = value

def kernel(kinds, whole, inexact, x, y, z):
    n, i = lang.index()
    for m, function in enumerate(FUNCTIONS):
        if m == n:
            record(kinds, whole, inexact, (n, i), function(x[i], y[i], z[i], i))
"""
# Python raises only on a path that it takes, and a kernel is refused for any path.
FAIR = ("is not defined for", "is out of bounds for", "have 64 bits", "cannot become", "in place")


def in_python(text, inputs):
    """The result for each item, or None where there is none."""
    function, results = guarded(text)["f"], []
    for i, row in enumerate(zip(*inputs, strict=True)):
        results.append(None)
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            results[-1] = function(*row, i)
    return results


def kernel_of(texts):
    functions = tuple(define(text)["f"] for text in texts)
    return aiogpu.kernel(define(KERNEL, KINDS=KINDS, FUNCTIONS=functions)["kernel"])


def outputs(xp, count):
    shape = (count, ITEMS)
    return xp.full(shape, -1), xp.zeros(shape, np.uint64), xp.zeros(shape, complex)


def refusal(kernel, *args):
    """Why it is not compiled, or may be refused a change to a vector when it runs."""
    try:
        kernel(*args, ndrange=(0, 0))
    except KernelError as error:
        return str(error)
    (entry,) = kernel._plans.values()
    return next((c.message for c in entry.lowered._checks.all if "two names" in c.message), None)


async def compare(xp, writer, dtypes, seed):
    rng = np.random.default_rng(seed)
    inputs = [values(rng, dtype, ITEMS) for dtype in dtypes]
    given = [await aiogpu.upload(x) for x in inputs]
    texts, expected, refused = [], [], 0
    while len(texts) < FUNCTIONS:
        text = "\n    ".join(["def f(a, b, c, i):", *writer.function()])
        results = in_python(text, inputs)
        if sum(r is None for r in results) > ITEMS // 2:
            continue
        if why := refusal(kernel_of([text]), *outputs(xp, 1), *given):
            assert any(reason in why for reason in FAIR), f"{why}\n{text}"
            assert (refused := refused + 1) < 2 * FUNCTIONS
        else:
            texts.append(text)
            expected.append(results)

    out = outputs(xp, FUNCTIONS)
    with contextlib.suppress(KernelError):  # an item that fails leaves no result
        await kernel_of(texts)(*out, *given)
    kinds, whole, inexact = [await aiogpu.download(x) for x in out]
    for (n, i), kind in np.ndenumerate(kinds):
        if (right := expected[n][i]) is not None:
            place = f"{texts[n]}\nof {[x[i] for x in inputs]}, {i}"
            assert kind >= 0 and np.dtype(KINDS[kind]) == np.dtype(type(right)), place
            assert issubclass(KINDS[kind], np.generic) == isinstance(right, np.generic), place
            if isinstance(right, int | np.integer | np.bool_):
                assert int(whole[n, i]) == int(right) % 2**64, place
            else:
                assert repr(complex(inexact[n, i])) == repr(complex(right)), place


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("dtypes", ["bBb", "hH?", "iii", "III", "lLi", "eeB", "fff", "dfl", "FDf"])
async def test_random_functions_of_numbers(xp, dtypes, seed):
    await compare(xp, Writer(f"{dtypes}{seed}", dtypes), dtypes, seed)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("dtypes", ["iii", "fff"])
async def test_random_functions_of_vectors(xp, dtypes, seed):
    await compare(xp, VectorWriter(f"{dtypes}{seed}", dtypes), dtypes, seed)
