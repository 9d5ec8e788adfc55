"""A kernel that only takes time, for `aiogpu.testing`."""

from collections.abc import Callable

import cupy
import numpy as np

from aiogpu._runtime.streams import Stream

_RELEASED, _EXPIRED = 0, 1
_launch = cupy.cuda.Function.__call__  # from before it is hooked: the kernel uses no array
_SPIN = cupy.RawKernel(
    r"""
    extern "C" __global__ void aiogpu_spin(long long nanoseconds, volatile int* flags) {
        long long start, now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
        do {
            if (flags && flags[0]) return;
            asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
        } while (now - start < nanoseconds);
        if (flags) flags[1] = 1;
    }
    """,
    "aiogpu_spin",
)


def occupy(
    stream: Stream, seconds: float, expired: Callable[[], None] | None
) -> Callable[[], None]:
    nanoseconds = np.int64(seconds * 1e9)
    if expired is None:
        _launch(_SPIN.kernel, (1,), (1,), (nanoseconds, np.uint64(0)))
        return lambda: None
    flags = np.frombuffer(cupy.cuda.alloc_pinned_memory(8), np.int32, 2)
    flags[:] = 0
    _launch(_SPIN.kernel, (1,), (1,), (nanoseconds, np.uint64(flags.ctypes.data)))
    stream.then(lambda: flags[_EXPIRED] and expired())
    return lambda: flags.put(_RELEASED, 1)
