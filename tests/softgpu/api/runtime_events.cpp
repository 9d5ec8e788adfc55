// The runtime's calls on events.
#include <algorithm>

#include "calls.h"

using namespace soft;

struct CUevent_st {
    int device;
    bool timed;
    Point point;                       // where it was last recorded
    std::shared_ptr<double> time;      // when the device got there
    std::shared_ptr<Capture> capture;  // if that was in a capture,
    std::vector<int> tips;             // and after which of its nodes
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* made, unsigned flags) {
    cost(1);
    ENTER(RUNTIME);
    *made = new CUevent_st{device, !(flags & cudaEventDisableTiming)};
    counts.events++;
    counts.timed_events += (*made)->timed;
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* made) {
    return cudaEventCreateWithFlags(made, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    cost(1);
    ENTER(RUNTIME);
    counts.events--;
    counts.timed_events -= event->timed;
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
    cost(event->timed ? 1.2 : 0.25);
    ENTER(RUNTIME);
    Stream* stream = stream_for_work(handle);
    if (stream->device != event->device) return cudaErrorInvalidResourceHandle;
    event->capture = stream->capture;
    if (stream->capture) {
        event->tips = stream->tips;
        return stream->capture->spoilt ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
    }
    Work stamp;
    if (event->timed) {
        event->time = std::make_shared<double>();
        stamp.run = [time = event->time] { *time = now(); };
    }
    Status status = submit(stream, stamp);
    event->point = stream->end();
    if (timing && event->timed) *event->time = std::max(*event->time, stream->due);
    return status;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    cost(0.2);
    ENTER(UNSAFE);
    if (event->capture) return spoil(*event->capture, cudaErrorCapturedEvent);
    if (!event->point.reached()) return cudaErrorNotReady;
    learn(event->point.clock);
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    ENTER(RUNTIME);
    if (event->capture) return spoil(*event->capture, cudaErrorCapturedEvent);
    return wait_for(lock, {event->point});
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
    ENTER(RUNTIME);
    if (!start->time || !end->time || start->device != end->device)
        return cudaErrorInvalidResourceHandle;
    if (!start->point.reached() || !end->point.reached()) return cudaErrorNotReady;
    *milliseconds = 1e3 * (*end->time - *start->time);
    return cudaSuccess;
}

// Waiting for a captured event brings a stream into that capture.
static Status follow_captured(Stream* stream, cudaEvent_t event) {
    if (!event->capture->open) return cudaErrorInvalidValue;
    if (stream->legacy) return spoil(*event->capture, cudaErrorStreamCaptureUnsupported);
    if (!stream->capture) {
        stream->capture = event->capture;
        stream->capture->members.push_back(stream);
        stream->tips.clear();
    }
    if (stream->capture != event->capture)
        return spoil(*stream->capture, cudaErrorStreamCaptureMerge);
    for (int tip : event->tips)
        if (!std::ranges::count(stream->tips, tip)) stream->tips.push_back(tip);
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
    cost(0.3);
    ENTER(RUNTIME);
    Stream* stream = stream_for_work(handle);
    if (event->capture) return follow_captured(stream, event);
    if (!stream->capture) return submit(stream, {}, {event->point});
    bool recorded = event->point.stream;
    return recorded ? spoil(*stream->capture, cudaErrorStreamCaptureIsolation) : cudaSuccess;
}
