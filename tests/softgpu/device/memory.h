// Device memory is one region of the host's, so that a pointer alone tells where it lies.
#pragma once
#include <sys/mman.h>

#include "device.h"

namespace soft {

constexpr size_t REGION_BYTES = size_t(1) << 36, PAGE_BYTES = 1 << 16;
constexpr int HOST = -1;  // the owner of all else

// Zeroed address space, which costs nothing until it is used.
template <class T>
T* reserve(size_t count) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    return (T*)mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, flags, -1, 0);
}

inline char* const region =
    (char*)((uintptr_t(reserve<char>(REGION_BYTES + PAGE_BYTES)) + PAGE_BYTES) & -PAGE_BYTES);
inline uint8_t* const page_owners = reserve<uint8_t>(REGION_BYTES / PAGE_BYTES);  // 1 + a device
inline bool peer_access[MOST_DEVICES][MOST_DEVICES];

inline int owner(const void* pointer) {
    size_t offset = (const char*)pointer - region;
    return offset < REGION_BYTES ? page_owners[offset / PAGE_BYTES] - 1 : HOST;
}

// These need the mutex.
Status allocate(void** pointer, size_t bytes);
Status release(void* pointer);
bool overruns_its_allocation(const void* pointer, size_t bytes);
size_t available();
void take_memory(ptrdiff_t bytes);  // as another process would
size_t capacity();

// Host memory that the device can reach.
void pin(const void* pointer, size_t bytes);
bool unpin(const void* pointer);
bool is_pinned(const void* pointer);

}  // namespace soft
