// What all of the software device shares: its settings, its one lock and its sticky error.
#pragma once
#include <cuda_runtime_api.h>

#include <atomic>
#include <condition_variable>
#include <mutex>

namespace soft {

using Status = cudaError_t;
using Lock = std::unique_lock<std::mutex>;

constexpr int MOST_DEVICES = 16;
constexpr unsigned WARP = 32, MOST_THREADS = 1024, MOST_SHARED_BYTES = 48 << 10;

// Globals with destructors are made with `new`, because streams' threads outlive main.
inline std::mutex& mutex = *new std::mutex;
inline auto& progress = *new std::condition_variable;  // notified when an operation ends
inline std::atomic<Status> fault{cudaSuccess};

inline thread_local int device = 0;
inline thread_local bool has_context = false;  // whether `device`'s context is current

double setting(const char* variable, double otherwise);
inline const int devices = setting("SOFTGPU_DEVICES", 1);
inline const bool timing = setting("SOFTGPU_TIMING", 0);  // nothing runs, but all takes time

double now();                    // in seconds
void cost(double microseconds);  // keeps the host busy, in timing mode

}  // namespace soft
