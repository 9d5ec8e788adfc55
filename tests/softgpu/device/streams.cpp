#include "streams.h"

#include <algorithm>
#include <set>
#include <thread>
#include <utility>

#include "captures.h"
#include "races.h"

namespace soft {

using std::chrono::duration;

static const duration<double, std::micro> LAG{setting("SOFTGPU_LAG_US", 100)};
constexpr duration<double> IDLE_THREAD_LIFE{0.2};
constexpr double LAUNCH_LATENCY = 5e-6;

static auto& live_streams = *new std::set<Stream*>;  // those that have had work
static auto& retired_streams = *new std::vector<Stream*>;
static auto& host_clock = *new Clock;
static Stream* default_streams[MOST_DEVICES];

bool Point::reached() const { return timing ? now() >= due : !stream || stream->done >= count; }

static void join(Clock& into, const Clock& other) {
    if (into.size() < other.size()) into.resize(other.size());
    for (size_t n = 0; n < other.size(); n++) into[n] = std::max(into[n], other[n]);
}

void learn(const Clock& clock) { join(host_clock, clock); }

Stream* new_stream(bool blocking, int priority) {
    return new Stream{.device = device, .priority = priority, .blocking = blocking};
}

Stream* stream_of(void* handle) {
    if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread)
        return static_cast<Stream*>(handle);
    Stream*& legacy = default_streams[device];
    if (!legacy) legacy = new Stream{.device = device, .blocking = false, .legacy = true};
    return legacy;
}

void retire(Stream* stream) {
    if (stream->id >= 0) retired_streams.push_back(stream);
}

static bool seen_to_end(const Stream* stream) {
    if (timing) return now() >= stream->due;
    return stream->id < std::ssize(host_clock) && host_clock[stream->id] >= stream->queued;
}

// Clocks stay short because a destroyed stream passes its id on, once the host has seen it end.
static void give_id(Stream* stream) {
    static int next_id = 0;
    live_streams.insert(stream);
    auto found = std::ranges::find_if(retired_streams, seen_to_end);
    if (found == retired_streams.end()) {
        stream->id = next_id++;
        return;
    }
    Stream* old = *found;
    stream->id = old->id;
    stream->done = stream->queued = old->queued;
    old->clock = Clock();
    live_streams.erase(old);
    retired_streams.erase(found);
}

static void wait_until_done(Lock& lock, const Point& point) {
    if (point.stream && point.stream->wanted < point.count) {
        point.stream->wanted = point.count;
        if (lazy) progress.notify_all();
    }
    progress.wait(lock, [&] { return point.reached(); });
}

static void work_through(Stream* stream) {
    running_on = stream->device;
    Lock lock(mutex);
    while (stream->wake.wait_for(lock, IDLE_THREAD_LIFE, [&] { return !stream->queue.empty(); })) {
        Operation operation = std::move(stream->queue.front());
        stream->queue.pop_front();
        progress.wait(lock, [&] { return !lazy || stream->done < stream->wanted; });
        for (auto& point : operation.after) wait_until_done(lock, point);
        progress.wait(lock, [] { return !pauses || fault; });
        if (operation.work.run && !fault) {
            lock.unlock();
            if (operation.work.name) std::this_thread::sleep_for(LAG);
            running = &operation;
            operation.work.run();
            lock.lock();
        }
        stream->done++;
        progress.notify_all();
    }
    stream->has_thread = false;
}

static std::vector<Point> ends_of_streams(bool blocking_only) {
    std::vector<Point> points;
    for (Stream* stream : live_streams)
        if (stream->device == device && (stream->blocking || stream->legacy || !blocking_only))
            points.push_back(stream->end());
    return points;
}

std::vector<Point> ends_of_all_streams() { return ends_of_streams(false); }
std::vector<Point> ends_of_blocking_streams() { return ends_of_streams(true); }

bool all_devices_idle() {
    return std::ranges::all_of(live_streams, [](Stream* s) { return s->done == s->queued; });
}

static void add_time(Stream* stream, const Work& work, const std::vector<Point>& after) {
    if (work.run && !work.name) work.run();
    if (work.name) stream->due = std::max(stream->due, now() + LAUNCH_LATENCY);
    for (auto& point : after) stream->due = std::max(stream->due, point.due);
    stream->due += work.seconds;
}

static void enqueue(Stream* stream, Work work, std::vector<Point> after) {
    join(stream->clock, host_clock);
    for (auto& point : after) join(stream->clock, std::exchange(point.clock, Clock()));
    std::erase_if(after, [](auto& point) { return point.reached(); });
    if (!work.run && after.empty()) return;

    if (std::ssize(stream->clock) <= stream->id) stream->clock.resize(stream->id + 1);
    stream->clock[stream->id] = ++stream->queued;
    uint32_t id = work.name ? name_operation(stream, work.name) : 0;
    stream->queue.push_back({std::move(work), std::move(after), id ? stream->clock : Clock(), id});
    stream->wake.notify_one();
    if (!std::exchange(stream->has_thread, true)) std::thread(work_through, stream).detach();
}

Status submit(Stream* stream, Work work, std::vector<Point> after) {
    if (fault) return fault;
    if (stream->capture) return add_node(stream, std::move(work));
    if (stream->legacy) {  // the default stream is in order with every blocking stream
        if (Status status = spoil_blocking_captures()) return status;
        for (auto& point : ends_of_blocking_streams()) after.push_back(std::move(point));
    } else if (stream->blocking && default_streams[stream->device]) {
        after.push_back(default_streams[stream->device]->end());
    }
    if (stream->id < 0) give_id(stream);
    if (timing) add_time(stream, work, after);
    else enqueue(stream, std::move(work), std::move(after));
    return cudaSuccess;
}

static void wait_until_reached(Lock& lock, const Point& point) {
    if (timing) {
        lock.unlock();
        while (!point.reached()) {
        }
        lock.lock();
    }
    wait_until_done(lock, point);
}

Status wait_for(Lock& lock, const std::vector<Point>& points) {
    for (auto& point : points) {
        wait_until_reached(lock, point);
        learn(point.clock);
    }
    return fault;
}

Status stall_for_all_streams(Lock& lock) {
    for (auto& point : ends_of_all_streams()) wait_until_reached(lock, point);
    return fault;
}

}  // namespace soft
