"""Many small copies in one launch, where a `cudaMemcpyAsync` each would cost more than a graph."""

import struct
from collections.abc import Sequence

import cupy
from cupy.cuda import driver

from aiogpu._cuda.kernels import this_thread
from aiogpu._cuda.streams import CudaStream

_MOVES = 32  # in one launch
_THREADS, _MOST_BLOCKS = 256, 1024
_KERNEL = cupy.RawKernel(
    r"""
    typedef unsigned long long Word;
    struct Move { Word target, source, bytes; };  // with no bytes, `source` is itself the word
    struct Moves { Move of[MOVES]; };

    template <class T> __device__ void copy(Move move) {
        T *target = (T*)move.target, *source = (T*)move.source;
        Word n = blockIdx.x * blockDim.x + threadIdx.x;
        for (; n < move.bytes / sizeof(T); n += gridDim.x * blockDim.x)
            target[n] = source ? source[n] : 0;
    }

    extern "C" __global__ void aiogpu_move(const __grid_constant__ Moves moves) {
        const Move move = moves.of[blockIdx.y];
        if (!move.bytes) *(Word*)move.target = move.source;
        else if ((move.target | move.source | move.bytes) % 4) copy<unsigned char>(move);
        else if ((move.target | move.source | move.bytes) % 8) copy<unsigned>(move);
        else copy<Word>(move);
    }
    """.replace("MOVES", str(_MOVES)),
    "aiogpu_move",
)


def function() -> int:
    """The kernel, for the current device."""
    pointer: int = _KERNEL.kernel.ptr
    return pointer


def move(stream: CudaStream, kernel: int, words: Sequence[int]) -> None:
    """`words` has a target, a source and a number of bytes for each copy. Source 0 is zeros."""
    buffer, pointers = this_thread.arguments
    for start in range(0, len(words), 3 * _MOVES):
        some = words[start : start + 3 * _MOVES]
        struct.pack_into(f"{len(some)}Q", buffer, 8, *some)
        blocks = min(max(some[2::3]) // (8 * _THREADS) + 1, _MOST_BLOCKS)
        driver.launchKernel(
            kernel, blocks, len(some) // 3, 1, _THREADS, 1, 1, 0, stream.ptr, pointers, 0
        )
