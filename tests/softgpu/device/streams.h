// Each stream runs its operations in order on a thread, and carries a vector clock.
// Every function here needs the mutex.
#pragma once
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "device.h"

namespace soft {

struct Capture;
struct Stream;

// For each stream's id, how many of its operations are known to come before.
using Clock = std::vector<uint32_t>;

struct Work {
    const char* name = nullptr;  // null for what touches no memory, such as an event's time stamp
    std::function<void()> run;   // empty for a wait
    double seconds = 0;          // of the device, in timing mode
};

// The end of a stream at some moment.
struct Point {
    Stream* stream = nullptr;
    uint32_t count = 0;
    Clock clock;
    double due = 0;  // in timing mode
    bool reached() const;
};

struct Operation {
    Work work;
    std::vector<Point> after;
    Clock clock;
    uint32_t id;  // for the race check
};

struct Stream {
    int device = 0, priority = 0;
    int id = -1;  // its place in clocks, from its first work on
    bool blocking = true, legacy = false, has_thread = false;
    uint32_t queued = 0, done = 0;
    uint32_t wanted = 0;  // how many of its operations somebody has waited for
    double due = 0;
    Clock clock;
    std::deque<Operation> queue;
    std::condition_variable wake;
    std::shared_ptr<Capture> capture;
    std::vector<int> tips;  // the nodes that its next captured work follows
    Point end() { return {this, queued, clock, due}; }
};

inline thread_local const Operation* running = nullptr;  // on a stream's thread
inline thread_local int running_on = 0;                  // that stream's device
inline int pauses = 0;                                   // no work starts while there are any
inline int lazy = 0;                                     // only wanted work starts

Stream* new_stream(bool blocking, int priority);
Stream* stream_of(void* handle);
void retire(Stream*);
Status submit(Stream*, Work, std::vector<Point> after = {});

std::vector<Point> ends_of_all_streams();       // of this thread's device
std::vector<Point> ends_of_blocking_streams();  // and of the legacy default stream
bool all_devices_idle();

// Tells the race check that the host has seen a point reached, so that later work follows it.
void learn(const Clock&);
// A wait that CUDA promises, which orders later work.
Status wait_for(Lock&, const std::vector<Point>&);
// A wait that a real device happens to make. No program may rely on it, so it orders nothing.
Status stall_for_all_streams(Lock&);

}  // namespace soft
