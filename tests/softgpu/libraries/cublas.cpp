// cuBLAS's matrix products and sums, with scalars on the host, and real dot products and norms.
#include "library.h"

using namespace soft;

enum cublasStatus {
    CUBLAS_STATUS_SUCCESS,
    CUBLAS_STATUS_NOT_INITIALIZED,
    CUBLAS_STATUS_EXECUTION_FAILED = 13,
    CUBLAS_STATUS_NOT_SUPPORTED = 15
};
enum cublasOperation { CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C };
constexpr int CUBLAS_POINTER_MODE_HOST = 0;

struct Blas {
    void *stream, *workspace;  // only a workspace that the user has set
    int pointer_mode, math_mode;
};

// Column-major, and perhaps one of a batch.
struct Matrix {
    void* data;
    long leading;
    cublasOperation operation = CUBLAS_OP_N;
    long batch_stride = 0;
    bool listed = false;  // whether `data` is a list of the batch's addresses

    void* start(long item) const { return listed ? load<void*>(data, item) : data; }

    size_t position(long item, long row, long column) const {
        if (operation != CUBLAS_OP_N) std::swap(row, column);
        return item * batch_stride + column * leading + row;
    }

    template <class T>
    T at(long item, long row, long column) const {
        T value = load<T>(start(item), position(item, row, column));
        if constexpr (!std::is_floating_point_v<T>)
            if (operation == CUBLAS_OP_C) return std::conj(value);
        return value;
    }

    // Reading each element once spares the race check most of a product's work.
    template <class T>
    std::vector<T> by_rows(long item, long rows, long columns) const {
        std::vector<T> values;
        for (long i = 0; i < rows; i++)
            for (long j = 0; j < columns; j++) values.push_back(at<T>(item, i, j));
        return values;
    }
};

static cublasStatus launch_blas(Blas* handle, const char* name, std::function<void()> work) {
    auto run = [work, workspace = handle->workspace] {
        if (!workspace || note_access(workspace, 1, WRITE)) work();
    };
    return launch(handle->stream, name, run) ? CUBLAS_STATUS_SUCCESS
                                             : CUBLAS_STATUS_EXECUTION_FAILED;
}

// c = alpha a b + beta c, where c is m by n and a is m by k.
template <class T>
static cublasStatus gemm(Blas* handle, int m, int n, int k, const void* alpha, Matrix a, Matrix b,
                         const void* beta, Matrix c, int batch) {
    if (handle->pointer_mode != CUBLAS_POINTER_MODE_HOST) return CUBLAS_STATUS_NOT_SUPPORTED;
    return launch_blas(handle, "cublas gemm", [=, alpha = *(T*)alpha, beta = *(T*)beta] {
        for (long item = 0; item < batch; item++) {
            auto left = a.by_rows<T>(item, m, k), right = b.by_rows<T>(item, k, n);
            for (long i = 0; i < m; i++) {
                std::vector<T> row(n);
                for (long p = 0; p < k; p++)
                    for (long j = 0; j < n; j++) row[j] += left[i * k + p] * right[p * n + j];
                for (long j = 0; j < n; j++) {
                    T kept = beta == T() ? T() : beta * c.at<T>(item, i, j);
                    store<T>(c.start(item), c.position(item, i, j), alpha * row[j] + kept);
                }
            }
        }
    });
}

// c = alpha a + beta b.
template <class T>
static cublasStatus geam(Blas* handle, int m, int n, T* alpha, Matrix a, T* beta, Matrix b,
                         Matrix c) {
    if (handle->pointer_mode != CUBLAS_POINTER_MODE_HOST) return CUBLAS_STATUS_NOT_SUPPORTED;
    return launch_blas(handle, "cublas geam", [=, alpha = *alpha, beta = *beta] {
        for (long i = 0; i < m; i++)
            for (long j = 0; j < n; j++) {
                T second = beta == T() ? T() : beta * b.at<T>(0, i, j);
                store<T>(c.data, c.position(0, i, j), alpha * a.at<T>(0, i, j) + second);
            }
    });
}

// In the host's pointer mode, the call waits for its result.
template <class T>
static cublasStatus dot(Blas* handle, int n, T* x, long incx, T* y, long incy, T* result,
                        bool root = false) {
    bool on_host = handle->pointer_mode == CUBLAS_POINTER_MODE_HOST;
    cublasStatus status = launch_blas(handle, "cublas dot", [=] {
        T sum = 0;
        for (int i = 0; i < n; i++) sum += load<T>(x, i * incx) * load<T>(y, i * incy);
        if (root) sum = std::sqrt(sum);
        if (on_host) *result = sum;
        else store(result, 0, sum);
    });
    if (!status && on_host && cudaStreamSynchronize((cudaStream_t)handle->stream))
        return CUBLAS_STATUS_EXECUTION_FAILED;
    return status;
}

extern "C" {

cublasStatus cublasCreate_v2(Blas** handle) {
    Lock lock(mutex);
    if (admit(__func__, RUNTIME)) return CUBLAS_STATUS_NOT_INITIALIZED;
    *handle = new Blas{};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus cublasDestroy_v2(Blas* handle) {
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}
cublasStatus cublasGetVersion_v2(Blas*, int* version) {
    *version = 130000;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus cublasSetStream_v2(Blas* handle, void* stream) {
    handle->stream = stream;
    handle->workspace = nullptr;  // as the manual says
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus cublasGetStream_v2(Blas* handle, void** stream) {
    *stream = handle->stream;
    return CUBLAS_STATUS_SUCCESS;
}
cublasStatus cublasSetWorkspace_v2(Blas* handle, void* workspace, size_t bytes) {
    handle->workspace = bytes ? workspace : nullptr;
    return CUBLAS_STATUS_SUCCESS;
}
cublasStatus cublasSetPointerMode_v2(Blas* handle, int mode) {
    handle->pointer_mode = mode;
    return CUBLAS_STATUS_SUCCESS;
}
cublasStatus cublasGetPointerMode_v2(Blas* handle, int* mode) {
    *mode = handle->pointer_mode;
    return CUBLAS_STATUS_SUCCESS;
}
cublasStatus cublasSetMathMode(Blas* handle, int mode) {
    handle->math_mode = mode;
    return CUBLAS_STATUS_SUCCESS;
}
cublasStatus cublasGetMathMode(Blas* handle, int* mode) {
    *mode = handle->math_mode;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus cublasGemmStridedBatchedEx(Blas* handle, cublasOperation op_a, cublasOperation op_b,
                                        int m, int n, int k, const void* alpha, void* a,
                                        cudaDataType type, int lda, long stride_a, void* b,
                                        cudaDataType, int ldb, long stride_b, const void* beta,
                                        void* c, cudaDataType, int ldc, long stride_c, int batch,
                                        int, int) {
    auto typed = type == CUDA_R_32F   ? gemm<float>
                 : type == CUDA_R_64F ? gemm<double>
                 : type == CUDA_C_32F ? gemm<Complex64>
                 : type == CUDA_C_64F ? gemm<Complex128>
                                      : nullptr;
    if (!typed) return CUBLAS_STATUS_NOT_SUPPORTED;
    return typed(handle, m, n, k, alpha, {a, lda, op_a, stride_a}, {b, ldb, op_b, stride_b}, beta,
                 {c, ldc, CUBLAS_OP_N, stride_c}, batch);
}

cublasStatus cublasGemmEx(Blas* handle, cublasOperation op_a, cublasOperation op_b, int m, int n,
                          int k, const void* alpha, void* a, cudaDataType type, int lda, void* b,
                          cudaDataType, int ldb, const void* beta, void* c, cudaDataType, int ldc,
                          int, int) {
    return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, type, lda, 0, b, type,
                                      ldb, 0, beta, c, type, ldc, 0, 1, 0, 0);
}

#define GEMM_AND_GEAM(letter, T)                                                                   \
    cublasStatus cublas##letter##gemm_v2(Blas* handle, cublasOperation op_a, cublasOperation op_b, \
                                         int m, int n, int k, T* alpha, T* a, int lda, T* b,       \
                                         int ldb, T* beta, T* c, int ldc) {                        \
        return gemm<T>(handle, m, n, k, alpha, {a, lda, op_a}, {b, ldb, op_b}, beta, {c, ldc}, 1); \
    }                                                                                              \
    cublasStatus cublas##letter##gemmBatched(                                                      \
        Blas* handle, cublasOperation op_a, cublasOperation op_b, int m, int n, int k, T* alpha,   \
        T** a, int lda, T** b, int ldb, T* beta, T** c, int ldc, int batch) {                      \
        return gemm<T>(handle, m, n, k, alpha, {a, lda, op_a, 0, true}, {b, ldb, op_b, 0, true},   \
                       beta, {c, ldc, CUBLAS_OP_N, 0, true}, batch);                               \
    }                                                                                              \
    cublasStatus cublas##letter##geam(Blas* handle, cublasOperation op_a, cublasOperation op_b,    \
                                      int m, int n, T* alpha, T* a, int lda, T* beta, T* b,        \
                                      int ldb, T* c, int ldc) {                                    \
        return geam(handle, m, n, alpha, {a, lda, op_a}, beta, {b, ldb, op_b}, {c, ldc});          \
    }

GEMM_AND_GEAM(S, float)
GEMM_AND_GEAM(D, double)
GEMM_AND_GEAM(C, Complex64)
GEMM_AND_GEAM(Z, Complex128)

#define DOT_AND_NORM(letter, T)                                                              \
    cublasStatus cublas##letter##dot_v2(Blas* handle, int n, T* x, int incx, T* y, int incy, \
                                        T* result) {                                         \
        return dot(handle, n, x, incx, y, incy, result);                                     \
    }                                                                                        \
    cublasStatus cublas##letter##nrm2_v2(Blas* handle, int n, T* x, int incx, T* result) {   \
        return dot(handle, n, x, incx, x, incx, result, true);                               \
    }

DOT_AND_NORM(S, float)
DOT_AND_NORM(D, double)

}  // extern "C"
