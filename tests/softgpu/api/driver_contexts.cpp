// The driver's calls that find other calls, and those on contexts. Each device has one context.
#include <cuda.h>
#include <dlfcn.h>

#include <string>

#include "calls.h"

using namespace soft;

struct CUctx_st {};

static CUctx_st contexts[MOST_DEVICES];
static thread_local std::vector<CUcontext> pushed_contexts;

CUresult cuGetProcAddress(const char* name, void** call, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* found) {
    static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *call = dlsym(self, (name + std::string("_v2")).c_str());
    if (!*call) *call = dlsym(self, name);
    if (!*call) *call = dlsym(self, "softgpu_unsupported");
    if (found) *found = CU_GET_PROC_ADDRESS_SUCCESS;
    return CUDA_SUCCESS;
}

// NVRTC asks for this, for its cache.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* handle, int index) {
    *handle = index;
    return index >= 0 && index < devices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice index) {
    *context = &contexts[index];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = has_context ? &contexts[device] : nullptr;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    has_context = context;
    device = context ? context - contexts : 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    cuCtxGetCurrent(&pushed_contexts.emplace_back());
    return cuCtxSetCurrent(context);
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
    if (context) cuCtxGetCurrent(context);
    if (pushed_contexts.empty()) return cuCtxSetCurrent(nullptr);
    cuCtxSetCurrent(pushed_contexts.back());
    pushed_contexts.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* index) {
    *index = device;
    return has_context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
    Lock lock(mutex);
    *context = &contexts[stream_of(handle)->device];
    return CUDA_SUCCESS;
}
