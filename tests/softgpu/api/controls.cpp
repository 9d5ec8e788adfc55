// What tests can count and change. The package's __init__.py describes each.
#include <map>
#include <string>

#include "../device/memory.h"
#include "../device/races.h"
#include "calls.h"

namespace soft {

struct CallState {
    long count;
    Status failure;
};

static CallState& state_of(std::string_view call) {
    static auto& states = *new std::map<std::string, CallState, std::less<>>;
    auto found = states.find(call);
    return found != states.end() ? found->second : states[std::string(call)];
}

Status admit(const char* call, Kind kind) {
    CallState& state = state_of(call);
    state.count++;
    if (state.failure || kind == QUERY) return state.failure;
    if (kind == DRIVER && !has_context) return cudaErrorDeviceUninitialized;
    has_context = true;
    if (fault) return fault;
    return kind == UNSAFE ? spoil_strict_captures() : cudaSuccess;
}

Stream* stream_for_work(void* handle) {
    Stream* stream = stream_of(handle);
    counts.default_stream_calls += stream->legacy;
    return stream;
}

}  // namespace soft

using namespace soft;

extern "C" {

long softgpu_races() { return races; }

void softgpu_counts(Counts* copy) {
    Lock lock(mutex);
    *copy = counts;
}

long softgpu_calls(const char* call) {
    Lock lock(mutex);
    return state_of(call).count;
}

void softgpu_set_failure(const char* call, Status status) {
    Lock lock(mutex);
    state_of(call).failure = status;
}

void softgpu_set_fault(Status status) {
    Lock lock(mutex);
    if (fault && !status) progress.wait(lock, all_devices_idle);  // what was queued is dropped
    fault = status;
    progress.notify_all();
}

long softgpu_available() {
    Lock lock(mutex);
    return available();
}

void softgpu_take_memory(long bytes) {
    Lock lock(mutex);
    take_memory(bytes);
}

void softgpu_add_pauses(int count) {
    Lock lock(mutex);
    pauses += count;
    progress.notify_all();
}

void softgpu_add_laziness(int count) {
    Lock lock(mutex);
    lazy += count;
    progress.notify_all();
}

void softgpu_add_loading_holds(int count) {
    Lock lock(mutex);
    loading_holds += count;
    progress.notify_all();
}

}  // extern "C"
