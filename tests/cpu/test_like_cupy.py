"""Where NumPy and CuPy differ, the CPU backend follows CuPy. Each table runs on both backends."""

import copy
import importlib

import numpy as np
import pytest

import aiogpu
from aiogpu._cpu.names import SHARED
from tests.helpers import each

pytestmark = [
    pytest.mark.backends("cpu", "cuda"),
]

REFUSED = """
xp.ma; xp.asmatrix(x); xp.matrix(x); xp.bmat([[x]]); xp.rec; xp.char; xp.insert(x, 0, 1)
np.insert(x, 0, 1); xp.linalg.multi_dot([x, x.T]); xp.random.default_rng(0).normal(); x.resize(8)
sp.stats.linregress(x[0], x[1]); sp.stats.norm(0, 1); sp.stats.mstats; sp.linalg.solve(x, x)
x.astype(">f8"); xp.zeros(2, ">i4"); xp.array(["a"]); xp.empty(2, object); xp.empty(2, "M8[s]")
x.astype(np.longdouble); hash(x); range(i[1]); xp.zeros(i[1]); xp.ones((i[1], 2)); x.item(1)
x + [1, 2, 3]; [1, 2, 3] * x; x @ (1, 2, 3); x + np.array(2.0); xp.sin([1.0])
sp.special.erf([1.0]); x.get(out=np.empty((3, 2, 3))); x.set(h[0]); xp.array([i[0], 1])
xp.sum([1, 2]); xp.max(3); xp.mean([x, x]); xp.dot(x, [1, 2, 3]); xp.where(x > 1, x, [1, 2, 3])
xp.fft.fft([1.0, 2.0]); sp.ndimage.convolve1d(x, [1, 2]); xp.array([x[0], h[0]])
put(x, 0, [1, 2, 3]); put(x, 0, h[0]); put(x, 0, range(3)); x.fill([1]); x.flat[i]; x.flat[[1, 2]]
xp.add(x, 1, out=x, where=x > 1); xp.add(x, 1, order="F"); x.sum(where=x > 1); x.max(initial=9)
xp.zeros(2, like=x); xp.asarray(x, device=None); xp.take(x, i, mode="clip"); xp.fft.fft(x, out=x)
xp.fft.fft(x, 3, 1, None, x); sp.fft.fft(x, workers=2); xp.sort(x, kind="heapsort"); x.T.sort()
xp.maximum.reduce(x); np.maximum.accumulate(x); xp.multiply.at(x, i, 2); x[:, 0].partition(1)
xp.add.at(x + 0j, i, 1); xp.subtract.at(x, i, 1); xp.lexsort((i, i)); xp.choose(i, [i, i])
xp.clip(x, min=1); xp.polyval([1, 2], x); xp.digitize(x, h[0]); xp.put(h, i, 1); xp.random.choice(3)
sp.ndimage.binary_opening(x > 1, None, 2); sp.ndimage.map_coordinates(x, [i, i])
sp.signal.lfilter(h[1], x[1], x); sp.signal.lfilter(x[1], 1, x); sp.ndimage.mean(x, x > 1, [0, 1])
sp.signal.lfilter(x[1], x[1], x[0], zi=xp.zeros(2)); xp.take(x, i, 0, h)
sp.signal.convolve(x, x); xp.histogram(x, "auto"); xp.pad(x, 1, "median")
"""
TRUE = """
(np.float64(2) < x).get().sum() == 3; (x == np.array(2.0)).get().sum() == 1
put(x, (0, 0), np.array(7.0)).get()[0, 0] == 7; put(x, i, h[0]).tolist() == [[0, 1, 2]] * 2
x[: i[1]].shape == (1, 3); x[i, : i[1]].shape == (2, 1); x[0, 1:2].item() == 1
(x.T + 1).flags.c_contiguous; xp.sort(x.T).flags.c_contiguous; x[:, i].flags.c_contiguous
copy.copy(x.T).flags.c_contiguous; xp.copy(x.T).flags.f_contiguous
xp.ones_like(x.T).flags.f_contiguous; xp.roll(x.T, 1, 0).flags.f_contiguous
xp.pad(x.T, 1).flags.f_contiguous; xp.tile(x.T, 1).flags.f_contiguous
xp.unwrap(x.T).flags.f_contiguous; xp.linalg.norm(xp.stack([x, x]).T, axis=0).flags.c_contiguous
put(xp.diag(x), 0, 9).tolist() == [9, 4] and x.get()[0, 0] == 0
xp.argsort(xp.asarray([1.0, 0.0] * 20)).tolist() == [*range(1, 40, 2), *range(0, 40, 2)]
xp.ndim(h) == 2; xp.result_type(i, h) == float
xp.asarray(h, blocking=True).get(blocking=True).any()
isinstance(xp.linalg.matrix_rank(x[0]), xp.ndarray)
np.array(sp.ndimage.maximum_position(x)).tolist() == [1, 2]
xp.random.rand(2, dtype="f").dtype == xp.random.normal(size=2, dtype="f").dtype == "f"
xp.random.RandomState(1).randn(2, dtype="f").dtype == xp.random.random(2, dtype="f").dtype == "f"
xp.diff([1, 3]).tolist() == [2]; xp.asarray([i[0], i[1]]).tolist() == [0, 1]
xp.allclose(x, h); xp.histogram(x, h[1])[0].tolist() == [1, 2]; x.clip(min=4).get().sum() == 25
xp.take(x, np.array([5])).item() == 5; xp.pad(i, np.array([1, 2])).shape == (5,)
xp.histogram(x, 1, weights=x > 1)[0].item() == 4; xp.unique_values(i * -3).tolist() == [-3, 0]
xp.put(x, i + 6, 9) or x[0].tolist() == [9, 9, 2]; xp.random.normal(0, 1, 2, "f").dtype == "f"
sp.ndimage.label(x > 1, np.ones((3, 3)))[1] == 1; xp.zeros(np.array([2, 1])).shape == (2, 1)
sp.ndimage.zoom(x, np.array([1, 2.0]), order=0).shape == (2, 6); xp.array(h.T[::2]).strides[1] == 8
sp.stats.entropy(x[0], x[1]) > 0 and (x.get() == h).all()
sp.signal.lfiltic(x[1], x[1], x[0], x[1]).tolist() == [4, 3, 1, 0]
"""


def put(array, key, value):
    array[key] = value
    return array


def evaluate(expression, xp):
    host = np.arange(6.0).reshape(2, 3)
    arrays = {"h": host, "x": xp.asarray(host), "i": xp.asarray([0, 1])}
    return eval(
        expression, {**arrays, "xp": xp, "sp": aiogpu.scipy, "np": np, "put": put, "copy": copy}
    )


def test_refusals(xp):
    def is_refused(expression):
        try:
            evaluate(expression, xp)
        except (AttributeError, IndexError, NotImplementedError, TypeError, ValueError):
            return True
        return False

    assert [expression for expression in each(REFUSED) if not is_refused(expression)] == []


@pytest.mark.backends("cpu")
def test_a_narrow_draw_is_never_rounded_up_to_one(xp):
    assert float(xp.random.RandomState(0).rand(50_000, dtype="f2").max()) < 1


def test_results(xp):
    assert [expression for expression in each(TRUE) if not evaluate(expression, xp)] == []


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("f4", "u1", [0, 0, 2, 44, 255, 0]),
        ("f8", "i4", [-(2**31), -1, 2, 300, 2**31 - 1, -(2**31)]),
        ("f4", "i8", [-(2**63), -1, 2, 300, 2**63 - 1, -(2**63)]),
    ],
)
def test_a_float_that_an_integer_type_cannot_hold(xp, source, target, expected):
    x = xp.asarray(np.array([-1e20, -1.5, 2.5, 300, np.inf, np.nan], source))
    assigned, scattered = put(xp.empty(6, target), ..., x), put(xp.empty(6, target), range(6), x)
    assert x.astype(target).tolist() == assigned.tolist() == scattered.tolist() == expected


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("axis", [0, 1, None])
def test_a_long_argsort_is_stable(xp, axis):
    values = np.random.default_rng(0).choice([np.nan, -0.0, 0.0, 1.0, np.inf], (520, 2))
    for host in values, values.T, np.isnan(values) * 7, np.arange(1040.0).reshape(-1, 2)[::-1]:
        assert (xp.argsort(xp.asarray(host), axis).get() == host.argsort(axis, "stable")).all()


@pytest.mark.backends("cpu")
def test_the_powers_that_take_a_short_way(xp):
    for host in np.arange(1, 5), np.arange(1, 5, dtype="f"), np.arange(1, 5) * 1j:
        for exponent in 2, 2.0, 0.5, -1.0:
            result = (xp.asarray(host) ** exponent).get()
            np.testing.assert_allclose(result, np.power(host, exponent), 1e-6, 1e-9, strict=True)


@pytest.mark.backends("cuda")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("module", [owner for owner in SHARED if owner.islower()])
def test_the_table_has_the_names_that_cupy_shares(xp, module):
    cupys = importlib.import_module(module.replace("numpy", "cupy").replace("sci", "cupyx.sci"))
    public = {name for name in dir(importlib.import_module(module)) if name[0] != "_"}
    shared = {name for name in public - {"annotations", "operator"} if hasattr(cupys, name)}
    if xp.__version__.startswith("14.3"):
        assert [name for name in SHARED[module] if not hasattr(cupys, name)] == []
    # What only older versions of NumPy and SciPy have need not be there.
    assert shared - SHARED[module] <= {"in1d", "kron", "sph_harm", "trapz"}


@pytest.mark.backends("cpu")
def test_a_refusal_says_why(xp):
    with pytest.raises(AttributeError, match=r"no scipy.stats.linregress .* on a GPU"):
        aiogpu.scipy.stats.linregress  # noqa: B018
    with pytest.raises(AttributeError, match=r"needs a GPU.*@aiogpu.kernel"):
        xp.RawKernel  # noqa: B018
    assert {"sin", "asnumpy"} <= set(dir(xp)) and "ma" not in dir(xp)
