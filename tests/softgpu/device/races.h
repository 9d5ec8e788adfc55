// The check that two operations which share a byte, one of them writing it, are ordered.
#pragma once
#include "../translator/kernel.h"
#include "streams.h"

namespace soft {

inline std::atomic<long> races{0};

uint32_t name_operation(Stream*, const char* name);  // returns its id. Needs the mutex
void forget_accesses(const void* pointer, size_t bytes);

// These are called while an operation runs.
void note_copy(const void* pointer, size_t bytes, Access);
// An address that a kernel cannot reach sets `fault`, and gives false.
bool note_access(const void* pointer, size_t bytes, Access);

}  // namespace soft
