// What the libraries share. Each of their calls is one operation, which the race check watches.
// Their headers come only with their large packages, so each file names the constants it needs.
#pragma once
#include <library_types.h>

#include <complex>

#include "../api/calls.h"
#include "../device/memory.h"
#include "../device/races.h"

namespace soft {

using Complex64 = std::complex<float>;
using Complex128 = std::complex<double>;

template <class T>
T load(const void* array, size_t index) {
    const T* element = (const T*)array + index;
    return note_access(element, sizeof(T), READ) ? *element : T();
}

template <class T>
void store(void* array, size_t index, T value) {
    T* element = (T*)array + index;
    if (note_access(element, sizeof(T), WRITE)) *element = value;
}

// Whether the work was queued.
inline bool launch(void* stream, const char* name, std::function<void()> run) {
    cost(4);
    Lock lock(mutex);
    return !admit(name, RUNTIME) && !submit(stream_for_work(stream), {name, std::move(run), 3e-6});
}

// Device memory for a handle or a generator, or null.
inline void* allocate_state(const char* call) {
    Lock lock(mutex);
    void* state = nullptr;
    if (!admit(call, UNSAFE)) allocate(&state, sizeof(uint64_t));
    return state;
}

}  // namespace soft
