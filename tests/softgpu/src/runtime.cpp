// The part of CUDA's runtime API that CuPy's own bindings call.
#include <cuda_runtime_api.h>
#include <algorithm>
#include <cstring>
#include <set>
#include "device.h"

using namespace soft;
#define API extern "C" cudaError_t
#define RETURN(status) return cudaError_t(status)
#define ENTER Lock lock(mutex); if (fault) RETURN(int(fault))
#define ENTER_UNSAFE ENTER; if (int status = unsafe_call()) RETURN(status)

struct CUevent_st {
    int device;
    bool timed;
    Point point;
    std::shared_ptr<double> time;
    std::shared_ptr<Capture> capture;
    std::vector<int> tips;
};
struct CUgraph_st { std::vector<Node> nodes; };
struct CUgraphExec_st { std::vector<Node> nodes; std::vector<Stream*> branch, branches; std::vector<Point> ends; };

extern "C" const char* cudaGetErrorName(cudaError_t status) {
    switch (int(status)) {
#define NAME(name) case name: return #name;
        NAME(cudaErrorInvalidValue) NAME(cudaErrorMemoryAllocation) NAME(cudaErrorInvalidConfiguration)
        NAME(cudaErrorNoDevice) NAME(cudaErrorInvalidDevice) NAME(cudaErrorInvalidPtx) NAME(cudaErrorInvalidResourceHandle)
        NAME(cudaErrorIllegalState) NAME(cudaErrorSymbolNotFound) NAME(cudaErrorNotReady)
        NAME(cudaErrorIllegalAddress) NAME(cudaErrorAssert) NAME(cudaErrorLaunchFailure)
        NAME(cudaErrorNotSupported) NAME(cudaErrorStreamCaptureUnsupported)
        NAME(cudaErrorStreamCaptureInvalidated) NAME(cudaErrorStreamCaptureMerge)
        NAME(cudaErrorStreamCaptureUnmatched) NAME(cudaErrorStreamCaptureUnjoined)
        NAME(cudaErrorStreamCaptureIsolation) NAME(cudaErrorStreamCaptureImplicit) NAME(cudaErrorCapturedEvent)
    }
    return "cudaErrorUnknown";
}
extern "C" const char* cudaGetErrorString(cudaError_t status) {
    return int(status) == BAD_ADDRESS ? "an illegal memory access was encountered"
           : int(status) == UNSUPPORTED ? "softgpu does not have this call"
           : int(status) == IN_CAPTURE  ? "operation not permitted when stream is capturing" : "from softgpu";
}
API cudaGetLastError() { RETURN(int(fault)); }

// Devices.
API cudaDriverGetVersion(int* version) { RETURN((*version = CUDART_VERSION, OK)); }
API cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }
API cudaGetDeviceCount(int* count) {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    *count = visible && !*visible ? 0 : devices;
    return *count ? cudaSuccess : cudaErrorNoDevice;
}
API cudaGetDevice(int* index) { RETURN((*index = device, OK)); }
API cudaSetDevice(int index) { RETURN(index < 0 || index >= devices ? BAD_DEVICE : (device = index, OK)); }
API cudaDeviceCanAccessPeer(int* can, int mine, int theirs) { RETURN((*can = mine != theirs && setting("SOFTGPU_PEERS", 1), OK)); }
API cudaDeviceEnablePeerAccess(int theirs, unsigned) {
    RETURN(std::exchange(peers[device][theirs], true) ? cudaErrorPeerAccessAlreadyEnabled : cudaSuccess);
}
API cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    static const std::map<int, int> known = {
        {1, 1024}, {2, 1024}, {3, 1024}, {4, 64}, {5, 2147483647}, {6, 65535}, {7, 65535}, {8, 49152}, {9, 65536},
        {10, 32}, {12, 65536}, {13, 1000000}, {16, 2}, {19, 1}, {31, 1}, {39, 2048}, {40, 2}, {41, 1}, {75, 8}, {97, 49152}};
    RETURN((*value = known.count(attribute) ? known.at(attribute) : 0, OK));
}
API cudaGetDeviceProperties(cudaDeviceProp* p, int) {
    *p = {}, strcpy(p->name, "softgpu");
    p->totalGlobalMem = capacity(), p->major = 8, p->warpSize = 32, p->multiProcessorCount = 2;
    p->maxThreadsPerBlock = 1024, p->sharedMemPerBlock = 49152, p->maxThreadsPerMultiProcessor = 2048;
    RETURN(OK);
}
API cudaDeviceGetPCIBusId(char* text, int length, int index) { RETURN((snprintf(text, length, "0000:%02x:00.0", index), OK)); }
API cudaDeviceSynchronize() {
    ENTER;
    if (int status = spoil_all()) RETURN(status);
    RETURN(wait_for(lock, everything(false)));
}

// Memory.
API cudaMemGetInfo(size_t* free, size_t* total) { ENTER; RETURN((*free = available(), *total = capacity(), OK)); }
API cudaMalloc(void** pointer, size_t bytes) { ENTER_UNSAFE; RETURN(allocate(pointer, bytes)); }
API cudaMallocManaged(void** pointer, size_t bytes, unsigned) { return cudaMalloc(pointer, bytes); }
API cudaFree(void* pointer) {
    ENTER;
    if (pointer) wait_for(lock, everything(false));
    RETURN(release(pointer));
}
API cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
    ENTER;
    if (posix_memalign(pointer, 4096, bytes + 1)) RETURN(NO_MEMORY);
    RETURN((map_host(*pointer, bytes + 1), OK));
}
API cudaHostRegister(void* pointer, size_t bytes, unsigned) {
    RETURN(is_mapped(pointer) ? cudaErrorHostMemoryAlreadyRegistered : (map_host(pointer, bytes), cudaSuccess));
}
API cudaHostUnregister(void* pointer) {
    ENTER;
    wait_for(lock, everything(false));
    RETURN(unmap_host(pointer) ? cudaSuccess : cudaErrorHostMemoryNotRegistered);
}
API cudaFreeHost(void* pointer) {
    if (auto status = cudaHostUnregister(pointer)) return status;
    RETURN((free(pointer), OK));
}
API cudaPointerGetAttributes(cudaPointerAttributes* of, const void* pointer) {
    int home = owner(pointer);
    bool pinned = home < 0 && is_mapped(pointer);
    of->type = home >= 0 ? cudaMemoryTypeDevice : pinned ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
    of->device = home >= 0 ? home : pinned ? 0 : -2;
    of->devicePointer = home >= 0 || pinned ? (void*)pointer : nullptr;
    of->hostPointer = home >= 0 ? nullptr : (void*)pointer;
    RETURN(OK);
}

static int copy(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height, void* handle, bool wait) {
    cost(3);
    Lock lock(mutex);
    Stream* stream = stream_of(handle);
    if (!width || !height) return fault;
    auto pageable = [](const void* p) { return owner(p) < 0 && !is_mapped(p); };
    std::shared_ptr<std::vector<char>> staged;
    if (pageable(from) && !stream->capture) {  // CUDA takes small ones at once, and waits for the stream with others
        size_t bytes = from_pitch * (height - 1) + width;
        if (bytes > 1 << 20) wait = true;
        else staged = std::make_shared<std::vector<char>>((char*)from, (char*)from + bytes), from = staged->data();
    }
    auto run = [=, keep = staged] {
        for (size_t row = 0; row < height; row++) {
            char *target = (char*)to + row * to_pitch, *source = (char*)from + row * from_pitch;
            touch(source, width, READ), touch(target, width, WRITE), memmove(target, source, width);
        }
    };
    if (int status = submit(stream, {"memcpy", run, 2e-6 + width * height / (pageable(to) || wait ? 8e9 : 50e9)})) return status;
    bool to_device = owner(to) >= 0 && owner(from) >= 0;
    return (wait && !to_device) || (pageable(to) && !stream->capture) ? wait_for(lock, {stream->now()}) : OK;
}
API cudaMemcpyAsync(void* to, const void* from, size_t n, cudaMemcpyKind, cudaStream_t s) { RETURN(copy(to, n, from, n, n, 1, s, false)); }
API cudaMemcpy(void* to, const void* from, size_t n, cudaMemcpyKind) { RETURN(copy(to, n, from, n, n, 1, 0, true)); }
API cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t n, cudaStream_t s) { RETURN(copy(to, n, from, n, n, 1, s, false)); }
API cudaMemcpyPeer(void* to, int, const void* from, int, size_t n) { RETURN(copy(to, n, from, n, n, 1, 0, false)); }
API cudaMemcpy2DAsync(void* to, size_t tp, const void* from, size_t fp, size_t w, size_t h, cudaMemcpyKind, cudaStream_t s) {
    RETURN(copy(to, tp, from, fp, w, h, s, false));
}
API cudaMemcpy2D(void* to, size_t tp, const void* from, size_t fp, size_t w, size_t h, cudaMemcpyKind) { RETURN(copy(to, tp, from, fp, w, h, 0, true)); }
API cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t handle) {
    cost(2.5);
    ENTER;
    RETURN(submit(stream_of(handle), {"memset", [=] { touch(to, bytes, WRITE), memset(to, value, bytes); }, 2e-6}));
}
API cudaMemset(void* to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, 0); }

// Streams.
API cudaStreamCreateWithPriority(cudaStream_t* made, unsigned flags, int priority) {
    cost(25);
    ENTER;
    RETURN((*made = (cudaStream_t)new_stream(!(flags & cudaStreamNonBlocking), std::clamp(priority, -5, 0)), OK));
}
API cudaStreamCreateWithFlags(cudaStream_t* made, unsigned flags) { return cudaStreamCreateWithPriority(made, flags, 0); }
API cudaStreamCreate(cudaStream_t* made) { return cudaStreamCreateWithFlags(made, 0); }
API cudaStreamDestroy(cudaStream_t handle) { ENTER; RETURN((retire(stream_of(handle)), OK)); }
API cudaStreamGetFlags(cudaStream_t handle, unsigned* flags) {
    ENTER;
    RETURN((*flags = !stream_of(handle)->blocking && !stream_of(handle)->legacy, OK));
}
API cudaStreamGetPriority(cudaStream_t handle, int* priority) { ENTER; RETURN((*priority = stream_of(handle)->priority, OK)); }
API cudaStreamGetDevice(cudaStream_t handle, int* index) { ENTER; RETURN((*index = stream_of(handle)->device, OK)); }

static std::vector<Point> ends_of(Stream* stream) { return stream->legacy ? everything(true) : std::vector<Point>{stream->now()}; }
API cudaStreamQuery(cudaStream_t handle) {
    cost(0.25);
    ENTER_UNSAFE;
    Stream* stream = stream_of(handle);
    if (stream->capture) RETURN(spoil(stream, IN_CAPTURE));
    auto ends = ends_of(stream);
    for (auto& end : ends) if (!end.reached()) RETURN(NOT_READY);
    RETURN(wait_for(lock, ends));
}
API cudaStreamSynchronize(cudaStream_t handle) {
    cost(0.25);
    ENTER_UNSAFE;
    Stream* stream = stream_of(handle);
    RETURN(stream->capture ? spoil(stream, IN_CAPTURE) : wait_for(lock, ends_of(stream)));
}
API cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t call, void* data) {
    ENTER;
    if (timing) RETURN(UNSUPPORTED);
    RETURN(submit(stream_of(handle), {"host function", [=] {
        { Lock lock(mutex); learn({nullptr, 0, running->clock}); }
        call(data);
    }}));
}

// Events.
API cudaEventCreateWithFlags(cudaEvent_t* made, unsigned flags) {
    cost(1);
    ENTER;
    RETURN((*made = new CUevent_st{device, !(flags & cudaEventDisableTiming)}, OK));
}
API cudaEventCreate(cudaEvent_t* made) { return cudaEventCreateWithFlags(made, 0); }
API cudaEventDestroy(cudaEvent_t event) { cost(1); ENTER; RETURN((delete event, OK)); }
API cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
    cost(event->timed ? 1.2 : 0.25);
    ENTER;
    Stream* stream = stream_of(handle);
    if (stream->device != event->device) RETURN(BAD_HANDLE);
    if ((event->capture = stream->capture)) RETURN(stream->capture->spoilt ? CAPTURE_SPOILT : (event->tips = stream->tips, OK));
    Work stamp;
    if (event->timed) stamp.run = [time = event->time = std::make_shared<double>()] { *time = now(); };
    int status = submit(stream, stamp);
    event->point = stream->now();
    if (timing && event->timed) *event->time = std::max(*event->time, stream->due);
    RETURN(status);
}
static int refuse_captured(cudaEvent_t event) { return event->capture->spoilt |= event->capture->open, CAPTURED_EVENT; }
API cudaEventQuery(cudaEvent_t event) {
    cost(0.2);
    ENTER_UNSAFE;
    if (event->capture) RETURN(refuse_captured(event));
    RETURN(event->point.reached() ? (learn(event->point), OK) : NOT_READY);
}
API cudaEventSynchronize(cudaEvent_t event) { ENTER; RETURN(event->capture ? refuse_captured(event) : wait_for(lock, {event->point})); }
API cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
    ENTER;
    if (!start->time || !end->time || start->device != end->device) RETURN(BAD_HANDLE);
    if (!start->point.reached() || !end->point.reached()) RETURN(NOT_READY);
    RETURN((*milliseconds = 1e3 * (*end->time - *start->time), OK));
}
API cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
    cost(0.3);
    ENTER;
    Stream* stream = stream_of(handle);
    if (!event->capture) {
        if (stream->capture) RETURN(event->point.stream ? spoil(stream, CAPTURE_ISOLATION) : OK);
        RETURN(submit(stream, {}, {event->point}));
    }
    if (!event->capture->open) RETURN(INVALID);
    if (stream->legacy) RETURN((event->capture->spoilt = true, IN_CAPTURE));
    if (stream->capture && stream->capture != event->capture) RETURN(spoil(stream, CAPTURE_MERGE));
    if (!stream->capture) (stream->capture = event->capture)->members.push_back(stream), stream->tips.clear();
    for (int tip : event->tips)
        if (!std::count(stream->tips.begin(), stream->tips.end(), tip)) stream->tips.push_back(tip);
    RETURN(OK);
}

// Graphs.
API cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
    ENTER;
    Stream* stream = stream_of(handle);
    if (stream->legacy || stream->capture) RETURN(stream->legacy ? IN_CAPTURE : BAD_STATE);
    RETURN((stream->tips.clear(), begin_capture(stream, mode), OK));
}
API cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { RETURN((std::swap(*(int*)mode, capture_mode), OK)); }
API cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
    ENTER;
    auto& capture = stream_of(handle)->capture;
    if (stream_of(handle)->legacy && !blocking_captures().empty()) RETURN(CAPTURE_IMPLICIT);
    RETURN((*status = cudaStreamCaptureStatus(!capture ? 0 : capture->spoilt ? 2 : 1), OK));
}
API cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
    ENTER;
    Stream* stream = stream_of(handle);
    auto capture = stream->capture;
    if (!capture || capture->origin != stream) RETURN(capture ? spoil(stream, CAPTURE_UNMATCHED) : BAD_STATE);
    std::vector<bool> joined(capture->nodes.size());
    for (int tip : stream->tips) joined[tip] = true;
    for (int n = joined.size(); n--;)
        if (joined[n]) for (int earlier : capture->nodes[n].after) joined[earlier] = true;
    capture->open = false;
    for (Stream* member : capture->members) member->capture = nullptr;
    if (capture->spoilt) RETURN(CAPTURE_SPOILT);
    if (std::count(joined.begin(), joined.end(), false)) RETURN(CAPTURE_UNJOINED);
    RETURN((*graph = new CUgraph_st{std::move(capture->nodes)}, OK));
}
// Each chain of nodes gets a hidden stream, so that races between branches are seen too.
API cudaGraphInstantiate(cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long) {
    ENTER;
    auto exec = *made = new CUgraphExec_st{graph->nodes};
    std::set<int> chain_ends;
    for (auto& node : exec->nodes) {
        auto before = std::find_if(node.after.begin(), node.after.end(), [&](int n) { return chain_ends.erase(n); });
        if (before == node.after.end()) exec->branches.push_back(new_stream(false, 0));
        chain_ends.insert(exec->branch.size());
        exec->branch.push_back(before == node.after.end() ? exec->branches.back() : exec->branch[*before]);
    }
    RETURN(OK);
}
static std::atomic<int> replays{0};
extern "C" int softgpu_replays() { return replays; }
API cudaGraphLaunch(cudaGraphExec_t exec, cudaStream_t handle) {
    cost(4), replays++;
    ENTER;
    Stream* stream = stream_of(handle);
    if (stream->capture) RETURN(spoil(stream, IN_CAPTURE));
    if (timing) {
        std::vector<double> ends{0};
        for (auto& node : exec->nodes) {
            double start = 0;
            for (int earlier : node.after) start = std::max(start, ends[earlier + 1]);
            ends.push_back(start + std::max(node.work.seconds, 1.4e-6));
        }
        RETURN(submit(stream, {"graph", [] {}, *std::max_element(ends.begin(), ends.end())}));
    }
    if (int status = submit(stream, {}, exec->ends)) RETURN(status);
    std::vector<Point> points;
    for (auto& node : exec->nodes) {
        std::vector<Point> after{stream->now()};
        for (int earlier : node.after) after.push_back(points[earlier]);
        Stream* branch = exec->branch[points.size()];
        submit(branch, node.work, after), points.push_back(branch->now());
    }
    exec->ends.clear();
    for (Stream* branch : exec->branches) exec->ends.push_back(branch->now());
    RETURN(submit(stream, {}, exec->ends));
}
API cudaGraphUpload(cudaGraphExec_t, cudaStream_t) { RETURN(OK); }
API cudaGraphDestroy(cudaGraph_t graph) { RETURN((delete graph, OK)); }
API cudaGraphExecDestroy(cudaGraphExec_t exec) {
    ENTER;
    for (Stream* branch : exec->branches) retire(branch);
    RETURN((delete exec, OK));
}

// The driver's names for some of the same calls, which cuda.core uses.
#define SAME(name, as) extern "C" decltype(as) name __attribute__((alias(#as)));
SAME(cuDeviceGetCount, cudaGetDeviceCount) SAME(cuDeviceGetAttribute, cudaDeviceGetAttribute)
SAME(cuCtxSynchronize, cudaDeviceSynchronize) SAME(cuMemGetInfo, cudaMemGetInfo)
SAME(cuStreamCreate, cudaStreamCreateWithFlags) SAME(cuStreamCreateWithPriority, cudaStreamCreateWithPriority)
SAME(cuStreamDestroy, cudaStreamDestroy) SAME(cuStreamGetFlags, cudaStreamGetFlags) SAME(cuStreamGetPriority, cudaStreamGetPriority)
SAME(cuStreamGetDevice, cudaStreamGetDevice) SAME(cuStreamQuery, cudaStreamQuery) SAME(cuStreamSynchronize, cudaStreamSynchronize)
SAME(cuStreamWaitEvent, cudaStreamWaitEvent) SAME(cuStreamIsCapturing, cudaStreamIsCapturing)
SAME(cuThreadExchangeStreamCaptureMode, cudaThreadExchangeStreamCaptureMode)
SAME(cuEventCreate, cudaEventCreateWithFlags) SAME(cuEventDestroy, cudaEventDestroy) SAME(cuEventRecord, cudaEventRecord)
SAME(cuEventQuery, cudaEventQuery) SAME(cuEventSynchronize, cudaEventSynchronize) SAME(cuEventElapsedTime, cudaEventElapsedTime)
