"""The kernels of kernels.py, in CUDA C."""

import warnings

import cupy
import numpy as np
from cupyx import jit

NAME = "CUDA C"
SOURCE = r"""
extern "C" __global__ void diffuse(double* n, const double* o, const double* c, double dt, int s) {
    int k = 1 + blockIdx.x * blockDim.x + threadIdx.x;
    int j = 1 + blockIdx.y * blockDim.y + threadIdx.y;
    int at = ((1 + blockIdx.z) * s + j) * s + k;
    if (j >= s - 1 || k >= s - 1) return;
    double around = o[at - s * s] + o[at + s * s] + o[at - s] + o[at + s] + o[at - 1] + o[at + 1];
    n[at] = o[at] + dt * c[at] * (around - 6 * o[at]);
}
extern "C" __global__ void transpose(float* out, const float* x, int side) {
    __shared__ float tile[32][33];
    int row = threadIdx.y, column = threadIdx.x, i = blockIdx.y * 32, j = blockIdx.x * 32;
    for (int r = 0; r < 32; r += 8) tile[row + r][column] = x[(i + row + r) * side + j + column];
    __syncthreads();
    for (int r = 0; r < 32; r += 8) out[(j + row + r) * side + i + column] = tile[column][row + r];
}
extern "C" __global__ void total(double* out, const double* x) {
    __shared__ double partial[8];
    double mine = 0;
    for (int n = 0; n < 32; n++) mine += x[blockIdx.x * 256 * 32 + threadIdx.x + n * 256];
    for (int offset = 16; offset; offset /= 2) mine += __shfl_down_sync(~0u, mine, offset);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = mine;
    __syncthreads();
    if (threadIdx.x) return;
    for (int warp = 1; warp < 8; warp++) mine += partial[warp];
    atomicAdd(out, mine);
}
extern "C" __global__ void histogram(int* out, const unsigned char* x) {
    __shared__ int counts[256];
    counts[threadIdx.x] = 0;
    __syncthreads();
    int first = blockIdx.x * 256 * 32 + threadIdx.x;
    for (int n = 0; n < 32; n++) atomicAdd(&counts[x[first + n * 256]], 1);
    __syncthreads();
    atomicAdd(&out[threadIdx.x], counts[threadIdx.x]);
}
extern "C" __global__ void gravity(float* out, const float* p, const float* mass, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float ax = 0, ay = 0, az = 0, px = p[3 * i], py = p[3 * i + 1], pz = p[3 * i + 2];
    for (int j = 0; j < n; j++) {
        float x = p[3 * j] - px, y = p[3 * j + 1] - py, z = p[3 * j + 2] - pz;
        float square = x * x + y * y + z * z + 0.01f;
        float pull = mass[j] / (square * sqrtf(square));
        ax += x * pull, ay += y * pull, az += z * pull;
    }
    out[3 * i] = ax, out[3 * i + 1] = ay, out[3 * i + 2] = az;
}
extern "C" __global__ void add(float* z, const float* x, const float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) z[i] = x[i] + y[i];
}
"""
_diffuse, _transpose, _total, _histogram, _add = (
    cupy.RawKernel(SOURCE, name) for name in ("diffuse", "transpose", "total", "histogram", "add")
)
_gravity = cupy.RawKernel(SOURCE, "gravity")
finish = cupy.cuda.runtime.deviceSynchronize


def diffuse(new, old, capacity, dt):
    n = len(old)
    grid = (-(-(n - 2) // 128), -(-(n - 2) // 2), n - 2)
    _diffuse(grid, (128, 2), (new, old, capacity, dt, np.int32(n)))


def transpose(out, x):
    _transpose((len(x) // 32,) * 2, (32, 8), (out, x, np.int32(len(x))))


def total(out, x):
    _total((x.size // (256 * 32),), (256,), (out, x))


def histogram(out, x):
    _histogram((x.size // (256 * 32),), (256,), (out, x))


def gravity(out, p, mass):
    _gravity((len(p) // 256,), (256,), (out, p, mass, np.int32(len(p))))


with warnings.catch_warnings(action="ignore"):  # that it is experimental

    @jit.rawkernel()
    def _jit_add(z, x, y):
        i = jit.blockIdx.x * jit.blockDim.x + jit.threadIdx.x
        z[i] = x[i] + y[i]


SIZE = np.int32(1024)
ADDS = {
    "RawKernel": lambda z, x, y: _add((4,), (256,), (z, x, y, SIZE)),
    "cupyx.jit": lambda z, x, y: _jit_add((4,), (256,), (z, x, y)),
}
