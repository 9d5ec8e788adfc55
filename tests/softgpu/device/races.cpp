#include "races.h"

#include <cstdio>
#include <map>
#include <set>

#include "memory.h"

namespace soft {

constexpr size_t LARGEST_CHECKED_COPY = 16 << 20;
constexpr int ID_BITS = 27, MOST_REPEATS = 20;

// Each four bytes of device memory remember their last writer, and readers on two streams.
struct Mark {
    uint32_t operation : ID_BITS, atomic : 1, bytes : 4;  // one bit for each byte
};
struct Marks {
    Mark writer, reader, earlier_reader;
};
struct Origin {
    uint32_t stream, count;
    const char* name;
};

static Marks* const marks = reserve<Marks>(REGION_BYTES / 4);
static Origin* const origins = reserve<Origin>(1 << ID_BITS);  // by an operation's id

uint32_t name_operation(Stream* stream, const char* name) {
    static uint32_t last_id = 0;
    origins[++last_id] = {uint32_t(stream->id), stream->queued, name};
    return last_id;
}

void forget_accesses(const void* pointer, size_t bytes) {
    madvise(marks + ((const char*)pointer - region) / 4, bytes / 4 * sizeof(Marks), MADV_DONTNEED);
}

static void report(uint32_t earlier, const char* did, Access access) {
    static auto& reported = *new std::set<std::pair<uint32_t, uint32_t>>;
    static auto& repeats = *new std::map<std::pair<const char*, const char*>, int>;
    Lock lock(mutex);
    if (!reported.insert(std::minmax(earlier, running->id)).second) return;
    races++;
    const char *mine = running->work.name, *theirs = origins[earlier].name;
    auto write = [&](FILE* file) {
        fprintf(file, "softgpu: race: %.80s %s what %.80s %s on another stream, in no order\n",
                mine, access == READ ? "reads" : "writes", theirs, did);
    };
    if (++repeats[{mine, theirs}] <= MOST_REPEATS) write(stderr);
    const char* path = getenv("SOFTGPU_RACE_LOG");
    if (FILE* log = path ? fopen(path, "a") : nullptr) {
        write(log);
        fclose(log);
    }
}

static void check_order(uint32_t earlier, const char* did, Access access) {
    static thread_local std::pair<uint32_t, uint32_t> last_checked;
    const Operation& mine = *running;
    if (earlier == mine.id || last_checked == std::pair(earlier, mine.id)) return;
    last_checked = {earlier, mine.id};
    const Origin& origin = origins[earlier];
    bool ordered = origin.stream < mine.clock.size() && mine.clock[origin.stream] >= origin.count;
    if (!ordered) report(earlier, did, access);
}

static void note_word(Marks& word, uint32_t bytes, Access access) {
    auto [writer, reader, earlier_reader] = Marks(word);  // another stream may be changing them
    uint32_t id = running->id;
    if (writer.bytes & bytes && !(writer.atomic && access == ATOMIC))
        check_order(writer.operation, "wrote", access);
    if (access != READ) {
        if (reader.bytes & bytes) check_order(reader.operation, "read", access);
        if (earlier_reader.bytes & bytes) check_order(earlier_reader.operation, "read", access);
    } else if (origins[reader.operation].stream != origins[id].stream) {
        word.earlier_reader = reader;
    }
    Mark& mark = access == READ ? word.reader : word.writer;
    mark = {id, access == ATOMIC, bytes | (mark.operation == id ? mark.bytes : 0u)};
}

static void note_range(const void* pointer, size_t bytes, Access access) {
    size_t start = (const char*)pointer - region, end = start + bytes;
    for (size_t at = start; at < end; at = (at | 3) + 1) {
        uint32_t which = ((1u << std::min<size_t>(end - at, 4)) - 1) << at % 4 & 15;
        note_word(marks[at / 4], which, access);
    }
}

void note_copy(const void* pointer, size_t bytes, Access access) {
    if (owner(pointer) != HOST && bytes <= LARGEST_CHECKED_COPY) note_range(pointer, bytes, access);
}

bool note_access(const void* pointer, size_t bytes, Access access) {
    int home = owner(pointer);
    bool reachable =
        home == HOST ? is_pinned(pointer) : home == running_on || peer_access[running_on][home];
    if (!reachable) fault = cudaErrorIllegalAddress;
    else if (home != HOST) note_range(pointer, bytes, access);
    return reachable;
}

}  // namespace soft
