#include "memory.h"

#include <cstring>
#include <map>

#include "races.h"

namespace soft {

constexpr size_t MOST_FILLED_BYTES = 16 << 20;

static auto& allocations = *new std::map<size_t, size_t>;  // offset in the region, and size
static ptrdiff_t used_bytes[MOST_DEVICES];
static auto& pinned = *new std::map<uintptr_t, size_t>;
static auto& pinned_mutex = *new std::mutex;

static size_t in_pages(size_t bytes) { return (bytes + PAGE_BYTES - 1) & -PAGE_BYTES; }

size_t capacity() { return size_t(setting("SOFTGPU_MEMORY_MB", 4096)) << 20; }
size_t available() { return std::max<ptrdiff_t>(capacity() - used_bytes[device], 0); }
void take_memory(ptrdiff_t bytes) { used_bytes[device] += bytes; }

// Addresses are reused as late as can be, and an unowned page follows each allocation, so that
// a stale or stray pointer faults.
static size_t next_gap(size_t length) {
    static size_t cursor = 0;
    length += PAGE_BYTES;
    for (;;) {
        if (cursor + length > REGION_BYTES) cursor = 0;
        auto next = allocations.lower_bound(cursor);
        if (next == allocations.end() || next->first >= cursor + length) break;
        cursor = next->first + in_pages(next->second) + PAGE_BYTES;
    }
    cursor += length;
    return cursor - length;
}

Status allocate(void** pointer, size_t bytes) {
    if (bytes > available()) return cudaErrorMemoryAllocation;
    *pointer = nullptr;
    if (!bytes) return cudaSuccess;
    size_t length = in_pages(bytes), offset = next_gap(length);
    allocations[offset] = bytes;
    used_bytes[device] += length;
    memset(page_owners + offset / PAGE_BYTES, 1 + device, length / PAGE_BYTES);
    *pointer = region + offset;
    if (!timing) memset(*pointer, 0xCD, std::min(bytes, MOST_FILLED_BYTES));  // it is not zero
    return cudaSuccess;
}

Status release(void* pointer) {
    auto found = allocations.find((char*)pointer - region);
    if (found == allocations.end()) return pointer ? cudaErrorInvalidValue : cudaSuccess;
    size_t offset = found->first, length = in_pages(found->second);
    used_bytes[owner(pointer)] -= length;
    memset(page_owners + offset / PAGE_BYTES, 0, length / PAGE_BYTES);
    madvise(pointer, length, MADV_DONTNEED);
    forget_accesses(pointer, length);
    allocations.erase(found);
    return cudaSuccess;
}

bool overruns_its_allocation(const void* pointer, size_t bytes) {
    if (owner(pointer) == HOST) return false;
    size_t offset = (const char*)pointer - region;
    auto [start, size] = *std::prev(allocations.upper_bound(offset));
    return offset + bytes > start + size;
}

void pin(const void* pointer, size_t bytes) {
    Lock lock(pinned_mutex);
    pinned[uintptr_t(pointer)] = bytes;
}

bool unpin(const void* pointer) {
    Lock lock(pinned_mutex);
    return pinned.erase(uintptr_t(pointer));
}

bool is_pinned(const void* pointer) {
    Lock lock(pinned_mutex);
    auto next = pinned.upper_bound(uintptr_t(pointer));
    if (next == pinned.begin()) return false;
    auto [start, size] = *std::prev(next);
    return uintptr_t(pointer) - start < size;
}

}  // namespace soft
