"""NumPy's ufuncs, and `math`, over the full range of every type."""

import cmath
import contextlib
import math
import warnings

import numpy as np
import pytest

import aiogpu
from aiogpu import lang
from tests.compiler.programs import DTYPES, values
from tests.helpers import run_kernel

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.one_loop]

UFUNCS = {f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature}
ORDER = {np.less, np.less_equal, np.greater, np.greater_equal, np.minimum, np.maximum}
LACKING = {  # as the manual says
    "c": {*ORDER, np.fmin, np.fmax},
    "e": {np.nextafter, np.spacing},
}


@aiogpu.kernel
def apply_each(whole, inexact, functions, x, y):
    i = lang.index()
    for n, function in enumerate(functions):
        result = function(x[i], y[i])
        for m, part in enumerate(result if isinstance(result, tuple) else (result,)):
            if isinstance(part, (int, np.integer, np.bool_)):
                whole[n, m, i] = np.uint64(part)
            else:
                inexact[n, m, i] = part


def call_of(ufunc):
    if ufunc is np.power:  # NumPy refuses an integer's negative powers
        return lambda a, b: ufunc(a, b if b.dtype.kind != "i" else b & 127)
    if ufunc is np.hypot:  # CUDA's may round the largest float up to infinity
        return lambda a, b: ufunc(a / 2, b / 2)
    return (lambda a, b: ufunc(a)) if ufunc.nin == 1 else ufunc


async def compare(functions, x, y, tolerance):
    shape = (len(functions), 2, len(x))
    out = np.zeros(shape, np.uint64), np.zeros(shape, complex)
    whole, inexact, *_ = await run_kernel(
        apply_each, *out, tuple(functions.values()), x, y, ndrange=len(x)
    )
    wrong = {}
    for (n, i), _ in np.ndenumerate(whole[:, 0]):
        name, function = list(functions.items())[n]
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.suppress(ArithmeticError, ValueError),
        ):
            right = function(x[i], y[i])
            for m, part in enumerate(right if isinstance(right, tuple) else (right,)):
                if isinstance(part, int | np.integer | np.bool_):
                    same = int(whole[n, m, i]) == int(part) % 2**64 or abs(int(part)) > 2**63
                else:
                    info = np.finfo(type(part))
                    limits = tolerance * info.eps, 4 * info.smallest_subnormal
                    same = np.isclose(
                        inexact[n, m, i], complex(part), *map(float, limits), equal_nan=True
                    )
                if not same:
                    wrong[name] = x[i], y[i], part, whole[n, m, i], inexact[n, m, i]
    assert not wrong, "\n".join(map(str, wrong.items()))


@pytest.mark.parametrize("dtype", [np.dtype(dtype) for dtype in DTYPES], ids=str)
async def test_every_ufunc_that_numpy_has_for_a_type(dtype):
    rng = np.random.default_rng(0)
    x, y = (values(rng, dtype, 60) for _ in range(2))
    if dtype.kind == "c":  # another test has their zeros and infinities
        x, y = (rng.normal(size=120).view(complex).astype(dtype) for _ in range(2))
    functions = {}
    for ufunc in sorted(UFUNCS - LACKING.get(dtype.kind, set()), key=str):
        with contextlib.suppress(TypeError):
            loop = ufunc.resolve_dtypes((*[dtype] * ufunc.nin, *[None] * ufunc.nout))[0]
            # An integer is converted for these, which the floats' own turns cover.
            if ufunc not in LACKING.get(loop.char, ()) and (
                loop.kind in "biu" or loop == dtype or ufunc is np.sqrt
            ):
                functions[ufunc.__name__] = call_of(ufunc)
    if dtype.kind in "biu":  # which is undefined for zero
        functions["reciprocal"] = lambda a, b: np.reciprocal(a | 1)
    await compare(functions, x, y, 16)


async def test_the_rest_of_math_and_numpy():
    functions = {
        "frexp": lambda a, b: math.frexp(a),
        "modf": lambda a, b: math.modf(a),
        "ldexp": lambda a, b: math.ldexp(a, int(b % 4000) - 2000),
        "isqrt": lambda a, b: math.isqrt(int(a.view(np.uint64))),
        "lcm": lambda a, b: math.lcm(int(a % 1000), int(b % 1000) - 500),
        "pow": lambda a, b: pow(
            int(a.view(np.int64)), 12345, (int(b.view(np.int64)) >> 1 & 2**62 - 1) + 1
        ),
        "bits": lambda a, b: (
            int(a.view(np.int64)).bit_length(),
            int(b.view(np.int64)).bit_count(),
        ),
        "isclose": lambda a, b: (math.isclose(a, b, rel_tol=0.5), np.isclose(a, b, 0.5)),
        "dist": lambda a, b: math.dist((a % 9, 1), (2, b % 9)),
        "clip": lambda a, b: (np.clip(a, -1, b), np.clip(np.uint8(a % 256), -1, 300)),
        "round": lambda a, b: (np.round(a % 100, 2), round(a % 100, -1)),
        "digits": lambda a, b: (round(float(a), 3), round(int(b % 9999) / 1000 + 0.0005, 3)),
        "polar": lambda a, b: cmath.polar(complex(a % 9, b % 9)),
        "is_integer": lambda a, b: float(a).is_integer(),
        "power": lambda a, b: (2 ** (int(a % 9) - 4), (a % 3) ** -3),
        "int and float": lambda a, b: int(a.view(np.int64)) < float(a.view(np.int64)),
    }
    rng = np.random.default_rng(1)
    await compare(functions, values(rng, "d", 90), values(rng, "d", 90), 16)
