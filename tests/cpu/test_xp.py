"""`xp` gives NumPy's results, and has CuPy's boundary to the host, on both real backends."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import scipy

import aiogpu
from aiogpu.testing import Latch

pytestmark = pytest.mark.backends("cpu", "cuda")

EXPRESSIONS = """
x + 1; 2 ** x; -x; x @ x.T; x > 5; (x > 2) & (x < 9); divmod(x, 5)[1]; abs(x - 6); np.float32(2) * x
x[1]; x[1, 2]; x[:, None, ::-1]; x[x > 4]; x[[0, 2]]; x[np.array([1, 0])]; x[xp.asarray([2, 1]), 1]
x.sum(); x.mean(axis=0); x.max(); x.argmin(); x.T; x.real; x.reshape(2, -1); x.T.ravel()
x.astype("i"); xp.sin(x); xp.add.reduce(x); xp.where(x > 3, x, 0); xp.concatenate([x, x])
xp.split(x, 2, 1)[1]; xp.fft.rfft(x); xp.linalg.norm(x)
xp.arange(5); xp.linspace(0, 1, 3); xp.zeros_like(x)
xp.full((2,), 3, xp.int8); xp.asarray([[1, 2]]); xp.einsum("ij,kj", x, x); xp.nonzero(x)[1]
xp.meshgrid(x[0], x[1])[0]; xp.mgrid[:2, :3]; np.sum(x); np.sin(x); xp.cumsum(x); xp.sort(-x)
xp.array([x, x]); copy.deepcopy(x); pickle.loads(pickle.dumps(x))
"""
SOLVERS = pytest.param(
    "xp.linalg.svd(x)[1]; xp.linalg.slogdet(x[:, :3] + xp.eye(3))[1]",
    marks=pytest.mark.hardware("most of cuSOLVER"),
)


@pytest.mark.parametrize("line", [*EXPRESSIONS.strip().splitlines(), SOLVERS])
def test_matches_numpy(xp, line):
    host = np.arange(12.0).reshape(3, 4)
    names = {"np": np, "copy": copy, "pickle": pickle}
    for expression in line.split("; "):
        result = eval(expression, {**names, "xp": xp, "x": xp.asarray(host)})
        expected = np.asarray(eval(expression, {**names, "xp": np, "x": host}))
        assert isinstance(result, xp.ndarray), expression
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype), expression
        np.testing.assert_allclose(result.get(), expected, atol=1e-9, err_msg=expression)


def test_changes_in_place_reach_views(xp):
    x = xp.zeros((2, 3), complex)
    element, same = x[1, 2], x
    x += 1
    x[0] = xp.arange(3)
    x[x == 2] = 5
    x.imag = 1
    assert xp.multiply(x, 2, out=x) is same is x
    assert x.tolist() == [[2j, 2 + 2j, 10 + 2j], [2 + 2j] * 3]
    assert complex(element) == element.item() == 2 + 2j


def test_converts_to_python(xp):
    x = xp.asarray([1.5, 2.0])
    assert [float(x[0]), int(x[1]), bool(x[0] > 1), len(x), f"{x[0]:.2f}"] == [
        1.5,
        2,
        True,
        2,
        "1.50",
    ]
    assert [float(item) for item in x] == [1.5, 2.0]
    assert "array([1.5, 2. ]" in repr(x)
    assert str(x) == "[1.5 2. ]"


def test_host_memory_is_never_shared(xp):
    host = np.zeros(3)
    arrays = [xp.asarray(host), xp.array(host), xp.asarray(host[::2]), xp.asarray(memoryview(host))]
    host += 1
    xp.asnumpy(arrays[0]).fill(2)
    assert [float(x.sum()) for x in arrays] == [0] * 4


def test_host_arrays_do_not_mix_with_device_arrays(xp):
    x, host = xp.zeros(3), np.zeros(3)
    for mix in (lambda: x + host, lambda: host + x, lambda: xp.sin(host), lambda: np.asarray(x)):
        with pytest.raises(TypeError):
            mix()


def test_random_numbers_are_device_arrays(xp):
    draws = xp.random.rand(3), xp.random.default_rng(0).random(3), xp.random.RandomState(0).rand(3)
    assert all(isinstance(x, xp.ndarray) and x.shape == (3,) for x in draws)


@pytest.mark.backends("cpu")
def test_dlpack(xp):
    x = xp.arange(3)
    assert np.from_dlpack(x).tolist() == xp.from_dlpack(x).tolist() == [0, 1, 2]


@pytest.mark.usefixtures("installed")
async def test_views_and_metadata_do_not_wait_for_the_stream(xp):
    x = xp.zeros((4, 4))
    with Latch() as latch:
        views = [x[1:], x.T, x.reshape(-1), x[0, 0], xp.empty_like(x), xp.moveaxis(x, 0, 1), *x]
        assert [view.ndim for view in views] == [2, 2, 1, 0, 2, 2, 1, 1, 1, 1]
        assert not latch.done()
    await aiogpu.synchronize()


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("name", [n for n in np.fft.__all__ if not n.endswith("freq")])
@pytest.mark.parametrize("dtype", "?ifd")
def test_transforms_are_numpys(xp, name, dtype):
    host = np.random.default_rng(0).integers(0, 3, (6, 10)).astype(dtype)
    options = {} if name.endswith("shift") else {"norm": "ortho"}
    result = getattr(xp.fft, name)(xp.asarray(host), **options).get()
    expected = getattr(np.fft, name)(host, **options)
    assert result.dtype == expected.dtype
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_what_cupy_has_beyond_functions(xp):
    x = xp.arange(6.0).reshape(2, 3).copy()
    assert x.base is None and x[1:][:, 1:].base is x and x.T.flat.base.base is x
    x.T.flat[1:3] = 9
    assert [float(item) for item in x.flat] == [0, 9, 2, 9, 4, 5]
    assert isinstance(x.flat[4], xp.ndarray) and len(x.flat) == 6
    assert xp.get_array_module(1, x) is xp and xp.get_array_module(np.zeros(1)) is np
    assert xp.broadcast(x, x[0]).shape == (2, 3)
    assert xp.asarray(np.ones(2, ">f8")).dtype.isnative
    x.diagonal()[...] = 1
    assert x.tolist() == [[1, 9, 2], [9, 1, 5]]


def test_answers_and_callbacks_stay_on_the_device(xp):
    x = xp.arange(6.0).reshape(2, 3)

    def reverse(row):
        assert isinstance(row, xp.ndarray)
        return row[::-1]

    assert xp.apply_along_axis(reverse, 1, x).tolist() == [[2, 1, 0], [5, 4, 3]]
    for answer in (xp.array_equal(x, x), xp.count_nonzero(x), xp.random.rand()):
        assert isinstance(answer, xp.ndarray) and answer.shape == ()


@pytest.mark.backends("cuda")
def test_the_cpu_has_the_names_that_cupy_shares_with_numpy(xp):
    from aiogpu._cpu.namespace import Namespace

    ours = Namespace()
    for theirs, mine, numpys in [
        (xp, ours, np),
        (xp.ndarray, ours.ndarray, np.ndarray),
        *[(getattr(xp, n), getattr(ours, n), getattr(np, n)) for n in ("fft", "linalg", "random")],
    ]:
        shared = {name for name in set(dir(theirs)) & set(dir(numpys)) if name[0] != "_"}
        # A GPU's pointer, and two names that later versions have dropped.
        assert {name for name in shared if not hasattr(mine, name)} <= {"data", "in1d", "trapz"}


@pytest.mark.backends("cpu")
def test_functions_and_arrays_describe_themselves(xp):
    pairs = [(xp.sum, np.sum), (xp.fft.fft, np.fft.fft), (xp.linalg.svd, np.linalg.svd)]
    for ours, theirs in [*pairs, (aiogpu.scipy.ndimage.zoom, scipy.ndimage.zoom)]:
        assert (ours.__name__, inspect.getdoc(ours)) == (theirs.__name__, inspect.getdoc(theirs))
        assert inspect.signature(ours) == inspect.signature(theirs)
    x = xp.ones(2)
    assert (xp.sin.__doc__, x.sum.__doc__) == (np.sin.__doc__, np.ndarray.sum.__doc__)
    assert repr(x) == "array([1., 1.], device='cpu:0')"


@pytest.mark.backends("cpu")
def test_functions_and_generators_can_be_copied(xp):
    rng = xp.random.default_rng(0)
    assert isinstance(rng, xp.random.Generator)
    state, twin = rng.bit_generator.state, copy.deepcopy(rng)
    first = rng.random(3).tolist()
    rng.bit_generator.state = state
    assert first == twin.random(3).tolist() == rng.random(3).tolist()
    for function in (xp.sin, xp.sum):
        assert float(pickle.loads(pickle.dumps(function))(xp.zeros(()))) == 0
