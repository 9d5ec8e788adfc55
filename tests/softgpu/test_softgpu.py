"""softgpu's own promises, through plain CuPy."""

import ctypes
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aiogpu import _startup
from tests import softgpu
from tests.helpers import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.softgpu]

INVALID_CONTEXT = 201
RACE = """
import cupy
x = cupy.zeros(4)
with cupy.cuda.Stream(non_blocking=True):
    x.get()
"""


@pytest.fixture
def cp():
    """CuPy with none of aiogpu's hooks."""
    import cupy

    _startup.replace(None)
    yield cupy
    cupy.cuda.Device().synchronize()


@pytest.fixture
def races_of(cp):
    """Runs two statements about `x` on two streams, and counts the races."""

    def count(first, second, between=lambda one, other: None, non_blocking=True):
        x = cp.zeros(8)
        one, other = (cp.cuda.Stream(non_blocking=non_blocking) for _ in range(2))
        cp.cuda.Device().synchronize()
        before = softgpu.races()
        with one:
            exec(first, {"x": x})
        between(one, other)
        with other:
            exec(second, {"x": x})
        cp.cuda.Device().synchronize()
        return softgpu.races() - before

    return count


CONFLICTS = [("x.fill(1)", "x + 1"), ("x + 1", "x.fill(1)"), ("x.fill(0)", "x[3:4].fill(1)")]
ORDERINGS = {
    "an event": lambda one, other: other.wait_event(one.record()),
    "the host": lambda one, other: one.synchronize(),
}


@pytest.mark.racy
@pytest.mark.parametrize("statements", CONFLICTS)
def test_sees_a_race_even_if_the_timing_hid_it(races_of, statements):
    assert races_of(*statements, between=lambda *_: threading.Event().wait(0.05)) == 1


@pytest.mark.parametrize("by", ORDERINGS)
@pytest.mark.parametrize("statements", CONFLICTS)
def test_sees_none_in_ordered_work(races_of, statements, by):
    assert races_of(*statements, between=ORDERINGS[by]) == 0


@pytest.mark.parametrize("statements", [("x + 1", "x + 1"), ("x[:4].fill(1)", "x[4:].fill(1)")])
def test_sees_none_between_readers_or_separate_elements(races_of, statements):
    assert races_of(*statements) == 0


@pytest.mark.racy
@pytest.mark.parametrize("non_blocking", [False, True])
def test_the_default_stream_orders_only_blocking_streams(cp, races_of, non_blocking):
    barrier = lambda *_: cp.cuda.Stream.null.record()  # noqa: E731
    assert races_of("x.fill(1)", "x + 1", barrier, non_blocking) == non_blocking


def run_module(*arguments):
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)


def test_a_race_fails_the_command():
    result = run_module("tests.softgpu", "python", "-c", RACE)
    assert result.returncode == 1
    assert "softgpu: race: " in result.stderr


def test_a_race_in_a_child_process_fails_its_test(tmp_path):
    test = tmp_path / "test_child.py"
    test.write_text(f"from tests.helpers import python\ndef test(): python({RACE!r})")
    result = run_module("pytest", "-p", "tests.softgpu.plugin", "--rootdir", tmp_path, test)
    assert "softgpu: race: " in result.stdout and "1 failed" in result.stdout


def test_a_new_thread_cannot_launch_until_it_has_a_context(cp):
    kernel = cp.RawKernel('extern "C" __global__ void nothing() {}', "nothing").kernel

    def launch():
        pointer = ctypes.c_void_p(kernel.ptr)
        return ctypes.CDLL("libcuda.so.1").cuLaunchKernel(pointer, *[1] * 6, 0, None, None, None)

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(launch).result() == INVALID_CONTEXT
        thread.submit(cp.cuda.runtime.setDevice, 0).result()
        assert thread.submit(launch).result() == 0


def test_planning_an_fft_waits_for_every_stream(cp):
    from cupyx.scipy import fftpack

    x, before = cp.empty(17, complex), softgpu.plans()
    with ThreadPoolExecutor(1) as thread:
        with softgpu.paused(), cp.cuda.Stream(non_blocking=True):
            x.data.memset_async(0, x.nbytes)
            plan = thread.submit(fftpack.get_fft_plan, x)
            with pytest.raises(TimeoutError):
                plan.result(0.1)
        plan.result()
    assert softgpu.plans() == before + 1


def test_lazy_work_runs_only_once_the_host_waits_for_it(cp):
    x, y = cp.empty(4), cp.empty(4)
    first, second, other = (cp.cuda.Stream(non_blocking=True) for _ in range(3))
    with softgpu.lazy():
        x.data.memset_async(0, x.nbytes, first)
        y.data.memset_async(0, y.nbytes, other)
        second.wait_event(first.record())
        second.synchronize()
        threading.Event().wait(0.02)
        assert (first.done, other.done) == (True, False)
    other.synchronize()


def test_a_kernel_can_be_kept_from_loading(cp):
    kernel = cp.RawKernel('extern "C" __global__ void late() {}', "late")
    before = softgpu.calls("cuModuleLoadData")
    with ThreadPoolExecutor(1) as thread:
        with softgpu.loading_held():
            loaded = thread.submit(kernel.compile)
            while softgpu.calls("cuModuleLoadData") == before and not loaded.done():
                threading.Event().wait(0.01)
            with pytest.raises(TimeoutError):
                loaded.result(0.3)
        loaded.result()


def test_a_fault_is_sticky_until_it_is_cleared(cp):
    x = cp.ones(4)
    assert x.get().sum() == 4
    with softgpu.fault():
        for call in (cp.cuda.Device().synchronize, x.get):
            with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="IllegalAddress"):
                call()
    assert x.get().sum() == 4


def test_memory_can_be_filled_and_a_call_can_fail(cp):
    runtime = cp.cuda.runtime
    with softgpu.free_memory(1 << 20), pytest.raises(runtime.CUDARuntimeError, match="Allocation"):
        runtime.malloc(2 << 20)
    runtime.free(runtime.malloc(2 << 20))
    before = softgpu.streams()
    with (
        softgpu.failing("cudaStreamCreateWithPriority"),
        pytest.raises(runtime.CUDARuntimeError, match="Allocation"),
    ):
        runtime.streamCreate()
    stream = runtime.streamCreate()
    assert softgpu.streams() == before + 1
    runtime.streamDestroy(stream)
    assert softgpu.streams() == before


def test_counts_pageable_copies_and_uses_of_the_default_stream(cp):
    x, host = cp.empty(4), np.ones(4)
    copies, calls = softgpu.pageable_copies(), softgpu.default_stream_calls()
    x.data.copy_from_host_async(host.ctypes.data, host.nbytes)
    assert (softgpu.pageable_copies(), softgpu.default_stream_calls()) == (copies + 1, calls + 1)


def test_sparse_products_and_conversions_are_scipys(cp):
    import scipy.sparse
    from cupyx import cusparse
    from cupyx.scipy import sparse

    theirs = scipy.sparse.random(6, 4, 0.5, "csr", rng=0)
    ours, dense = sparse.csr_matrix(theirs), np.arange(8.0).reshape(4, 2)
    np.testing.assert_allclose((ours @ cp.asarray(dense)).get(), theirs @ dense)
    np.testing.assert_allclose((ours.T @ cp.ones(6)).get(), theirs.T @ np.ones(6))
    np.testing.assert_allclose(cusparse.sparseToDense(ours).get(), theirs.toarray())
    np.testing.assert_array_equal(cusparse.coo2csr(ours.tocoo()).indptr.get(), theirs.indptr)


def test_a_product_that_broadcasts(cp):
    a, b = np.arange(12.0).reshape(2, 1, 2, 3), np.arange(18.0).reshape(3, 3, 2)
    np.testing.assert_array_equal((cp.asarray(a) @ cp.asarray(b)).get(), a @ b)


def test_dot_products_and_norms(cp):
    from cupy import cublas

    x = cp.asarray([3.0, 4.0])
    assert (cublas.nrm2(x).item(), cublas.dot(x, x, np.empty(()))) == (5, 25)


def test_dot_products_of_bytes(cp):
    kernel = cp.ElementwiseKernel(
        "int32 a, int32 b",
        "int32 four, int32 low, int32 high",
        "four = __dp4a(a, b, 1); low = __dp2a_lo(a, b, 1); high = __dp2a_hi(a, b, 1)",
    )
    a, b = np.array([[3, -2, 5, -7], [-1, 4, 6, 2]], np.int8)
    halves = a.view(np.int16).astype(int)
    got = kernel(cp.asarray(a.view("i")), cp.asarray(b.view("i")))
    assert [x.item() for x in got] == [a @ b + 1, halves @ b[:2] + 1, halves @ b[2:] + 1]


def test_a_missing_call_raises(cp):
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="softgpu does not have"):
        cp.cuda.runtime.deviceGetMemPool(0)
    with pytest.raises(NotImplementedError, match="softgpu does not have"):
        cp.random.default_rng(0).poisson(1.0, 4)


@pytest.mark.parametrize(
    "expression",
    [
        "xp.fft.irfft2(xp.fft.rfft2(x) * 2)",
        "xp.fft.fft(x.astype('F'), axis=0)",
        "xp.linalg.cholesky(x @ x.T)",
        "x.argsort()",
    ],
)
def test_the_libraries_agree_with_numpy(cp, expression):
    host = np.random.default_rng(0).random((5, 6))
    result, expected = (eval(expression, {"xp": xp, "x": xp.asarray(host)}) for xp in (cp, np))
    np.testing.assert_allclose(result.get(), expected, atol=1e-5)
