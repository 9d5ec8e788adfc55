// cuFFT on one device, in single and double precision. Every transform writes its work area.
#include "fourier.h"
#include "library.h"

using namespace soft;

enum cufftResult {
    CUFFT_SUCCESS,
    CUFFT_INTERNAL_ERROR = 5,
    CUFFT_EXEC_FAILED,
    CUFFT_NOT_SUPPORTED = 16
};
enum cufftType {
    CUFFT_C2C = 0x29,
    CUFFT_R2C = 0x2a,
    CUFFT_C2R = 0x2c,
    CUFFT_Z2Z = 0x69,
    CUFFT_D2Z = 0x6a,
    CUFFT_Z2D = 0x6c
};
constexpr int CUFFT_FORWARD = -1, CUFFT_INVERSE = 1;
constexpr size_t WORK_AREA_BYTES = 256;

// cuFFT's "advanced data layout".
struct Layout {
    std::vector<size_t> embed;
    size_t stride, distance;
};

struct Plan {
    std::vector<size_t> shape;
    Layout in, out;
    size_t batch;
    cufftType type;
    void *stream, *work_area;
};

static Plan& plan_of(int handle) {
    static auto& plans = *new std::deque<Plan>;
    Lock lock(mutex);
    if (handle >= std::ssize(plans)) plans.resize(handle + 1);
    return plans[handle];
}

// Where an element lies, or the one that mirrors it through the origin.
static size_t position(const Plan& plan, const Layout& layout, size_t item, size_t flat,
                       bool mirrored) {
    size_t at = 0, scale = 1;
    for (size_t axis = plan.shape.size(); axis--;) {
        size_t length = plan.shape[axis], index = flat % length;
        at += scale * (mirrored ? (length - index) % length : index);
        flat /= length;
        scale *= layout.embed[axis];
    }
    return item * layout.distance + at * layout.stride;
}

// A real signal's spectrum is symmetric, so only the lower half of its last axis is stored.
template <class In, class Out>
static void transform_item(const Plan& plan, size_t item, void* in, void* out, int sign) {
    size_t total = 1, last = plan.shape.back();
    for (size_t length : plan.shape) total *= length;
    auto in_upper_half = [&](size_t flat) { return flat % last > last / 2; };
    Signal x(total);
    for (size_t k = 0; k < total; k++) {
        bool mirrored = std::is_floating_point_v<Out> && in_upper_half(k);
        x[k] = load<In>(in, position(plan, plan.in, item, k, mirrored));
        if (mirrored) x[k] = std::conj(x[k]);
    }
    transform(x, plan.shape, sign);
    for (size_t k = 0; k < total; k++) {
        size_t at = position(plan, plan.out, item, k, false);
        if constexpr (std::is_floating_point_v<Out>) store<Out>(out, at, x[k].real());
        else if (!std::is_floating_point_v<In> || !in_upper_half(k)) store(out, at, Out(x[k]));
    }
}

template <class In, class Out>
static cufftResult execute(int handle, void* in, void* out, int sign) {
    Plan plan = plan_of(handle);
    auto run = [=] {
        if (!note_access(plan.work_area, WORK_AREA_BYTES, WRITE)) return;
        for (size_t item = 0; item < plan.batch; item++)
            transform_item<In, Out>(plan, item, in, out, sign);
    };
    return launch(plan.stream, "cufft", run) ? CUFFT_SUCCESS : CUFFT_EXEC_FAILED;
}

template <class Size>
static cufftResult make_plan(int handle, int rank, Size* shape, Size* in, Size in_stride,
                             Size in_distance, Size* out, Size out_stride, Size out_distance,
                             cufftType type, Size batch, size_t* work_bytes) {
    Plan& plan = plan_of(handle);
    plan.shape.assign(shape, shape + rank);
    plan.batch = batch;
    plan.type = type;
    auto layout = [&](Size* embed, size_t stride, size_t distance, bool halved) {
        if (embed) return Layout{{embed, embed + rank}, stride, distance};
        Layout packed{plan.shape, 1, 1};
        if (halved) packed.embed.back() = packed.embed.back() / 2 + 1;
        for (size_t length : packed.embed) packed.distance *= length;
        return packed;
    };
    plan.in = layout(in, in_stride, in_distance, type == CUFFT_C2R || type == CUFFT_Z2D);
    plan.out = layout(out, out_stride, out_distance, type == CUFFT_R2C || type == CUFFT_D2Z);
    *work_bytes = WORK_AREA_BYTES;

    // The real library allocates its tables and loads its kernels here.
    Lock lock(mutex);
    counts.plans++;
    bool failed = admit("cufftMakePlanMany", UNSAFE) || stall_for_all_streams(lock);
    return failed ? CUFFT_INTERNAL_ERROR : CUFFT_SUCCESS;
}

extern "C" {

cufftResult cufftGetVersion(int* version) {
    *version = 11200;  // too old for callbacks, so that nobody asks for them
    return CUFFT_SUCCESS;
}

cufftResult cufftCreate(int* handle) {
    static std::atomic<int> last_handle{0};
    *handle = ++last_handle;
    return CUFFT_SUCCESS;
}

cufftResult cufftDestroy(int handle) {
    plan_of(handle) = {};
    return CUFFT_SUCCESS;
}

cufftResult cufftSetAutoAllocation(int, int automatic) {
    return automatic ? CUFFT_NOT_SUPPORTED : CUFFT_SUCCESS;
}

cufftResult cufftSetStream(int handle, void* stream) {
    plan_of(handle).stream = stream;
    return CUFFT_SUCCESS;
}

cufftResult cufftSetWorkArea(int handle, void* area) {
    plan_of(handle).work_area = area;
    return CUFFT_SUCCESS;
}

cufftResult cufftMakePlan1d(int handle, int length, cufftType type, int batch, size_t* work_bytes) {
    return make_plan<int>(handle, 1, &length, nullptr, 1, 0, nullptr, 1, 0, type, batch,
                          work_bytes);
}

cufftResult cufftMakePlanMany(int handle, int rank, int* shape, int* in, int in_stride,
                              int in_distance, int* out, int out_stride, int out_distance,
                              cufftType type, int batch, size_t* work_bytes) {
    return make_plan(handle, rank, shape, in, in_stride, in_distance, out, out_stride, out_distance,
                     type, batch, work_bytes);
}

cufftResult cufftXtMakePlanMany(int handle, int rank, long* shape, long* in, long in_stride,
                                long in_distance, cudaDataType in_type, long* out, long out_stride,
                                long out_distance, cudaDataType out_type, long batch,
                                size_t* work_bytes, cudaDataType) {
    static const std::tuple<cudaDataType, cudaDataType, cufftType> TYPES[] = {
        {CUDA_C_32F, CUDA_C_32F, CUFFT_C2C}, {CUDA_C_64F, CUDA_C_64F, CUFFT_Z2Z},
        {CUDA_R_32F, CUDA_C_32F, CUFFT_R2C}, {CUDA_R_64F, CUDA_C_64F, CUFFT_D2Z},
        {CUDA_C_32F, CUDA_R_32F, CUFFT_C2R}, {CUDA_C_64F, CUDA_R_64F, CUFFT_Z2D},
    };
    for (auto [from, to, type] : TYPES)
        if (from == in_type && to == out_type)
            return make_plan(handle, rank, shape, in, in_stride, in_distance, out, out_stride,
                             out_distance, type, batch, work_bytes);
    return CUFFT_NOT_SUPPORTED;
}

cufftResult cufftExecC2C(int plan, void* in, void* out, int sign) {
    return execute<Complex64, Complex64>(plan, in, out, sign);
}
cufftResult cufftExecZ2Z(int plan, void* in, void* out, int sign) {
    return execute<Complex128, Complex128>(plan, in, out, sign);
}
cufftResult cufftExecR2C(int plan, void* in, void* out) {
    return execute<float, Complex64>(plan, in, out, CUFFT_FORWARD);
}
cufftResult cufftExecD2Z(int plan, void* in, void* out) {
    return execute<double, Complex128>(plan, in, out, CUFFT_FORWARD);
}
cufftResult cufftExecC2R(int plan, void* in, void* out) {
    return execute<Complex64, float>(plan, in, out, CUFFT_INVERSE);
}
cufftResult cufftExecZ2D(int plan, void* in, void* out) {
    return execute<Complex128, double>(plan, in, out, CUFFT_INVERSE);
}

cufftResult cufftXtExec(int plan, void* in, void* out, int sign) {
    switch (plan_of(plan).type) {
        case CUFFT_C2C: return cufftExecC2C(plan, in, out, sign);
        case CUFFT_Z2Z: return cufftExecZ2Z(plan, in, out, sign);
        case CUFFT_R2C: return cufftExecR2C(plan, in, out);
        case CUFFT_D2Z: return cufftExecD2Z(plan, in, out);
        case CUFFT_C2R: return cufftExecC2R(plan, in, out);
        case CUFFT_Z2D: return cufftExecZ2D(plan, in, out);
    }
    return CUFFT_EXEC_FAILED;
}

// CuPy links to these, for transforms on several devices.
cufftResult cufftXtExecDescriptorC2C() { return CUFFT_NOT_SUPPORTED; }
cufftResult cufftXtExecDescriptorZ2Z() { return CUFFT_NOT_SUPPORTED; }
cufftResult cufftXtMemcpy() { return CUFFT_NOT_SUPPORTED; }
cufftResult cufftXtSetGPUs() { return CUFFT_NOT_SUPPORTED; }
cufftResult cufftXtSetWorkArea() { return CUFFT_NOT_SUPPORTED; }

}  // extern "C"
