// cuSPARSE's products and conversions of real CSR matrices with 32-bit indices that start at zero.
#include "library.h"

using namespace soft;

enum cusparseStatus {
    CUSPARSE_STATUS_SUCCESS,
    CUSPARSE_STATUS_EXECUTION_FAILED = 6,
    CUSPARSE_STATUS_NOT_SUPPORTED = 10
};
constexpr int CUSPARSE_INDEX_32I = 2, CUSPARSE_ORDER_COL = 1;

struct SparseHandle {
    void* stream;
};

struct Reals {
    void* data;
    cudaDataType type;

    bool supported() const { return type == CUDA_R_32F || type == CUDA_R_64F; }
    double get(size_t n) const {
        return type == CUDA_R_32F ? load<float>(data, n) : load<double>(data, n);
    }
    void set(size_t n, double value) const {
        type == CUDA_R_32F ? store<float>(data, n, value) : store<double>(data, n, value);
    }
};

// Column-major. A vector is one column.
struct Dense {
    long rows, columns, leading;
    Reals values;

    void scale(double by) const {
        for (long j = 0; j < columns; j++)
            for (long i = 0; i < rows; i++)
                values.set(j * leading + i, by ? by * values.get(j * leading + i) : 0);
    }
    double at(long i, long j) const { return values.get(j * leading + i); }
    void add(long i, long j, double value) const { values.set(j * leading + i, at(i, j) + value); }
};

struct Csr {
    long rows;
    void *offsets, *columns;
    Reals values;

    void for_each(auto visit) const {
        for (long row = 0; row < rows; row++)
            for (int n = load<int>(offsets, row); n < load<int>(offsets, row + 1); n++)
                visit(row, long(load<int>(columns, n)), values.get(n));
    }
};

static cusparseStatus launch_sparse(SparseHandle* handle, const char* name,
                                    std::function<void()> run) {
    return launch(handle->stream, name, std::move(run)) ? CUSPARSE_STATUS_SUCCESS
                                                        : CUSPARSE_STATUS_EXECUTION_FAILED;
}

template <class T>
static cusparseStatus describe(T** descriptor, bool supported, T value) {
    if (!supported || !value.values.supported()) return CUSPARSE_STATUS_NOT_SUPPORTED;
    *descriptor = new T(value);
    return CUSPARSE_STATUS_SUCCESS;
}

static cusparseStatus give(auto* target, auto value) {
    *target = value;
    return CUSPARSE_STATUS_SUCCESS;
}

static cusparseStatus destroy(auto* object) {
    delete object;
    return CUSPARSE_STATUS_SUCCESS;
}

extern "C" {

cusparseStatus cusparseCreate(SparseHandle** handle) { return give(handle, new SparseHandle()); }
cusparseStatus cusparseDestroy(SparseHandle* handle) { return destroy(handle); }
cusparseStatus cusparseGetVersion(SparseHandle*, int* version) { return give(version, 12600); }
cusparseStatus cusparseSetStream(SparseHandle* handle, void* stream) {
    return give(&handle->stream, stream);
}

// No call here reads one of these.
cusparseStatus cusparseCreateMatDescr(int** descriptor) { return give(descriptor, new int); }
cusparseStatus cusparseDestroyMatDescr(int* descriptor) { return destroy(descriptor); }

cusparseStatus cusparseCreateCsr(Csr** matrix, long rows, long, long, void* offsets, void* columns,
                                 void* values, int offset_type, int column_type, int base,
                                 cudaDataType type) {
    bool usual = offset_type == CUSPARSE_INDEX_32I && column_type == CUSPARSE_INDEX_32I && !base;
    return describe(matrix, usual, {rows, offsets, columns, {values, type}});
}
cusparseStatus cusparseCreateDnMat(Dense** matrix, long rows, long columns, long leading,
                                   void* values, cudaDataType type, int order) {
    return describe(matrix, order == CUSPARSE_ORDER_COL, {rows, columns, leading, {values, type}});
}
cusparseStatus cusparseCreateDnVec(Dense** vector, long size, void* values, cudaDataType type) {
    return describe(vector, true, {size, 1, size, {values, type}});
}
cusparseStatus cusparseDestroySpMat(Csr* matrix) { return destroy(matrix); }
cusparseStatus cusparseDestroyDnMat(Dense* matrix) { return destroy(matrix); }
cusparseStatus cusparseDestroyDnVec(Dense* vector) { return destroy(vector); }

cusparseStatus cusparseSpMM_bufferSize(SparseHandle*, int, int, void*, Csr*, Dense*, void*, Dense*,
                                       cudaDataType, int, size_t* size) {
    return give(size, 0);
}
cusparseStatus cusparseSpMM(SparseHandle* handle, int transpose_a, int transpose_b, void* alpha,
                            Csr* a, Dense* b, void* beta, Dense* c, cudaDataType type, int, void*) {
    auto number = [=](void* at) { return type == CUDA_R_32F ? *(float*)at : *(double*)at; };
    auto run = [=, a = *a, b = *b, c = *c, alpha = number(alpha), beta = number(beta)] {
        c.scale(beta);
        a.for_each([&](long i, long k, double value) {
            if (transpose_a) std::swap(i, k);
            for (long j = 0; j < c.columns; j++)
                c.add(i, j, alpha * value * (transpose_b ? b.at(j, k) : b.at(k, j)));
        });
    };
    return launch_sparse(handle, "cusparse product", run);
}

cusparseStatus cusparseSpMV_bufferSize(SparseHandle*, int, void*, Csr*, Dense*, void*, Dense*,
                                       cudaDataType, int, size_t* size) {
    return give(size, 0);
}
cusparseStatus cusparseSpMV(SparseHandle* handle, int transpose, void* alpha, Csr* a, Dense* x,
                            void* beta, Dense* y, cudaDataType type, int, void*) {
    return cusparseSpMM(handle, transpose, false, alpha, a, x, beta, y, type, 0, nullptr);
}

cusparseStatus cusparseSparseToDense_bufferSize(SparseHandle*, Csr*, Dense*, int, size_t* size) {
    return give(size, 0);
}
cusparseStatus cusparseSparseToDense(SparseHandle* handle, Csr* a, Dense* b, int, void*) {
    return launch_sparse(handle, __func__, [a = *a, b = *b] {
        b.scale(0);
        a.for_each([&](long i, long j, double value) { b.add(i, j, value); });
    });
}

cusparseStatus cusparseXcsr2coo(SparseHandle* handle, int* offsets, int, int count, int* rows,
                                int base) {
    if (base) return CUSPARSE_STATUS_NOT_SUPPORTED;
    return launch_sparse(handle, __func__, [=] {
        for (int row = 0; row < count; row++)
            for (int n = load<int>(offsets, row); n < load<int>(offsets, row + 1); n++)
                store(rows, n, row);
    });
}

cusparseStatus cusparseXcoo2csr(SparseHandle* handle, int* rows, int elements, int count,
                                int* offsets, int base) {
    if (base) return CUSPARSE_STATUS_NOT_SUPPORTED;
    return launch_sparse(handle, __func__, [=] {
        for (int row = 0, n = 0; row <= count; row++) {
            while (n < elements && load<int>(rows, n) < row) n++;
            store(offsets, row, n);
        }
    });
}

}  // extern "C"
