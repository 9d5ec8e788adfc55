"""The kernels of kernels.py, as one would write them for the CPU with Numba."""

import numpy as np
from numba import get_num_threads, njit, prange

NAME = "parallel Numba"


def finish():
    pass


@njit(parallel=True)
def diffuse(new, old, capacity, dt):
    n = len(old)
    for i in prange(1, n - 1):
        for j in range(1, n - 1):
            for k in range(1, n - 1):
                here = old[i, j, k]
                around = old[i - 1, j, k] + old[i + 1, j, k] + old[i, j - 1, k] + old[i, j + 1, k]
                around += old[i, j, k - 1] + old[i, j, k + 1]
                new[i, j, k] = here + dt * capacity[i, j, k] * (around - 6 * here)


@njit(parallel=True)
def transpose(out, x):
    for block in prange(len(x) // 32):
        for j0 in range(0, len(x), 32):
            for j in range(j0, j0 + 32):
                for i in range(block * 32, block * 32 + 32):
                    out[j, i] = x[i, j]


@njit(parallel=True)
def total(out, x):
    result = 0.0
    for i in prange(x.size):
        result += x[i]
    out[0] += result


@njit(parallel=True)
def histogram(out, x):
    threads = get_num_threads()
    counts = np.zeros((threads, 256), np.int32)
    for thread in prange(threads):
        for value in x[thread * x.size // threads : (thread + 1) * x.size // threads]:
            counts[thread, value] += 1
    out += counts.sum(0)


@njit(parallel=True, error_model="numpy")
def gravity(out, p, mass):
    for i in prange(len(p)):
        ax = ay = az = np.float32(0)
        for j in range(len(p)):
            x, y, z = p[j, 0] - p[i, 0], p[j, 1] - p[i, 1], p[j, 2] - p[i, 2]
            square = x * x + y * y + z * z + np.float32(0.01)
            pull = mass[j] / (square * np.sqrt(square))
            ax, ay, az = ax + x * pull, ay + y * pull, az + z * pull
        out[i, 0], out[i, 1], out[i, 2] = ax, ay, az


@njit(parallel=True)
def add(z, x, y):
    for i in prange(z.size):
        z[i] = x[i] + y[i]


ADDS = {NAME: add}
