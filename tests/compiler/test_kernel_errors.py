"""Mistakes in kernels and their launches."""

import asyncio
import dataclasses
import inspect
import re

import numpy as np
import pytest

import aiogpu
from aiogpu import KernelError, lang
from tests.compiler.programs import define
from tests.compiler.test_kernel_language import saxpy
from tests.helpers import old_array, read, run_kernel, small_job

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.one_loop]

TABLE = [1, 2]
REFUSED = []


def refused(message):
    """The line to blame ends with `# here`."""
    return lambda function: REFUSED.append(pytest.param(function, message, id=function.__name__))


@refused("`try` cannot be used")
def exceptions(x):
    try:  # here
        x[0] = 1
    finally:
        x[1] = 1


@refused("needs a fixed length")
def comprehension(x):
    x[0] = len([n for n in range(3) if x[n]])  # here


@refused("must be a constant integer")
def slicing(x):
    x[:: lang.index()] = 0  # here


@refused("may have another")
def list_with_two_names(x):
    a, b = [0.0], [1.0]
    for _ in range(3):
        a[0] += 1  # here
        x[0], b = b[0], a


@dataclasses.dataclass
class Box:
    value: float


@refused("may have another")
def callers_dataclass(x):
    def change(inner):
        inner.value = 1  # here

    change(box := Box(0))
    x[0] = box.value


@refused("takes values")
def structural_pattern(x):
    match x.shape:  # here
        case (n,):
            x[0] = n


@refused("has 1 axes")
def too_many_indices(x):
    x[0, 0] = 0  # here


@refused("must be an integer")
def float_index(x):
    x[lang.index() / 2] = 0  # here


@refused("einsum cannot be called")
def numpy_function(x):
    x[0] = np.einsum("i->", x)  # here


@refused("that it has made itself")
def changed_list(x):
    TABLE[0] = x[0]  # here


@refused("missing has no value")
def undefined(x):
    x[0] = missing  # noqa: F821  # here


@refused("returns nothing")
def returns_a_value(x):
    return x[0]  # here


@refused("cannot become float64")
def complex_into_real(x):
    x[0] = x[0] * 1j  # here


@refused("must be positive constants")
def shared_of_unknown_size(x):
    lang.shared(len(x), float)  # here


@refused("too much")
def too_much_shared(x):
    lang.shared((100, 100), float)  # here


@refused("missing a required argument: 'value'")
def wrong_call(x):
    lang.atomic_add(x, 0)  # here


@refused("cannot be unpacked into 2")
def wrong_dimensions(x):
    i, j = lang.index()  # here
    x[i] = j


@refused("only some items")
def barrier_in_a_branch(x):
    if lang.local_index() < 2:
        lang.barrier()  # here


@refused("only some items")
def barrier_after_a_helpers_return(x):
    def helper():
        if x[lang.index()] > 0:
            return 0
        return lang.group_sum(1)  # here

    x[0] = helper()


@refused("only some items")
def barrier_in_a_loop_that_some_leave(x):
    for n in range(4):
        lang.barrier()  # here
        if n == lang.index():
            break


@refused("only some items")
def barrier_behind_a_variable(x):
    n = 0
    for _ in range(4):
        if n:
            lang.barrier()  # here
        if lang.index():
            n = 1


def recursive(n):
    return recursive(n - 1) if n else 0  # here


@refused("calls itself")
def recursion(x):
    x[0] = recursive(lang.index())


@pytest.mark.parametrize(("function", "message"), REFUSED)
async def test_refused_with_the_users_line_before_anything_is_queued(backend, function, message):
    x = await old_array()
    before = [stream.seq for stream in backend.streams]
    with pytest.raises(KernelError, match=re.escape(message)) as caught:
        aiogpu.kernel(function)(x)
    assert [stream.seq for stream in backend.streams] == before
    assert f'File "{__file__}", line' in str(caught.value)
    assert str(caught.value).endswith("# here")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: saxpy(x, 1.0), TypeError, "missing a required argument: 'x'"),
        (lambda x: saxpy(x, 1.0, np.ones(4)), TypeError, "numpy.ndarray'> for argument x.*upload"),
        (lambda x: saxpy(x, "1", x), TypeError, "for argument a"),
        (lambda x: saxpy(x, 2**64, x), OverflowError, "argument a"),
        (lambda x: saxpy(x, np.longdouble(1), x), TypeError, "argument a: kernels do not take"),
        (lambda x: saxpy(x, 1, x, b=2), TypeError, "unexpected keyword argument 'b'"),
        (lambda x: saxpy(x, 1, [x]), TypeError, "make it a tuple"),
        (lambda x: saxpy(x, 1, x, group=2048), ValueError, "too large"),
        (lambda x: saxpy(x, 1, x, group=(2, 2)), ValueError, "each of the 1 axes"),
        (lambda x: saxpy(x, 1, x, group=0.5), TypeError, "group takes"),
        (lambda x: saxpy(1, 1, 1), TypeError, "needs ndrange="),
        (lambda x: saxpy(x, 1, x, ndrange=-1), ValueError, "0 or more"),
        (lambda x: saxpy(x, 1, x, ndrange=slice(0, -1)), ValueError, "real indices"),
        (lambda x: saxpy(x, 1, x, ndrange=2.0), TypeError, "ndrange takes"),
        (lambda x: saxpy(x, 1, x, ndrange=(1,) * 6), ValueError, "0 to 5 axes"),
        (lambda x: saxpy(x, 1, x, ndrange=10**30), ValueError, "more than"),
    ],
)
async def test_bad_launches(call, error, message):
    x = await old_array()
    with pytest.raises(error, match=message) as caught:
        call(x)
    assert "in kernel saxpy" in str(caught.value)
    assert await read(x) == 0


@pytest.mark.devices(2)
async def test_an_array_of_another_device():
    x = await old_array()
    await saxpy(x, 1.0, x)
    with aiogpu.device(1), pytest.raises(ValueError, match=r"with aiogpu.device\(0\)"):
        saxpy(x, 1.0, x)


async def test_a_function_without_source_and_lang_outside_a_kernel():
    with pytest.raises(KernelError, match="file or a notebook cell"):
        aiogpu.kernel(eval("lambda x: None"))
    with pytest.raises(aiogpu.AiogpuError, match=r"@aiogpu\.kernel"):
        lang.index()


@aiogpu.kernel
def shift(out, x, by):
    i = lang.index()
    out[i + by] = x[i - 1] if i else 7


@aiogpu.kernel
def gather(out, x, indices):
    i = lang.index()
    out[i] = x[indices[i]]


async def test_a_write_out_of_bounds_touches_nothing_and_fails_its_task_alone():
    padded, x = await old_array(12), await old_array()

    async def culprit():
        shift(padded[4:8], x + 1.0, 1)

    error, _ = await asyncio.gather(culprit(), small_job(), return_exceptions=True)
    assert isinstance(error, KernelError)
    line = inspect.getsourcelines(shift.__wrapped__)[1] + 3
    assert "index 4 is out of bounds for axis 0 of out, which has size 4" in str(error)
    assert f"line {line}, in kernel shift" in str(error)
    assert (await aiogpu.download(padded)).tolist() == [0] * 5 + [7, 1, 1] + [0] * 4
    await shift(padded[4:8], x, 0)


@pytest.mark.parametrize("index", [-1, 3, 2**40, -(2**63)])
async def test_an_index_from_data(index):
    shown = index if abs(index) < 2**47 else ".* or beyond"
    with pytest.raises(KernelError, match=f"index {shown} is out of bounds for axis 0 of x"):
        await run_kernel(gather, np.zeros(2), np.ones(3), np.array([0, index]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("assert x[i] > 0, 'not positive'", "AssertionError: not positive"),
        ("y = x[i : i + 2].sum()", "needs index 4, and its axis has size 4"),
        ("x[i] = len(x[i - 1 :])", "cannot start or stop at a computed -1"),
        ("x[i] = np.linalg.inv(np.diag(x[:2]))[0, 0]", "Singular matrix"),
        ("x[i] = np.int8(1) + 100 * i", "out of bounds for int8"),
    ],
)
async def test_an_item_that_fails_names_its_line(body, message):
    failing = define(f"def failing(x):\n    i = lang.index()\n    {body}")["failing"]
    with pytest.raises(KernelError, match=message) as caught:
        await run_kernel(aiogpu.kernel(failing), np.zeros(4))
    assert "line 3" in str(caught.value) and body in str(caught.value)


async def test_a_range_larger_than_the_array():
    with pytest.raises(KernelError, match="index 4 is out of bounds"):
        await run_kernel(saxpy, np.zeros(4), 1.0, np.zeros(5), ndrange=5)


async def test_a_search_that_runs_off_the_end_stops():
    @aiogpu.kernel
    def search(x):
        n = 0
        while x[n] != 5:
            n += 1

    with pytest.raises(KernelError, match="index 3 is out of bounds"):
        await run_kernel(search, np.zeros(3))


async def test_accesses_that_the_host_can_check_cost_the_device_nothing():
    def stencil(out, x):
        i = lang.index()
        for k in range(-1, 2):
            out[i] += x[i + k] + x[(7 * i) % len(x)] + x[min(i + 2, len(x) - 1)] + x[-1]

    def logs(kernel, ndrange):
        layout = (np.dtype(float), (10,), (8,), 0)
        return kernel._planner.plan([None, None], [layout, layout], ndrange, None)[0].log_words > 0

    checked, unchecked = aiogpu.kernel(stencil), aiogpu.kernel(check_bounds=False)(stencil)
    assert [logs(checked, r) for r in (range(1, 9), range(9), range(1, 10))] == [False, True, True]
    assert not logs(unchecked, 10)
