// Runs a kernel's threads, one block after another, on its stream's thread.
#pragma once
#include "../translator/kernel.h"

namespace soft {

// `shape` gives the sizes of the grid, of a block and of dynamic shared memory.
void run_grid(const Symbol* kernel, char* const* parameters, Thread shape);

}  // namespace soft
