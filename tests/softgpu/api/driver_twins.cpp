// The driver's calls that have a twin in the runtime. cuda.core uses them.
#include <cuda.h>

#include "../device/device.h"

// Unlike its twin, a call of the driver leaves a thread with no context as it was.
template <class... Parameters>
static CUresult call_twin(cudaError_t (*twin)(Parameters...), auto... arguments) {
    bool had_context = soft::has_context;
    cudaError_t status = twin(Parameters(arguments)...);
    soft::has_context = had_context;
    return CUresult(status);
}

static CUresult call_twin_in_context(auto twin, auto... arguments) {
    return soft::has_context ? call_twin(twin, arguments...) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuDriverGetVersion(int* version) { return call_twin(cudaDriverGetVersion, version); }
CUresult cuDeviceGetCount(int* count) { return call_twin(cudaGetDeviceCount, count); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    return call_twin(cudaDeviceGetAttribute, value, attribute, device);
}
CUresult cuCtxSynchronize() { return call_twin_in_context(cudaDeviceSynchronize); }
CUresult cuMemGetInfo(size_t* free, size_t* total) {
    return call_twin_in_context(cudaMemGetInfo, free, total);
}

CUresult cuStreamCreate(CUstream* made, unsigned flags) {
    return call_twin_in_context(cudaStreamCreateWithFlags, made, flags);
}
CUresult cuStreamCreateWithPriority(CUstream* made, unsigned flags, int priority) {
    return call_twin_in_context(cudaStreamCreateWithPriority, made, flags, priority);
}
CUresult cuStreamDestroy(CUstream stream) { return call_twin(cudaStreamDestroy, stream); }
CUresult cuStreamGetFlags(CUstream stream, unsigned* flags) {
    return call_twin(cudaStreamGetFlags, stream, flags);
}
CUresult cuStreamGetPriority(CUstream stream, int* priority) {
    return call_twin(cudaStreamGetPriority, stream, priority);
}
CUresult cuStreamGetDevice(CUstream stream, CUdevice* device) {
    return call_twin(cudaStreamGetDevice, stream, device);
}
CUresult cuStreamQuery(CUstream stream) { return call_twin(cudaStreamQuery, stream); }
CUresult cuStreamSynchronize(CUstream stream) { return call_twin(cudaStreamSynchronize, stream); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    return call_twin(cudaStreamWaitEvent, stream, event, flags);
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    return call_twin(cudaStreamIsCapturing, stream, status);
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    return call_twin(cudaThreadExchangeStreamCaptureMode, mode);
}

CUresult cuEventCreate(CUevent* made, unsigned flags) {
    return call_twin_in_context(cudaEventCreateWithFlags, made, flags);
}
CUresult cuEventDestroy(CUevent event) { return call_twin(cudaEventDestroy, event); }
CUresult cuEventRecord(CUevent event, CUstream stream) {
    return call_twin(cudaEventRecord, event, stream);
}
CUresult cuEventQuery(CUevent event) { return call_twin(cudaEventQuery, event); }
CUresult cuEventSynchronize(CUevent event) { return call_twin(cudaEventSynchronize, event); }
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    return call_twin(cudaEventElapsedTime, milliseconds, start, end);
}
