// The runtime's calls on streams.
#include <algorithm>

#include "calls.h"

using namespace soft;

constexpr int HIGHEST_PRIORITY = -5, LOWEST_PRIORITY = 0;

// The other ways to make a stream call this one, so that tests have one name to count or to fail.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* made, unsigned flags, int priority) {
    cost(25);
    ENTER(RUNTIME);
    priority = std::clamp(priority, HIGHEST_PRIORITY, LOWEST_PRIORITY);
    *made = (cudaStream_t)new_stream(!(flags & cudaStreamNonBlocking), priority);
    counts.streams++;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* made, unsigned flags) {
    return cudaStreamCreateWithPriority(made, flags, LOWEST_PRIORITY);
}

cudaError_t cudaStreamCreate(cudaStream_t* made) {
    return cudaStreamCreateWithFlags(made, cudaStreamDefault);
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
    ENTER(RUNTIME);
    retire(stream_of(handle));
    counts.streams--;
    return cudaSuccess;
}

cudaError_t cudaStreamGetFlags(cudaStream_t handle, unsigned* flags) {
    ENTER(RUNTIME);
    Stream* stream = stream_of(handle);
    *flags = stream->blocking || stream->legacy ? cudaStreamDefault : cudaStreamNonBlocking;
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
    ENTER(RUNTIME);
    *priority = stream_of(handle)->priority;
    return cudaSuccess;
}

cudaError_t cudaStreamGetDevice(cudaStream_t handle, int* index) {
    ENTER(RUNTIME);
    *index = stream_of(handle)->device;
    return cudaSuccess;
}

static std::vector<Point> ends_of(Stream* stream) {
    return stream->legacy ? ends_of_blocking_streams() : std::vector{stream->end()};
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
    cost(0.25);
    ENTER(UNSAFE);
    Stream* stream = stream_for_work(handle);
    if (stream->capture) return spoil(*stream->capture, cudaErrorStreamCaptureUnsupported);
    auto ends = ends_of(stream);
    return std::ranges::all_of(ends, &Point::reached) ? wait_for(lock, ends) : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    cost(0.25);
    ENTER(UNSAFE);
    Stream* stream = stream_for_work(handle);
    if (stream->capture) return spoil(*stream->capture, cudaErrorStreamCaptureUnsupported);
    return wait_for(lock, ends_of(stream));
}

static Status submit_to_host(Stream* stream, std::function<void()> function) {
    if (timing) return cudaErrorNotSupported;
    auto run = [function] {
        Lock lock(mutex);
        learn(running->clock);
        lock.unlock();
        function();
    };
    return submit(stream, {"host function", run});
}

cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void* data) {
    ENTER(RUNTIME);
    return submit_to_host(stream_for_work(handle), [=] { function(data); });
}

cudaError_t cudaStreamAddCallback(cudaStream_t handle, cudaStreamCallback_t callback, void* data,
                                  unsigned) {
    ENTER(RUNTIME);
    Stream* stream = stream_for_work(handle);
    if (stream->capture) return spoil(*stream->capture, cudaErrorStreamCaptureUnsupported);
    return submit_to_host(stream, [=] { callback(handle, cudaSuccess, data); });
}
