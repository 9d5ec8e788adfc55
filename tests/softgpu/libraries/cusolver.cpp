// cuSOLVER's real Cholesky factorisation. A handle owns device memory, which every call is
// taken to write, so calls that overlap on one handle race.
#include "library.h"

using namespace soft;

enum cusolverStatus {
    CUSOLVER_STATUS_SUCCESS,
    CUSOLVER_STATUS_NOT_INITIALIZED,
    CUSOLVER_STATUS_EXECUTION_FAILED = 6
};
enum cublasFillMode { CUBLAS_FILL_MODE_LOWER, CUBLAS_FILL_MODE_UPPER };

struct Solver {
    void *stream, *state;
};

// Returns the order of the first minor that is not positive definite, or 0.
template <class T>
static int factorise(cublasFillMode fill, long n, T* a, long lda) {
    auto at = [&](long i, long j) {
        return fill == CUBLAS_FILL_MODE_LOWER ? j * lda + i : i * lda + j;
    };
    for (long j = 0; j < n; j++)
        for (long i = j; i < n; i++) {
            T rest = load<T>(a, at(i, j));
            for (long k = 0; k < j; k++) rest -= load<T>(a, at(i, k)) * load<T>(a, at(j, k));
            if (i == j && !(rest > 0)) return j + 1;
            store<T>(a, at(i, j), i == j ? std::sqrt(rest) : rest / load<T>(a, at(j, j)));
        }
    return 0;
}

template <class T>
static cusolverStatus potrf(Solver* handle, cublasFillMode fill, int n, T* a, int lda, T* workspace,
                            int* info) {
    auto run = [=, state = handle->state] {
        store<int>(state, 0, 0);
        store<T>(workspace, 0, 0);
        store(info, 0, factorise(fill, n, a, lda));
    };
    bool queued = launch(handle->stream, "cusolver potrf", run);
    return queued ? CUSOLVER_STATUS_SUCCESS : CUSOLVER_STATUS_EXECUTION_FAILED;
}

extern "C" {

cusolverStatus cusolverDnCreate(Solver** handle) {
    void* state = allocate_state(__func__);
    if (!state) return CUSOLVER_STATUS_NOT_INITIALIZED;
    *handle = new Solver{nullptr, state};
    return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus cusolverDnDestroy(Solver* handle) {
    cudaFree(handle->state);
    delete handle;
    return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus cusolverGetProperty(libraryPropertyType property, int* value) {
    *value = property == MAJOR_VERSION ? 12 : 0;
    return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus cusolverDnSetStream(Solver* handle, void* stream) {
    handle->stream = stream;
    return CUSOLVER_STATUS_SUCCESS;
}
cusolverStatus cusolverDnGetStream(Solver* handle, void** stream) {
    *stream = handle->stream;
    return CUSOLVER_STATUS_SUCCESS;
}

#define POTRF(letter, T)                                                                         \
    cusolverStatus cusolverDn##letter##potrf_bufferSize(Solver*, int, int, T*, int, int* size) { \
        *size = 1;                                                                               \
        return CUSOLVER_STATUS_SUCCESS;                                                          \
    }                                                                                            \
    cusolverStatus cusolverDn##letter##potrf(Solver* handle, cublasFillMode fill, int n, T* a,   \
                                             int lda, T* workspace, int, int* info) {            \
        return potrf(handle, fill, n, a, lda, workspace, info);                                  \
    }

POTRF(S, float)
POTRF(D, double)

}  // extern "C"
