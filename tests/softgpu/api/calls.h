// What CUDA's calls do on their way in, and what they count for tests.
#pragma once
#include "../device/captures.h"

namespace soft {

enum Kind {
    QUERY,    // needs no context, and works after a fault
    RUNTIME,  // makes its device's context current
    UNSAFE,   // the same, and is forbidden by a strict capture
    DRIVER,   // fails unless a context is current
};

struct Counts {
    long streams, events, timed_events;  // that exist now
    long plans, default_stream_calls, pageable_copies;
};

inline Counts counts;
inline int loading_holds = 0;  // no module loads while there are any

// These need the mutex.
Status admit(const char* call, Kind);
Stream* stream_for_work(void* handle);

}  // namespace soft

// Takes the mutex, as `lock`, and returns the status of a call that is refused.
#define ENTER(kind)                                             \
    Lock lock(mutex);                                           \
    if (Status refusal = admit(__func__, kind)) return Result { \
            refusal                                             \
        }

// The runtime's statuses and the driver's have the same numbers.
struct Result {
    int status;
    template <class Enum>
    operator Enum() const {
        return Enum(status);
    }
};
