// The names of statuses, in the runtime and in the driver.
#include <cuda.h>

#include "../device/device.h"

struct Description {
    int status;
    const char *runtime_name, *driver_name, *text;
};

#define BOTH(runtime, driver, text) \
    {cudaError##runtime, "cudaError" #runtime, "CUDA_ERROR_" #driver, text}

static const Description DESCRIPTIONS[] = {
    {cudaSuccess, "cudaSuccess", "CUDA_SUCCESS", "no error"},
    BOTH(InvalidValue, INVALID_VALUE, "invalid argument"),
    BOTH(MemoryAllocation, OUT_OF_MEMORY, "out of memory"),
    BOTH(NoDevice, NO_DEVICE, "no CUDA-capable device is detected"),
    BOTH(InvalidDevice, INVALID_DEVICE, "invalid device ordinal"),
    BOTH(DeviceUninitialized, INVALID_CONTEXT, "invalid device context"),
    BOTH(InvalidPtx, INVALID_PTX, "softgpu could not translate this PTX: see stderr"),
    BOTH(InvalidResourceHandle, INVALID_HANDLE, "invalid resource handle"),
    BOTH(IllegalState, ILLEGAL_STATE, "the operation cannot be performed in the present state"),
    BOTH(SymbolNotFound, NOT_FOUND, "named symbol not found"),
    BOTH(NotReady, NOT_READY, "device not ready"),
    BOTH(IllegalAddress, ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    BOTH(PeerAccessAlreadyEnabled, PEER_ACCESS_ALREADY_ENABLED, "peer access is already enabled"),
    BOTH(Assert, ASSERT, "device-side assert triggered"),
    BOTH(HostMemoryAlreadyRegistered, HOST_MEMORY_ALREADY_REGISTERED, "already mapped"),
    BOTH(HostMemoryNotRegistered, HOST_MEMORY_NOT_REGISTERED, "not a registered memory region"),
    BOTH(MisalignedAddress, MISALIGNED_ADDRESS, "misaligned address"),
    BOTH(LaunchFailure, LAUNCH_FAILED, "unspecified launch failure"),
    BOTH(NotSupported, NOT_SUPPORTED, "softgpu does not have this call"),
    BOTH(StreamCaptureUnsupported, STREAM_CAPTURE_UNSUPPORTED,
         "operation not permitted when stream is capturing"),
    BOTH(StreamCaptureInvalidated, STREAM_CAPTURE_INVALIDATED,
         "operation failed due to a previous error during capture"),
    BOTH(StreamCaptureMerge, STREAM_CAPTURE_MERGE, "operation would merge separate captures"),
    BOTH(StreamCaptureUnmatched, STREAM_CAPTURE_UNMATCHED, "capture began in another stream"),
    BOTH(StreamCaptureUnjoined, STREAM_CAPTURE_UNJOINED, "capturing stream has unjoined work"),
    BOTH(StreamCaptureIsolation, STREAM_CAPTURE_ISOLATION,
         "dependency created on uncaptured work in another stream"),
    BOTH(StreamCaptureImplicit, STREAM_CAPTURE_IMPLICIT,
         "operation would make the legacy stream depend on a capturing blocking stream"),
    BOTH(CapturedEvent, CAPTURED_EVENT,
         "operation not permitted on an event last recorded in a capturing stream"),
    BOTH(StreamCaptureWrongThread, STREAM_CAPTURE_WRONG_THREAD, "capture began in another thread"),
    BOTH(Unknown, UNKNOWN, "unknown error"),
};

static const Description& describe(int status) {
    for (auto& description : DESCRIPTIONS)
        if (description.status == status) return description;
    return describe(cudaErrorUnknown);
}

const char* cudaGetErrorName(cudaError_t status) { return describe(status).runtime_name; }
const char* cudaGetErrorString(cudaError_t status) { return describe(status).text; }
cudaError_t cudaGetLastError() { return soft::fault; }

CUresult cuGetErrorName(CUresult status, const char** name) {
    *name = describe(status).driver_name;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult status, const char** text) {
    *text = describe(status).text;
    return CUDA_SUCCESS;
}

extern "C" cudaError_t softgpu_unsupported() { return cudaErrorNotSupported; }
