"""A kernel's source says which arguments it only reads, and any doubt counts as a write."""

import pytest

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
        ("const float* a, float* b", "b[0] = ((const int*)a)[0];"),
        ("const float* a, float* b", "f(a, b);", "void f(const float* p, float* q) { *q = *p; }"),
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
        ("const float* a, float* b", "const_cast<float*>(a)[0] = 1;"),
        ("const float* a, float* b", "b[((const int*)b)[0] + ((int*)a)[0]++] = 1;"),
        ("const float* a, float* b", "auto p = a + 1; const float* q = p; ((float*)q)[0] = 1;"),
        ("const float* a, float* b", "f(a);", "void f(const float* p) { ((float*)p)[0] = 1; }"),
        ("const float* a, float* b", "AT(a) = 1;", "#define AT(p) (((float*)(p))[0])"),
        ("const float* a, float* b", "", "__global__ void k(float* a, int* b) {}"),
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
