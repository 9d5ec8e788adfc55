"""Each way into CuPy's compiled code, to name an output and to alias an array, is in order."""

import asyncio
import copy
import io
import pickle
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import aiogpu
from aiogpu.testing import delay
from tests.cuda.sweep.trial import RACES, WAITS, faults_of
from tests.helpers import SLOW, each

pytestmark = [
    pytest.mark.usefixtures("installed"),
    pytest.mark.backends("cuda"),
    pytest.mark.one_loop,
]

ON_SOFTGPU = {
    "operators": """
        x + 1; 1 - x; x * o; -x; x > o; x.__iadd__(o); x.__imul__(2); np.add(x, o); np.sum(x)
        x @ o; np.matmul(x, o); t @ t; t @ x; k @ k; v @ w; divmod(x, o)
    """,
    "outputs of ufuncs": """
        cp.add(x, o, out=y); cp.add(x, o, y); cp.add(x, o, out=(y,)); np.add(x, o, out=y)
        cp.divmod(x, o, y, s); cp.add.at(x, i, 1); cp.add.at(x, i, o); cp.add.at(x, np.s_[2:], 1)
        cp.add.reduce(x, 0, out=v); cp.add.accumulate(x, out=y); cp.add.reduceat(v, i, out=w)
        cp.add.outer(v, w, out=x); cp.clip(x, 0, 1.5, y); cp.copyto(x, o); cp.copyto(x, o, where=m)
        cp.copyto(x, v); cp.copyto(x, 0); cp.nan_to_num(x, nan=1)
    """,
    "reductions and scans": """
        x.sum(); cp.mean(x, 0); cp.argmax(x); x.sum(0, None, v); x.sum(0, out=v); x.argmax(0, i)
        x.var(); cp.cumsum(x); x.cumsum(0); cp.cumsum(x, 0, out=y); cp.cumsum(v, None, None, w)
        cp.nonzero(m); cp.bincount(i); cp.histogram(v, 4); cp.searchsorted(v, w)
    """,
    "products": """
        x.dot(o); x.dot(o, y); cp.dot(x, o, y); cp.matmul(x, o, out=y)
        cp.matmul(x, o, axes=[(0, 1)] * 3); cp.kron(x[:2, :2], o); cp.trace(x)
        cp.einsum("ij,jk", x, o); cp.tensordot(x, o, 1); cp.inner(x, o); cp.vdot(v, w)
        cp.outer(v, w, x); cp.linalg.matrix_power(x, 3); cp.linalg.cholesky(s); cp.linalg.norm(x)
        cp.cublas.gemm("N", "N", x, o, y); cp.cublas.geam("N", "T", 1, x, 1, o, y)
        cp.cublas.nrm2(v, c); cp.cublas.dot(v, w); cp.cublas.dot(v, w, np.empty(()))
    """,
    "sorting": """
        cp.sort(x); x.sort(); x.sort(0); w.argsort(); cp.argsort(x); w.partition(3)
        cp.partition(w, 3); cp.argpartition(w, 3); cp.median(x); cp.unique(i)
        cp.median(w, overwrite_input=True); cp.percentile(w, 30)
    """,
    "indexing": """
        x[i]; x[i, j]; x[m]; x[2:] + 1; x[i[0]]; cp.take(x, i); x.take(i, 0, y); x.put(i, w)
        put(x, ..., o); put(x, 0, 1); put(x, 0, 0); put(x, 0, v); put(x, i, 1); put(x, i, o)
        put(x, m, 3); put(x, (0, 0), c); put(x, i[0], v); put(x.T, ..., o.T); cp.putmask(x, m, 0)
        cp.fill_diagonal(x, 0); cp.where(m, x, o); cp.compress(m[0], x, 0); cp.place(x, m, v)
        cp.choose(i, x); cp.tile(x, 2); cp.roll(x, 1); cp.diag(v); cp.diff(x); x.clip(o, 9)
    """,
    "lists of arrays": """
        cp.concatenate([o, x]); cp.concatenate([o] * 9 + [x]); cp.stack([v] * 9 + [w])
        cp.concatenate([o[:4], x[4:]], out=y); cp.concatenate([o[:4], x[4:]], 0, y)
        cp.array([o, x]); cp.array([[v, w]] * 5); cp.asarray([c] * 9)
    """,
    "copies": """
        x.copy(); x.T.copy(); x.astype("f"); cp.array(x); cp.asfortranarray(x); x.flatten()
        cp.ascontiguousarray(x.T); copy.copy(x); copy.deepcopy(x); x.fill(0); x.fill(2); x.fill(c)
        x.get(); x.T.get(); x.get(order="F"); cp.asnumpy(x); float(c); x.tolist(); x.set(host)
        pickle.loads(pickle.dumps(x)); np.frombuffer(x.tobytes()); cp.save(io.BytesIO(), x)
        x.get(out=cupyx.empty_pinned((8, 8))); cp.zeros_like(x); cp.pad(x, 1); cp.repeat(x, 2)
    """,
    "views": """
        x[0].__imul__(2); x.T.__iadd__(1); x[::-1, ::2].fill(1); x.reshape(-1)[3:].fill(0)
        x.view("l").fill(0); z.real.fill(0); z.imag + 1; setattr(z, "imag", x); x[1:].base.fill(0)
        x.diagonal().fill(0); cp.split(x, 2)[1].fill(0); cp.broadcast_to(v, (8, 8)) + 1
        x.flat[3:9]; put(x.flat, np.s_[3:9], 0); put(x.flat, 2, c); x.flat.copy(); next(x.flat)
        cp.asarray(x, copy=False).fill(0); x.astype(float, copy=False).fill(0)
        cp.lib.stride_tricks.as_strided(x, (4,), (16,)).fill(0); x.view(Subclass).fill(0)
        cp.lib.stride_tricks.sliding_window_view(v, 3) + 1; x.view(Subclass) + o
    """,
    "borrowed memory": """
        cp.from_dlpack(x).fill(0); cp.from_dlpack(x) + 1; cp.asarray(foreign(x)) + 1
        cp.asarray(foreign(x)).fill(0); cp.add(foreign(x), o); put(y, ..., foreign(x))
        cp.array([foreign(x)] * 9); unowned(x) + 1; unowned(x).fill(0); unowned(x)[2:].get()
        cp.add(x, 1, out=foreign(y)); cp.ndarray(8, float, x.data + 64).fill(0)
    """,
    "pointers": """
        pointer(x).memset_async(0, 64); pointer(x).copy_from_device_async(pointer(o), 64)
        pointer(x).copy_from_async(pointer(o), 64)
        pointer(x).copy_from_host_async(host.ctypes.data, 64); x.data.memset_async(0, 64)
        pointer(x).copy_to_host_async(pinned.ctypes.data, 64)
        runtime.memsetAsync(address(x), 0, 64, mine())
        runtime.memcpyAsync(address(x), address(o), 64, runtime.memcpyDefault, mine())
        runtime.memcpyAsync(address(x), address(o), 64, runtime.memcpyDefault, stream.ptr)
    """,
    "kernels": """
        twice(x); twice(x, y); twice(x[0], y[1]); gather(x, i); scatter(v, i, w); sly(x, y)
        total(x); total(x, c); total(x, axis=0, out=v); fused(x, o); fused_in_place(x, o)
        fused_in_parts(x, o); raw.kernel.linear_launch(8, (x, x[1]))
        raw((1,), (8,), (x, y)); raw((1,), (8,), (x[1], y[2])); raw((1,), (8,), (x, pointer(y)))
        raw((1,), (8,), (np.uint64(address(x)), np.uint64(address(y)))); cast((1,), (8,), (x,))
        module.get_function("move")((1,), (8,), (x, y)); raw.kernel((1,), (8,), (x, x[1]))
        stencil((1,), (6,), (v[1:-1], w[1:-1])); raw((1,), (8,), (v[:1], w[:1]))
        before(v[1:], w[1:]); assembly((1,), (1,), (c,))
        jitted[1, 8](v, w); jitted((1,), (8,), (v, w)); cp.vectorize(doubled)(x)
    """,
    "streams and graphs": """
        x.get(stream=stream); x.get(stream); x.T.get(stream); x.set(host, stream)
        x.set(host, stream=stream); cp.asnumpy(x, stream); twice(x, y, stream=stream)
        raw((1,), (8,), (x, y), stream=stream); total(x, c, stream=stream)
        jitted((1,), (8,), (v, w), 0, stream)
        pointer(x).memset_async(0, 64, stream); on(stream, cp.add, x, o, y)
        on(cp.cuda.Stream(), cp.add, x, o, y); graph(cp.add, x, o, y).launch()
        graph(cp.add, x, o, y).launch(stream); on(stream, graph(x.fill, 0).launch)
    """,
    "FFTs": """
        cp.fft.fft(x); cp.fft.fft(z); cp.fft.fft2(z); cp.fft.rfft(x); cp.fft.irfft(z)
        cp.fft.irfft2(z); cp.fft.fft(z, norm="ortho"); fft.fft2(x); fft.dct(x); fft.irfft(z)
        fft.fft(z, overwrite_x=True); fft.fft2(z, overwrite_x=True); fft.ifftn(z, overwrite_x=True)
        fft.fft(z, plan=plan); plan.fft(z, z, -1); fftpack.fft(z, overwrite_x=True)
    """,
    "random numbers": """
        cp.random.normal(x, o); cp.random.shuffle(w); cp.random.permutation(w)
        cp.random.choice(w, 4); cp.random.default_rng(0).random(8, out=v)
        cp.random.default_rng(0).standard_normal(8, float, v)
        cp.random.default_rng(0).uniform(v, 2)
    """,
    "SciPy": """
        ndimage.gaussian_filter(x, 1); ndimage.gaussian_filter(x, 1, output=y)
        ndimage.gaussian_filter(x, 1, 0, y); ndimage.gaussian_filter(x, 1, output=x)
        ndimage.shift(x, 0.5, y); special.erf(x, y); signal.fftconvolve(v, w); signal.convolve(v, w)
        signal.correlate2d(x, o[:2, :2]); linalg.toeplitz(v, w)
        sparse.dia_matrix((x, i), (8, 8)).diagonal()
    """,
    "sparse matrices": """
        csr(v) @ w; csr(v) @ x; w @ csr(v); csr(v).T @ w; csr(v, i) @ w; sparse.linalg.norm(csr(v))
        csr(v).tocoo().tocsr().data; csr(v).sum(0); csr(v).__imul__(2).data; csr(v).data.fill(0)
        cupyx.cusparse.spmv(csr(v), w, u); cupyx.cusparse.spmm(csr(v), x.T, y.T)
        cupyx.cusparse.sparseToDense(csr(v), x.T); sparse.linalg.cg(csr(v), w, maxiter=2)[0]
    """,
    "aiogpu": """
        aiogpu.download(x); aiogpu.launch(cp.sin, x); aiogpu.upload(host, out=x)
        aiogpu.launch(cp.add, x, 1, out=y)
    """,
}
ON_A_GPU = {
    "most of cuSOLVER": """
        cp.linalg.solve(s, x); cp.linalg.solve(t, t); cp.linalg.inv(t); cp.linalg.det(s)
        cp.linalg.svd(x, compute_uv=False); cp.linalg.qr(x); cp.linalg.qr(t); cp.linalg.eigh(s)
        cp.linalg.lstsq(x, v); linalg.lu_factor(x); linalg.lu_factor(x.T, overwrite_a=True)
        linalg.solve_triangular(s, v); linalg.solve_triangular(s, v, overwrite_b=True)
        linalg.lu_solve(linalg.lu_factor(s), v, overwrite_b=True); cp.cublas.axpy(2, v, w)
        cp.cublas.scal(2, v); cp.cublas.gemv("N", 1, x, v, 0, w)
    """,
    "most of cuSPARSE": """
        (csr(v, i) @ csr(w, j)).toarray(); (csr(v, i) + csr(w, j)).toarray(); csr(v, i).tocsc().data
        sparse.csr_matrix(x).data; sparse.coo_matrix((v, (i, j))).tocsr().data
    """,
    "all of Thrust and cuRAND": """
        cp.lexsort(k); cp.sort(z); cp.random.default_rng(0).beta(x, o)
        cp.random.default_rng(0).poisson(x); cp.random.default_rng(0).binomial(k, 0.5)
    """,
}
# These use the default stream, or give away an address, so they wait for readers too.
BARRIERS = """
    x[[i] * 9 + [j]]; x[list(i) + list(j)]; x.take([i] * 9)
    put(x, np.arange(9) % 8, [v] * 7 + [w, v])
    pointer(x).copy_from(pointer(o), 64); runtime.memset(address(x), 0, 64)
    runtime.memcpyAsync(address(x), address(o), 64, runtime.memcpyDefault, 0)
    raw.kernel((1,), (8,), (x, y)); unseen(x.data.ptr, y.data.ptr); x.__dlpack__()
    unseen(x.__cuda_array_interface__["data"][0], y.__cuda_array_interface__["data"][0])
"""
MOVE = """extern "C" __global__ void move(const double* a, double* b) {
    b[threadIdx.x] = a[threadIdx.x];
}"""
CAST = 'extern "C" __global__ void cast(const double* a) { ((double*)a)[threadIdx.x] = 0; }'
STENCIL = """extern "C" __global__ void stencil(const double* a, double* b) {
    int i = threadIdx.x;
    b[i] = a[i - 1] + a[i + 1];
}"""
ASSEMBLY = """extern "C" __global__ void assembly(const double* a) {
    asm volatile("st.f64 [%0], %1;" :: "l"(a), "d"(3.0));
}"""


def doubled(a):
    return 2 * a


@pytest.fixture
def names(xp):
    import cupy.cublas  # noqa: F401
    import cupyx.scipy.sparse.linalg
    from cupyx import jit
    from cupyx.scipy import fft, fftpack, linalg, ndimage, signal, sparse, special

    from aiogpu._cuda.cupy.arrays import data_of
    from aiogpu._cuda.transfers.pieces import memcpyAsync
    from aiogpu._runtime.addresses import export

    def pointer(array):
        """As if `array.data` had been taken in an earlier step, which orders nothing now."""
        export(data_of(array).mem)
        return data_of(array)

    def foreign(array):
        interface = {"shape": array.shape, "typestr": array.dtype.str, "version": 3}
        interface["data"] = (pointer(array).ptr, False)
        return SimpleNamespace(__cuda_array_interface__=interface)

    def unowned(array):
        memory = xp.cuda.UnownedMemory(pointer(array).ptr, array.nbytes, array)
        return xp.ndarray(array.shape, array.dtype, xp.cuda.MemoryPointer(memory, 0))

    def on(stream, call, *args):
        with stream:
            call(*args)

    def graph(call, *args):
        with xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            call(*args)
            graphs.append(stream.end_capture())
        return graphs[-1]

    def csr(data, columns=None):
        """It shares `data`, and has one element in each row."""
        matrix = sparse.csr_matrix((8, 8))
        matrix.data, matrix.indptr = data, xp.arange(9, dtype="i")
        matrix.indices = matrix.indptr[:8] if columns is None else columns.astype("i")
        matrix.has_canonical_format = True  # finding that out would wait for the device
        return matrix

    def unseen(source, target):
        """As another library would copy, if it had the stream without our knowing."""
        memcpyAsync(target, source, 64, 4, vars(xp.cuda.get_current_stream())["ptr"])

    def in_place(a, b):
        a += b

    def in_parts(a, b):
        """CuPy has another kind of fused kernel for this."""
        a += b[0]

    def jitted(a, b):
        b[jit.threadIdx.x] = a[jit.threadIdx.x]

    graphs, kernel = [], xp.ElementwiseKernel
    modules = (
        aiogpu,
        copy,
        cupyx,
        fft,
        fftpack,
        io,
        linalg,
        ndimage,
        pickle,
        signal,
        sparse,
        special,
    )
    return {module.__name__.rpartition(".")[2]: module for module in modules} | {
        "cp": xp,
        "np": np,
        "runtime": xp.cuda.runtime,
        "host": np.ones((8, 8)),
        "pinned": cupyx.empty_pinned(8),
        "stream": xp.cuda.Stream(non_blocking=True),
        "mine": lambda: xp.cuda.get_current_stream().ptr,
        "plan": fftpack.get_fft_plan(xp.empty((8, 8), complex), axes=-1),
        "put": lambda array, key, value: array.__setitem__(key, value),
        "Subclass": type("Subclass", (xp.ndarray,), {}),
        "address": lambda array: pointer(array).ptr,
        **{
            helper.__name__: helper
            for helper in (pointer, foreign, unowned, on, graph, csr, unseen, doubled)
        },
        "twice": kernel("T a", "T b", "b = 2 * a", "twice"),
        "gather": kernel("raw T a, I at", "T b", "b = a[at]", "gather"),
        "scatter": kernel("T a, I at", "raw T b", "b[at] = a", "scatter"),
        "sly": kernel("T a", "T b", "b = 1; const_cast<T&>(a) = 0", "sly"),
        "total": xp.ReductionKernel("T a", "T b", "a", "a + b", "b = a", "0", "total"),
        "fused": xp.fuse(kernel_name="fused")(lambda a, b: a * b + 1),
        "fused_in_place": xp.fuse(in_place),
        "fused_in_parts": xp.fuse(in_parts),
        "raw": xp.RawKernel(MOVE, "move"),
        "cast": xp.RawKernel(CAST, "cast"),
        "stencil": xp.RawKernel(STENCIL, "stencil"),
        "assembly": xp.RawKernel(ASSEMBLY, "assembly"),
        "before": kernel("raw T a", "T b", "b = (&a[0])[i - 1]", "before"),
        "module": xp.RawModule(code=MOVE),
        "jitted": jit.rawkernel()(jitted),
    }


@pytest.mark.parametrize(
    "text",
    [pytest.param(text, id=kind) for kind, text in ON_SOFTGPU.items()]
    + [pytest.param(text, id=it, marks=pytest.mark.hardware(it)) for it, text in ON_A_GPU.items()],
)
async def test_gives_the_values_of_one_stream(names, text):
    found = {line: faults for line in each(text) if (faults := await faults_of(line, names))}
    assert found == {}


async def test_what_hides_its_arrays_is_in_order_too(names):
    found = {line: set(await faults_of(line, names)) - {WAITS} for line in each(BARRIERS)}
    assert {line: faults for line, faults in found.items() if faults} == {}


@pytest.mark.softgpu
@pytest.mark.racy
@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("unseen(address(x), cp.empty(8).data.ptr)", RACES),
        ("x + 1, unseen(cp.ones(8).data.ptr, address(x))", RACES),
        ("x.__iadd__(0)", WAITS),
    ],
)
async def test_a_trial_can_fail(names, line, fault):
    assert fault in await faults_of(line, names)


async def test_a_modules_variable_is_memory_too(xp):
    source = """__device__ double kept;
    extern "C" __global__ void keep(const double* a) { kept = *a; }
    extern "C" __global__ void recall(double* a) { *a = kept; }"""
    module = xp.RawModule(code=source)
    keep, recall = (partial(module.get_function(name), (1,), (1,)) for name in ("keep", "recall"))
    variable = xp.ndarray((), float, module.get_global("kept"))
    x, y = xp.full((), 2.0), xp.zeros(())
    recall((y,)), variable.fill(1.0)

    async def late(call, *args):
        delay(SLOW)
        call(*args)

    async def at_once(call, *args):
        return call(*args)

    await asyncio.gather(late(keep, (x,)), at_once(recall, (y,)))
    assert y.item() == 2
    await asyncio.gather(late(variable.fill, 3.0), at_once(recall, (y,)))
    assert y.item() == 3
    assert await asyncio.gather(late(keep, (x,)), at_once(variable.item)) == [None, 2]


@pytest.mark.devices(2)
async def test_across_devices(names, xp):
    def on_other(call, *args):
        with xp.cuda.Device(1):
            result = call(*args)
        return xp.asarray(result)

    text = "on_other(x.copy); on_other(x.T.copy); on_other(cp.array, x); on_other(x.get)"
    text += "; cp.copyto(y, on_other(cp.asarray, x))"
    for line in each(text):
        assert await faults_of(line, names | {"on_other": on_other}) == [], line
