// The runtime's calls about devices.
#include <cstring>
#include <utility>

#include "../device/memory.h"
#include "calls.h"

using namespace soft;

static int attribute_value(cudaDeviceAttr attribute) {
    switch (attribute) {
        case cudaDevAttrMaxThreadsPerBlock:
        case cudaDevAttrMaxBlockDimX:
        case cudaDevAttrMaxBlockDimY: return MOST_THREADS;
        case cudaDevAttrMaxBlockDimZ: return 64;
        case cudaDevAttrMaxGridDimX: return INT32_MAX;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ: return UINT16_MAX;
        case cudaDevAttrMaxSharedMemoryPerBlock:
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return MOST_SHARED_BYTES;
        case cudaDevAttrTotalConstantMemory:
        case cudaDevAttrMaxRegistersPerBlock: return 1 << 16;
        case cudaDevAttrWarpSize: return WARP;
        case cudaDevAttrClockRate: return 1'000'000;
        case cudaDevAttrMultiProcessorCount:
        case cudaDevAttrAsyncEngineCount: return 2;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
        case cudaDevAttrComputeCapabilityMajor: return 8;
        case cudaDevAttrCanMapHostMemory:
        case cudaDevAttrConcurrentKernels:
        case cudaDevAttrUnifiedAddressing: return true;
        default: return 0;
    }
}

cudaError_t cudaDriverGetVersion(int* version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    *count = visible && !*visible ? 0 : devices;
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* index) {
    *index = device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
    if (index < 0 || index >= devices) return cudaErrorInvalidDevice;
    device = index;
    has_context = true;
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int mine, int theirs) {
    *can = mine != theirs && setting("SOFTGPU_PEERS", 1);
    return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int theirs, unsigned) {
    ENTER(RUNTIME);
    bool already = std::exchange(peer_access[device][theirs], true);
    return already ? cudaErrorPeerAccessAlreadyEnabled : cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    *value = attribute_value(attribute);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
    *properties = {};
    strcpy(properties->name, "softgpu");
    properties->totalGlobalMem = capacity();
    properties->major = attribute_value(cudaDevAttrComputeCapabilityMajor);
    properties->warpSize = WARP;
    properties->multiProcessorCount = attribute_value(cudaDevAttrMultiProcessorCount);
    properties->maxThreadsPerBlock = MOST_THREADS;
    properties->sharedMemPerBlock = MOST_SHARED_BYTES;
    properties->maxThreadsPerMultiProcessor =
        attribute_value(cudaDevAttrMaxThreadsPerMultiProcessor);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int index) {
    snprintf(text, length, "0000:%02x:00.0", index);
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    ENTER(RUNTIME);
    if (Status status = spoil_all_captures()) return status;
    return wait_for(lock, ends_of_all_streams());
}
