// The runtime's calls that allocate, copy and fill memory.
#include <cstring>

#include "../device/memory.h"
#include "../device/races.h"
#include "calls.h"

using namespace soft;

constexpr size_t LARGEST_STAGED_COPY = 1 << 20;
constexpr double COPY_SECONDS = 2e-6, PINNED_BYTES_A_SECOND = 50e9, PAGEABLE_BYTES_A_SECOND = 8e9;

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    ENTER(RUNTIME);
    *free = available();
    *total = capacity();
    return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
    ENTER(UNSAFE);
    return allocate(pointer, bytes);
}

cudaError_t cudaMallocManaged(void** pointer, size_t bytes, unsigned) {
    ENTER(UNSAFE);
    return allocate(pointer, bytes);
}

cudaError_t cudaFree(void* pointer) {
    ENTER(RUNTIME);
    if (pointer) wait_for(lock, ends_of_all_streams());
    return release(pointer);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
    ENTER(RUNTIME);
    bytes = std::max<size_t>(bytes, 1);
    if (posix_memalign(pointer, 4096, bytes)) return cudaErrorMemoryAllocation;
    pin(*pointer, bytes);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
    ENTER(RUNTIME);
    wait_for(lock, ends_of_all_streams());
    if (pointer && !unpin(pointer)) return cudaErrorInvalidValue;
    free(pointer);
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
    ENTER(RUNTIME);
    if (is_pinned(pointer)) return cudaErrorHostMemoryAlreadyRegistered;
    pin(pointer, bytes);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
    ENTER(RUNTIME);
    wait_for(lock, ends_of_all_streams());
    return unpin(pointer) ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
    ENTER(QUERY);
    void* address = const_cast<void*>(pointer);
    if (owner(pointer) != HOST) *attributes = {cudaMemoryTypeDevice, owner(pointer), address};
    else if (is_pinned(pointer)) *attributes = {cudaMemoryTypeHost, 0, address, address};
    else *attributes = {cudaMemoryTypeUnregistered, cudaInvalidDeviceId, nullptr, address};
    return cudaSuccess;
}

struct Rows {
    const void* start;
    size_t pitch;
    char* operator[](size_t row) const { return (char*)start + row * pitch; }
    bool pageable() const { return owner(start) == HOST && !is_pinned(start); }
};

enum Waiting { ASYNC, SYNC };

// The waits are those of "API synchronization behavior" in the runtime's manual.
static Status copy(const char* call, Rows to, Rows from, size_t width, size_t height,
                   cudaStream_t handle, Waiting waiting) {
    cost(3);
    Lock lock(mutex);
    if (Status refusal = admit(call, RUNTIME)) return refusal;
    if (!width || !height) return cudaSuccess;
    auto span = [&](Rows rows) { return rows.pitch * (height - 1) + width; };
    for (Rows rows : {to, from})
        if (overruns_its_allocation(rows.start, span(rows))) return cudaErrorInvalidValue;

    Stream* stream = stream_for_work(handle);
    counts.pageable_copies += waiting == ASYNC && (to.pageable() || from.pageable());
    bool waits = waiting == SYNC && (owner(to.start) == HOST || owner(from.start) == HOST);
    std::shared_ptr<std::vector<char>> staged;
    if (!stream->capture) {
        waits |= to.pageable() || (from.pageable() && span(from) > LARGEST_STAGED_COPY);
        if (from.pageable() && !waits) {
            staged = std::make_shared<std::vector<char>>(from[0], from[0] + span(from));
            from.start = staged->data();
        }
    }
    auto run = [to, from, width, height, staged] {
        for (size_t row = 0; row < height; row++) {
            note_copy(from[row], width, READ);
            note_copy(to[row], width, WRITE);
            memmove(to[row], from[row], width);
        }
    };
    double rate = waits ? PAGEABLE_BYTES_A_SECOND : PINNED_BYTES_A_SECOND;
    Status status = submit(stream, {"memcpy", run, COPY_SECONDS + width * height / rate});
    return waits && !status ? wait_for(lock, {stream->end()}) : status;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
    return copy(__func__, {to}, {from}, bytes, 1, nullptr, SYNC);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
    return copy(__func__, {to}, {from}, bytes, 1, stream, ASYNC);
}

cudaError_t cudaMemcpyPeer(void* to, int, const void* from, int, size_t bytes) {
    return copy(__func__, {to}, {from}, bytes, 1, nullptr, SYNC);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
    return copy(__func__, {to}, {from}, bytes, 1, stream, ASYNC);
}

cudaError_t cudaMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                         size_t width, size_t height, cudaMemcpyKind) {
    return copy(__func__, {to, to_pitch}, {from, from_pitch}, width, height, nullptr, SYNC);
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind, cudaStream_t stream) {
    return copy(__func__, {to, to_pitch}, {from, from_pitch}, width, height, stream, ASYNC);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
    cost(2.5);
    ENTER(RUNTIME);
    if (overruns_its_allocation(to, bytes)) return cudaErrorInvalidValue;
    auto run = [=] {
        note_copy(to, bytes, WRITE);
        memset(to, value, bytes);
    };
    return submit(stream_for_work(stream), {"memset", run, COPY_SECONDS});
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
    return cudaMemsetAsync(to, value, bytes, nullptr);
}
