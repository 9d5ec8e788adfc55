"""A kernel's source says which arguments it only reads, and any doubt counts as a write."""

import pytest

from aiogpu._cuda.cupy.extents import ANYWHERE, extents
from aiogpu._cuda.cupy.sources import Access, jit_kernel, raw_kernel


def only_read(parameters, body="", before=""):
    code = f'{before}\nextern "C" __global__ void k({parameters}) {{ {body} }}'
    return raw_kernel(code, "k", 2)[0][0] is Access.READ


@pytest.mark.parametrize(
    "source",
    [
        ("const float* a, float* b",),
        ("float const * __restrict__ a, float* b",),
        ("const float a[], float* b",),
        ("const complex<float>* a, Pair<int, int>* b",),
        ("const CArray<float, 1, true> a, float* b",),
        ("const float* a /* (float*)a */, float* b", "// ((float*)a)[0] = 1;\n"),
        ("const float* a, float* b", "b[(i * n) + j] = a[(i & m) + j];"),
        ("const float* a, float* b", "*b = *(int*)a;"),
        ("const float* a, float* b", "((float4*)b)[0] = ((const float4*)a)[0];"),
        ("const float* a, float* b", "b[0] = ((const int*)a)[0];"),
        ("const float* a, float* b", "f(a, b);", "void f(const float* p, float* q) { *q = *p; }"),
        ("const float* a, float* b", 'asm("ld.global.nc.f32 %0, [%1];" : "=f"(*b) : "l"(a));'),
        ("const float* a, float* b", "", "#include <cupy/complex.cuh>\n#include <type_traits>"),
    ],
)
def test_reads(source):
    assert only_read(*source)


@pytest.mark.parametrize(
    "source",
    [
        ("float* a, float* b",),
        ("float* const a, float* b",),
        ("const float** a, float* b",),
        ("const Pointer a, float* b",),
        ("PARAMETERS",),
        ("const float* a, float* b", "((float*)a)[0] = 1;"),
        ("const float* a, float* b", "*(float*)a = 1;"),
        ("const float* a, float* b", "*(float*)(n == 1 ? b : a) = 1;"),
        ("const float* a, float* b", "const_cast<float*>(a)[0] = 1;"),
        ("const float* a, float* b", "b[((const int*)b)[0] + ((int*)a)[0]++] = 1;"),
        ("const float* a, float* b", "auto p = a + 1; const float* q = p; ((float*)q)[0] = 1;"),
        ("const float* a, float* b", "f(a);", "void f(const float* p) { ((float*)p)[0] = 1; }"),
        ("const float* a, float* b", "AT(a) = 1;", "#define AT(p) (((float*)(p))[0])"),
        ("const float* a, float* b", "", "__global__ void k(float* a, int* b) {}"),
        ("const float* a, float* b", 'asm volatile("st.global.f32 [%0], 0;" :: "l"(a));'),
        ("const float* a, float* b", 'asm("ld.u32 r, [%1];" "red.add.u32 [%0], r;" :: "l"(a));'),
        ("const float* a, float* b", 'asm(STORE :: "l"(a));'),
        ("const float* a, float* b", "f(a);", '#include "mine.cuh"'),
        ("const float* a, float* b", "size_t n = (size_t)a; *(float*)n = 1;"),
        ("const float* a, float* b", "const float* p; p = a; *(float*)p = 1;"),
        ("const float* a, float* b", "((Mutable)a)[0] = 1;", "typedef float* Mutable;"),
        ("const float* a, float* b", "const_cast<P>(a)[0] = 1;", "using P = float*;"),
    ],
)
def test_may_write(source):
    assert not only_read(*source)


def test_a_jit_kernel_only_reads_what_it_only_loads_from():
    def kernel(loaded, stored, added, row, passed):
        stored[0] = loaded[len(loaded) - 1] + loaded.size
        added[0] += 1
        print(row[0], passed)

    accesses = jit_kernel(kernel, (1, 1, 1, 2, 1))
    assert [access is Access.READ for access in accesses] == [True, False, False, False, False]


@pytest.mark.parametrize(
    ("code", "loads"),
    [
        ("void k(float** t) {}", True),
        ("void k(const float* const* __restrict__ t) {}", True),
        ("void k(float* t[]) {}", True),
        ("void k(long* t) { float* p = (float*)t[0]; }", True),
        ("void k(long* t) { auto p = reinterpret_cast<const float *>(*t); }", True),
        ("void k(long* t) { long at = *t; *(float*)at = 2 * at; }", True),
        ("void k(char* t) { ((int4*)t)[0] = reinterpret_cast<const int4*>(t + 16)[0]; }", False),
        ("struct S { int n; float* p; }; void k(S* s) {}", True),
        ("typedef struct { float* p; } S; void k(S s) {}", True),
        ("using P = float*; void k(P* t) {}", True),
        ("#define P float*\n void k(P* t) {}", True),
        ("__device__ float* kept; void k() {}", True),
        ('void k(long* t) { asm("ld.f32 %0, [%1];" : "=f"(v) : "l"(*t)); }', True),
        ("void k(const long* at, float* x) { float* p = x + 2 * at[0]; *p = *x * x[1]; }", False),
        ("struct S { int n; }; __device__ float* f(float* p) { return p; } void k(S* s) {}", False),
        ('void k(long* t) { asm("mov.u64 %0, %%clock64;" : "=l"(*t)); }', False),
    ],
)
def test_whether_it_may_use_an_address_from_memory(code, loads):
    assert raw_kernel(code, "k", 1).loads_addresses is loads


INDEX = "int i = blockIdx.x * blockDim.x + threadIdx.x;"


@pytest.mark.parametrize(
    ("body", "elements"),
    [
        ("*p = p[0] + 1; atomicAdd(p, 1); atomicAdd(&p[2], 1);", (0, 2)),
        (f"{INDEX} p[i] = 0;", (0, 63)),
        (f"{INDEX} if (i < n) p[i] = p[i - 1];", (-1, 9)),
        (f"{INDEX} if (i > 0 && i < n - 1) {{ p[i] = p[i - 1] + p[i + 1]; }}", (0, 9)),
        (f"{INDEX} if (i < 1 || i >= n) return; p[(size_t)i * 2 - 2] = 0;", (0, 16)),
        (f"{INDEX} if (i < n) {{}} else p[i] = 0;", (0, 63)),
        (f"{INDEX} if (i < n || q[0]) p[i] = 0;", (0, 63)),
        (f"{INDEX} if (q[0]) {{ if (i >= n) return; }} p[i] = 0;", (0, 63)),
        (f"{INDEX} if (q[0]) if (i >= n) return; p[i] = 0;", (0, 63)),
        ("for (long i = threadIdx.x; i < n; i += blockDim.x * gridDim.x) p[i] = 0;", (0, 9)),
        ("for (int i = 0; i < 2; i++) for (int j = 0; j <= SIDE; ++j) p[i * n + j] = 0;", (0, 13)),
        (f"long t = clock(); while (clock() - t < 9) {{}} {INDEX} if (i == 4) p[i] = 0;", (0, 4)),
        (f"{INDEX} if ((i > 0) && (i < n) && p[i - 1] < 0) if (p[i] > 1) p[i] = 0;", (0, 9)),
        (f"{INDEX} if (p[i] < 0 && i < n) p[i] = 0;", (0, 63)),
        (f"{INDEX} if (q[0] or q[1] && i < n) p[i] = 0;", (0, 63)),
        (f"{INDEX} if (i < n) p[i] = (i & 1);", (0, 9)),
        ("int i = 0; if (int i = q[0]) p[i] = 0;", None),
        ("int i = 0; for (int i = q[0]; p[i] < 0; i++) {}", None),
        ('int i = 0; asm("mov.u32 %0, %%laneid;" : "=r"(i)); p[i] = 0;', None),
        ("int i = 0, j = n; thrust::swap(i, j); p[i] = 0;", None),
        ("int i = 0; Index& j = i; j = n; p[i] = 0;", None),
        ("int i = 0; next(i); p[i] = 0; } template <class I> void next(I& k) { k++;", None),
        ("reinterpret_cast<float4&>(p[0]).w = 0;", None),
        (f"{INDEX} if (i < n) {{ i += 5; p[i] = 0; }}", None),
        (f"{INDEX} if (i < n) {{ short i = q[0]; p[i] = 0; }}", None),
        ("n *= 9; for (int i = 0; i < n; i++) p[i] = 0;", None),
        ("for (int i = 0; i < n; i++) p[i++] = 0;", None),
        ("int i = 0; f(&i); p[i] = 0;", None),
        ("p[q[0]] = 0;", None),
        ("p += n; *p = 0;", None),
        ("*p++ = 0; *p = 0;", None),
        ("*(p + n) = 0;", None),
        ("f(&p[0]);", None),
        ("((float4*)p)[0].x = 0;", None),
        ("*(float4*)p = q[0];", None),
        ("AT(0) = 0;", None),
    ],
)
def test_how_far_it_reaches_from_a_pointer(body, elements):
    code = "#define SIDE 3\n#define AT(k) p[k + 99]\n"
    code += f"__global__ void k(float* __restrict__ p, const int* q, int n) {{ {body} }}"
    reach = extents((code, "k", (2,), (32,)), (None, None, 10))[0]
    assert reach == (ANYWHERE if elements is None else (4 * elements[0], 4 * elements[1] + 3))


@pytest.mark.parametrize(
    ("before", "element", "reach"),
    [
        ("", "uint8_t", (0, 1)),
        ("", "uchar4", (0, 7)),
        ("#include <cupy/complex.cuh>", "complex<double>", (0, 31)),
        ("", "Mine", ANYWHERE),
        ('#include "mine.cuh"', "float", ANYWHERE),
    ],
)
def test_the_size_of_an_element(before, element, reach):
    code = f"{before}\n__global__ void k({element}* p) {{ p[1] = p[0] * v.p; }}"
    assert extents((code, "k", (1,), (1,)), (None,)) == [reach]
