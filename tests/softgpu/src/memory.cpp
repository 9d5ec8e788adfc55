// Device memory, and the check that any two operations which share a byte are ordered.
#include <sys/mman.h>
#include <unistd.h>
#include <cstdio>
#include <cstring>
#include <set>
#include "device.h"

namespace soft {

constexpr size_t REGION = size_t(1) << 36, PAGE = 1 << 16, UNCHECKED = 16 << 20;
struct Mark { uint32_t operation : 27, atomic : 1, bytes : 4; };
struct Shadow { Mark writer, reader, other; };  // of four bytes. Two readers are kept, on two streams
struct Named { uint32_t stream, count; const char* name; };

template <class T> static T* reserve(size_t count) {
    return (T*)mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}
static char* const base = (char*)((uintptr_t(reserve<char>(REGION + PAGE)) + PAGE) & ~(PAGE - 1));
static Shadow* const shadow = reserve<Shadow>(REGION / 4);
static uint8_t* const owners = reserve<uint8_t>(REGION / PAGE);  // 1 + the device
static Named* const operations = reserve<Named>(1 << 27);
static uint32_t named = 0;
static auto& blocks = *new std::map<size_t, size_t>;  // offset and length
static auto& mapped = *new std::map<uintptr_t, size_t>;
static auto& mapped_mutex = *new std::mutex;
static size_t used[16], cursor = 0;
static std::atomic<int> races{0};
bool peers[16][16];

size_t capacity() { return size_t(setting("SOFTGPU_MEMORY_MB", 4096)) << 20; }
size_t available() { return capacity() - used[device]; }

int allocate(void** pointer, size_t bytes) {
    if (bytes > available()) return NO_MEMORY;
    if (!bytes) return *pointer = nullptr, OK;
    size_t length = (bytes + PAGE - 1) & ~(PAGE - 1);
    for (;;) {  // the next gap that fits, with an unowned page after it
        if (cursor + length + PAGE > REGION) cursor = 0;
        auto next = blocks.lower_bound(cursor);
        if (next == blocks.end() || next->first >= cursor + length + PAGE) break;
        cursor = next->first + next->second + PAGE;
    }
    blocks[cursor] = length, used[device] += length;
    memset(owners + cursor / PAGE, 1 + device, length / PAGE);
    *pointer = base + cursor;
    if (!timing) memset(*pointer, 0xCD, std::min(length, UNCHECKED));  // new memory is not zero
    cursor += length + PAGE;
    return OK;
}

int release(void* pointer) {
    auto block = blocks.find((char*)pointer - base);
    if (block == blocks.end()) return pointer ? INVALID : OK;
    auto [offset, length] = *block;
    used[owner(pointer)] -= length;
    memset(owners + offset / PAGE, 0, length / PAGE);
    madvise(pointer, length, MADV_DONTNEED), madvise(shadow + offset / 4, 3 * length, MADV_DONTNEED);
    blocks.erase(block);
    return OK;
}

int owner(const void* pointer) {
    size_t offset = (const char*)pointer - base;
    return offset < REGION ? owners[offset / PAGE] - 1 : -1;
}

void map_host(const void* pointer, size_t bytes) { Lock lock(mapped_mutex); mapped[uintptr_t(pointer)] = bytes; }
bool unmap_host(const void* pointer) { Lock lock(mapped_mutex); return mapped.erase(uintptr_t(pointer)); }
bool is_mapped(const void* pointer) {
    Lock lock(mapped_mutex);
    auto next = mapped.upper_bound(uintptr_t(pointer));
    return next != mapped.begin() && uintptr_t(pointer) - std::prev(next)->first < std::prev(next)->second;
}

uint32_t name_operation(Stream* stream, const char* name) {
    operations[++named] = {uint32_t(stream->id), stream->queued, name};
    return named;
}

static void check(Mark earlier, const char* theirs, Access mine) {
    static thread_local uint32_t fine = 0, fine_for = 0;
    if (earlier.operation == running->id || (earlier.operation == fine && running->id == fine_for)) return;
    fine = earlier.operation, fine_for = running->id;
    const Named& other = operations[earlier.operation];
    if (other.stream < running->clock.size() && running->clock[other.stream] >= other.count) return;
    static auto& reported = *new std::set<std::pair<uint32_t, uint32_t>>;
    Lock lock(mapped_mutex);
    if (!reported.insert(std::minmax(+fine, +fine_for)).second) return;
    races++;
    if (const char* path = getenv("SOFTGPU_RACE_LOG"))
        if (FILE* log = fopen(path, "a"))
            fprintf(log, "softgpu: race: %.80s %s what %.80s %s\n", running->work.name, mine == READ ? "reads" : "writes", other.name, theirs), fclose(log);
    static auto& told = *new std::map<std::pair<const char*, const char*>, int>;
    if (++told[{running->work.name, other.name}] > 20) return;
    dprintf(2, "softgpu: race: %.80s %s what %.80s %s on another stream, with no order between them\n",
            running->work.name, mine == READ ? "reads" : "writes", other.name, theirs);
}

bool touch(const void* pointer, size_t bytes, Access access, bool by_kernel) {
    int home = owner(pointer);
    if (home < 0 ? by_kernel && !is_mapped(pointer) : by_kernel && home != running_on && !peers[running_on][home])
        return fault = BAD_ADDRESS, false;
    if (home < 0 || bytes > UNCHECKED) return true;
    for (size_t at = (const char*)pointer - base, end = at + bytes; at < end; at = (at | 3) + 1) {
        uint32_t which = ((1u << std::min<size_t>(end - at, 4)) - 1) << at % 4 & 15;
        Shadow& cell = shadow[at / 4];
        Mark writer = cell.writer, reader = cell.reader;
        if (writer.bytes & which && !(writer.atomic && access == ATOMIC)) check(writer, "wrote", access);
        if (access != READ && reader.bytes & which) check(reader, "read", access);
        if (access != READ && cell.other.bytes & which) check(cell.other, "read", access);
        if (access == READ && operations[reader.operation].stream != operations[running->id].stream) cell.other = reader;
        Mark& mark = access == READ ? cell.reader : cell.writer;
        mark = {running->id, access == ATOMIC, which | (mark.operation == running->id ? mark.bytes : 0u)};
    }
    return true;
}

}  // namespace soft

extern "C" int softgpu_races() { return soft::races; }
