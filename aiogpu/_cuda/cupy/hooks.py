"""Every change that aiogpu makes to CuPy, with its reason.

Compiled code reads an array's address without asking Python, so each way into compiled code that
touches an array's memory needs a row. A function that only calls hooked ones needs none.
"""

import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from aiogpu._cuda.context import Context
from aiogpu._cuda.cupy import (
    allocators,
    copies,
    fft,
    foreign,
    generators,
    handles,
    kernels,
    lending,
    operations,
    settings,
    user_graphs,
    waiting,
)
from aiogpu._cuda.cupy.copies import address_copy, byte_copy
from aiogpu._cuda.cupy.operations import (
    exposing,
    on_the_stream,
    operation,
    reading,
    reducing,
    using_no_elements,
)
from aiogpu._cuda.cupy.scopes import Scopes, current_stream
from aiogpu._cuda.graphs.recording import between_captures
from aiogpu._cuda.memory.allocator import Allocation
from aiogpu._patches import Patches, Wrapper
from aiogpu._runtime import filters, reductions, watchers


class Hook(NamedTuple):
    owner: str  # "module", or "module:Class Class"
    names: str  # none stands for all of a library's calls
    wrapper: Wrapper
    since: tuple[int, int] = (14, 2)

    def owners(self, module: ModuleType) -> list[Any]:
        return [getattr(module, name) for name in self.owner.partition(":")[2].split()] or [module]

    def names_in(self, module: ModuleType) -> list[str]:
        return self.names.split() or lending.calls_in(module)


_CORE = "cupy._core.core"
_ARRAY = f"{_CORE}:ndarray"
_POINTER = "cupy.cuda.memory:MemoryPointer"
_RUNTIME = "cupy.cuda.runtime"
_STREAM = "cupy.cuda.stream:_BaseStream"
_DEVICE = "cupy.cuda.device:Device"
_PLANS = "cupy.cuda.cufft:Plan1d PlanNd XtPlanNd"
_NVMATH = "cupy.fft._fft_nvmath"
_CONFIG = "cupy.fft._config:_FFTConfig"
_BINDINGS = "cupy_backends.cuda.libs"
_NEW = (14, 3)

KERNELS = [
    Hook("cupy._core._kernel:ufunc", "__call__", kernels.ufunc),
    Hook("cupy._core._kernel:ElementwiseKernel", "__call__", kernels.elementwise_or_reduction),
    Hook("cupy._core._reduction:ReductionKernel", "__call__", kernels.elementwise_or_reduction),
    Hook("cupy._core._reduction:_SimpleReductionKernel", "__call__", kernels.builtin_reduction),
    Hook("cupy._core.raw:RawKernel", "__call__", kernels.raw_kernel),
    Hook("cupy._core.raw:RawModule", "get_global", kernels.module_variable),
    Hook("cupy.cuda.function:Function", "__call__", kernels.function),
    Hook("cupy.cuda.function:Function", "linear_launch", kernels.linear_launch),
    Hook("cupyx.jit._interface:_JitRawKernel", "__call__", kernels.jit_kernel),
    Hook("cupy._core._fusion_trace", "trace", kernels.tracing_fusion),
    Hook("cupy._core._fusion_kernel:FusedKernel", "execute", kernels.fused_kernel),
]

COPIES = [
    Hook(_CORE, "array", copies.creation),
    Hook(_ARRAY, "copy", copies.duplication),
    Hook(_ARRAY, "get", copies.download),
    Hook(_ARRAY, "set", copies.upload),
    Hook(_ARRAY, "fill", operations.overwriting),
    Hook(_ARRAY, "__setitem__ _scatter_op", operations.assignment),
    Hook("cupy._core._routines_manipulation", "concatenate_method", operations.concatenation),
    Hook(_POINTER, "memset memset_async", byte_copy()),
    Hook(_POINTER, "copy_from_device copy_from_device_async", byte_copy("src")),
    Hook(_POINTER, "copy_from copy_from_async", byte_copy("mem")),
    Hook(_POINTER, "copy_from_host copy_from_host_async", byte_copy("mem")),
    Hook(_POINTER, "copy_to_host copy_to_host_async", byte_copy("mem", writes_self=False)),
    Hook(_RUNTIME, "memcpy memcpyAsync memcpyPeer memcpyPeerAsync", address_copy("dst", "src")),
    Hook(_RUNTIME, "memset memsetAsync", address_copy("ptr")),
    Hook("cupy.cuda.texture:CUDAarray", "copy_from", operation("self")),
    Hook("cupy.cuda.texture:CUDAarray", "copy_to", operation("out_arr")),
]

# Compiled code that hands addresses to cuBLAS, Thrust, CUB, cuda.compute, cuSOLVER or cuTENSOR.
LIBRARIES = [
    Hook(_ARRAY, "argpartition argsort dot __matmul__", reading),
    Hook(_ARRAY, "partition sort", operation("self")),
    Hook(_CORE, "asfortranarray _internal_asfortranarray", reading),
    Hook("cupy._core._routines_linalg", "dot matmul tensordot_core", reading),
    Hook("cupy._core._gufuncs:_GUFunc", "__call__", operations.matrix_product),
    Hook("cupy._core._routines_math", "scan_core", reading),
    # `x.sum()` and the like look these up at each call.
    Hook("cupy.cuda.cub", "device_reduce device_segmented_reduce", reading),
    Hook("cupy.cuda.cub", "device_scan", operation("x")),
    Hook("cupy.cuda.cub", "device_histogram", operation("y")),
    Hook("cupyx._cusolver", "gesvdj _gesvdj_batched", operation("a", only_if="overwrite_a")),
    Hook("cupyx._cusolver", "gesvda syevj gesv gels csrlsvqr", reading),
    Hook("cupyx._cusolver", "_gesvd_batched _syevj_batched _geqrf_orgqr_batched", reading),
    Hook("cupyx._cutensor", "elementwise_binary elementwise_trinary", reading),
    Hook("cupyx._cutensor", "_try_reduction_routine _try_elementwise_binary_routine", reading),
    Hook("cupyx._cutensor", "contraction reduction", operation("C")),
    Hook("cupyx._cutensor", "copyMg", operation("dst")),
    Hook("cupyx._cutensor", "contractionMg", operation("C D")),
    Hook(_DEVICE, "_get_handle", handles.for_each_stream),
]

# Addresses on their way to code that we cannot see into, and arrays on their way back.
ADDRESSES = [
    Hook(_ARRAY, "data", operations.exposing_pointer),
    Hook(_ARRAY, "__cuda_array_interface__ __dlpack__ toDlpack cstruct mdspan", exposing),
    Hook("cupy._core.dlpack", "toDlpack", exposing),
    Hook("cupy._core._routines_linalg", "_mat_ptrs", exposing),
    Hook("cupyx.cusparse:DnVecDescriptor DnMatDescriptor", "create", exposing),
    Hook("cupy.cuda.memory", "alloc", allocators.exporting),
    Hook("cupy._core.dlpack", "from_dlpack", foreign.importing_dlpack),
    Hook(
        "cupyx.distributed._nccl_comm:NCCLBackend",
        "all_reduce reduce broadcast reduce_scatter all_gather send recv send_recv scatter gather "
        "all_to_all",
        operations.on_the_given_stream,
    ),
]

# C calls that take bare addresses. CuPy's own use of them is ordered by the other rows.
BINDINGS = [
    *(
        Hook(f"{_BINDINGS}.{library}", "", lending.library_call)
        for library in ("cublas", "curand", "cusolver", "cusparse", "cutensor", "_cutensor")
    ),
    Hook(f"{_BINDINGS}.nccl", "groupEnd", lending.library_call),
    Hook(
        f"{_BINDINGS}.nccl:NcclCommunicator",
        "allReduce reduce broadcast bcast reduceScatter allGather send recv",
        lending.library_call,
    ),
    Hook(
        _RUNTIME,
        "memcpy2DAsync memcpy2DFromArrayAsync memcpy2DToArrayAsync memcpy3DAsync graphLaunch",
        lending.library_call,
    ),
    Hook("cupy.cuda.thrust", "sort argsort lexsort", lending.library_call),
]

# Python code that takes `x.data`, which would count as a write. These rows only add overlap.
READERS = [
    Hook("cupy._creation.basic", " ".join(watchers.CREATION), operations.creating),
    Hook(
        "cupy._creation.basic",
        "empty_like zeros_like ones_like full_like",
        operations.making_a_likeness,
    ),
    Hook("cupy.lib.stride_tricks", "as_strided", using_no_elements),
    Hook("cupy.fft._fft", "_align_real_input", using_no_elements, _NEW),
    Hook("cupy._manipulation.basic", "copyto", operations.overwriting),
    Hook("cupy._sorting.sort", "lexsort", reading),
    Hook("cupy._core._cuda_compute_histogram", "cuda_compute_bincount", operation("b"), _NEW),
    Hook("cupy.cublas", "iamax iamin asum dot dotu dotc nrm2 gemm geam dgmm syrk", reading),
    Hook("cupy.cublas", "batched_gesv", reading),
    Hook("cupy.cublas", "axpy gemv sbmv", operation("y")),
    Hook("cupy.cublas", "ger geru gerc", operation("a")),
    Hook("cupyx.lapack", "potrs", operation("b")),
    Hook("cupyx.scipy.linalg._decomp_lu", "lu_solve", operation("b", only_if="overwrite_b")),
    Hook(
        "cupyx.scipy.linalg._solve_triangular",
        "solve_triangular",
        operation("b", only_if="overwrite_b"),
    ),
    Hook("cupyx.cusparse", "csrmv spmv", operation("y")),
    Hook("cupyx.cusparse", "csrmm csrmm2 spmm", operation("c")),
    Hook("cupyx.cusparse", "csrgeam csrgeam2 spgeam csrgemm csrgemm2 spgemm spsm", reading),
    Hook("cupyx.cusparse", "csr2dense csc2dense sparseToDense", reading),
    Hook("cupyx.cusparse", "dense2csr dense2csc denseToSparse csr2csr_compress", reading),
    Hook("cupyx.cusparse", "coo2csr coo2csc csr2coo csc2coo", reading),
    Hook("cupyx.cusparse", "csr2csc csr2cscEx2 csc2csr csc2csrEx2", reading),
    Hook("cupyx.cusparse", "csrsm2", operation("b")),
    Hook("cupyx.cusparse", "csrsort cscsort coosort", operation("x")),  # those above may call them
    Hook("cupyx.cusparse:SpMatDescriptor", "create", operations.describing_a_matrix),
    Hook("cupyx.cusparse:_SpSM", "solve", operations.with_cached_analysis, _NEW),
    Hook("cupyx.scipy.sparse._index", "_csr_indptr_to_coo_rows", reading),
    Hook("cupyx.scipy.sparse.linalg._solve", "lsqr", reading),
    Hook("cupyx.linalg.sparse._solve", "lschol", reading),
]

# A grid has to know how far these reach, and along which axes.
FILTERS = [
    Hook("cupyx.scipy.ndimage._filters", filters.LINEAR_AND_RANK, operations.filtering),
    Hook("cupyx.scipy.ndimage._morphology", filters.MORPHOLOGY, operations.filtering),
    Hook("cupyx.scipy.signal._signaltools", filters.SIGNAL, operations.filtering),
    Hook("cupyx.scipy.signal._savitzky_golay", "savgol_filter", operations.filtering),
    Hook("cupyx.scipy.ndimage._interpolation", "shift", operations.filtering),
    Hook("cupy._manipulation.rearrange", "roll", operations.filtering),
    Hook("cupy._padding.pad", "pad", operations.filtering),
    Hook("cupy._math.misc", "convolve", operations.filtering),
    Hook("cupy._statistics.correlation", "correlate", operations.filtering),
    Hook(_ARRAY, f"{reductions.METHODS} argsort cumprod cumsum dot __matmul__", reducing),
    Hook(_ARRAY, "sort", lambda sort: reducing(sort, writes="self")),
    Hook("cupy._math.sumprod", f"{reductions.SUMS} {reductions.SCANS} gradient", reducing),
    Hook("cupy._math.trigonometric", "unwrap", reducing),
    Hook("cupy._sorting.sort", reductions.SORTS, reducing),
    Hook("cupy._sorting.search", reductions.PLACES, reducing),
    Hook("cupy._sorting.count", "count_nonzero", reducing),
    Hook("cupy._logic.truth", "all any", reducing),
    Hook("cupy._logic.comparison", reductions.COMPARISONS, reducing),
    Hook("cupy._statistics.order", reductions.ORDERS, reducing),
    Hook("cupy._statistics.meanvar", reductions.MOMENTS, reducing),
    Hook("cupy.linalg._product", reductions.PRODUCTS, reducing),
    Hook("cupy.linalg._einsum", "einsum", reducing),
    Hook("cupy.linalg._norms", "norm", reducing),
    Hook("cupy.fft._fft", reductions.FFTS, reducing),
    Hook("cupyx.scipy.fft._fft", reductions.FFTS, reducing),
    Hook("cupyx.scipy.fft._realtransforms", reductions.REAL_TRANSFORMS, reducing),
]

# Draws that overlap would repeat each other's numbers. `generators.LOCK` covers `RandomState`.
GENERATORS = [
    Hook("cupy.random._bit_generator:_cuRANDGenerator", "__init__ random_raw", generators.drawing),
    Hook(
        "cupy.random._generator_api:Generator",
        "beta binomial chisquare dirichlet exponential f gamma geometric hypergeometric integers "
        "logseries poisson power random standard_exponential standard_gamma standard_normal "
        "uniform",
        generators.drawing,
    ),
]

# A `with` block that is held across an await must not reach other tasks.
SETTINGS = [
    Hook(_PLANS, "__enter__", settings.enter_plan),
    Hook(_PLANS, "__exit__", settings.exit_plan),
    Hook("cupy.cuda.cufft", "get_current_plan", settings.current_plan),
    Hook("cupy.fft._callback:set_cufft_callbacks", "__enter__", settings.enter_callbacks),
    Hook("cupy.fft._callback:set_cufft_callbacks", "__exit__", settings.exit_callbacks),
    Hook(_CONFIG, "get_current_callback_manager", settings.current_callbacks),
    Hook("cupyx._ufunc_config", "_config", settings.ContextLocal),
    Hook("cupy._core.syncdetect", "_thread_local", settings.ContextLocal),
    Hook("cupy.cuda.memory_hook:MemoryHook", "__enter__", settings.enter_memory_hook),
    Hook("cupy.cuda.memory_hook:MemoryHook", "__exit__", settings.exit_memory_hook),
    Hook("cupy._core._optimize_config", "set_current_context", settings.optimizing),
]


def table(
    context: Context, scopes: Scopes, memory: allocators.Allocators, patches: Patches
) -> Iterator[Hook]:
    yield from KERNELS + COPIES + LIBRARIES + ADDRESSES + BINDINGS + READERS
    yield from FILTERS + GENERATORS + SETTINGS
    if int(os.environ.get("CUPY_ENABLE_UMP", "0")):
        for memory_type in ("cupy.cuda.memory:PooledMemory", f"{Allocation.__module__}:Allocation"):
            yield Hook(memory_type, "identity", operations.before_the_host_uses_it)

    # The user's streams and devices move the task, not the thread.
    yield Hook(_STREAM, "__enter__", scopes.enter)
    yield Hook(_STREAM, "__exit__", scopes.exit)
    yield Hook(_STREAM, "use", scopes.use)
    if context.backend.device_count > 1:
        yield Hook(_DEVICE, "__enter__", scopes.enter_device)
        yield Hook(_DEVICE, "__exit__", scopes.exit_device)
        yield Hook(_DEVICE, "use", scopes.use_device)
    yield Hook("cupy.cuda.stream", "get_current_stream", current_stream)
    yield Hook("cupy.cuda.stream:Event", "record", on_the_stream)
    yield Hook(
        _STREAM,
        "__eq__ __hash__ __repr__ done record wait_event add_callback launch_host_func "
        "is_capturing is_non_blocking priority",
        lending.keeping_the_ptr,
    )
    yield Hook("cupy.cuda.stream:Stream", "__del__", lending.keeping_the_ptr)

    # Debug mode reports these. One task's capture must not make another's call fail.
    yield Hook("cupy.cuda.stream:_BaseStream Event", "synchronize", waiting.for_a_stream_or_event)
    yield Hook(_DEVICE, "synchronize", waiting.for_the_device(context))
    yield Hook(_RUNTIME, "deviceSynchronize", waiting.for_the_device(context))

    graphs = user_graphs.UserGraphs(context, scopes)
    yield Hook(_STREAM, "begin_capture", graphs.begin)
    yield Hook(_STREAM, "end_capture", graphs.end)
    yield Hook("cupy.cuda.graph:Graph", "launch", user_graphs.launching)

    yield Hook("cupy.cuda.memory", "set_allocator", memory.set_for_all)
    yield Hook("cupy.cuda.memory", "_set_thread_local_allocator", memory.set_for_a_block)
    yield Hook("cupy.cuda.memory", "get_allocator", allocators.chosen_first)
    yield Hook("cupy.cuda.memory", "_get_thread_local_allocator", allocators.chosen_first)
    yield Hook("cupy.cuda.memory:MemoryPool", "free_all_blocks", memory.collecting_first)

    plans = fft.Plans(context, patches)
    yield Hook("cupy.fft._cache", "get_plan_cache", plans.one_cache)
    yield Hook(_CONFIG, "get_plan_cache", plans.one_cache)
    yield Hook(
        "cupy.fft._cache:PlanCache", "__getitem__ __setitem__ __delitem__", plans.on_any_stream
    )
    yield Hook(_PLANS, "fft", fft.with_own_work_area)
    yield Hook(
        "cupy.fft._callback:_LegacyCallbackManager", "create_plan", plans.with_legacy_callbacks
    )
    yield Hook(_NVMATH, "_try_use_nvmath", plans.through_nvmath, _NEW)
    yield Hook(f"{_NVMATH}:CachedFFT", "execute", fft.after_its_scale, _NEW)
    yield Hook(f"{_NVMATH}:CachedFFT", "_cupy_fft_cache_cleanup", fft.once_unused, _NEW)
    # Planning waits for the whole device.
    yield Hook(_PLANS, "__init__", between_captures)
    yield Hook("cupy.cuda.cufft:Plan1d PlanNd", "_create", between_captures, _NEW)
    yield Hook(f"{_NVMATH}:CachedFFT", "plan", between_captures, _NEW)
