// A block's threads are plain calls, unless they wait for each other. Then they are fibers,
// which switch with _longjmp, since swapcontext makes a system call each time.
#include "grid.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstring>
#include <thread>
#include <utility>

#include "memory.h"
#include "races.h"

namespace soft {

constexpr size_t STACK_BYTES = 128 << 10, ALL_STACKS_BYTES = MOST_THREADS * STACK_BYTES;

struct Fiber : Thread {
    jmp_buf place;
    bool started, finished;
};

struct Warp {
    uint32_t arrived, released, finished;  // one bit for each lane
    uint64_t offered[WARP], values[WARP];
};

struct Block {
    const Symbol* kernel;
    char* const* parameters;
    std::vector<Fiber> fibers;
    Fiber* current;
    Warp warps[MOST_THREADS / WARP];
    int alive, arrived, votes, last_votes, barriers_passed;
    jmp_buf scheduler, exit;
    char* memory = reserve<char>(ALL_STACKS_BYTES + SHARED_WINDOW);
    ~Block() { munmap(memory, ALL_STACKS_BYTES + SHARED_WINDOW); }
};

static thread_local Block block;

static void yield(Thread* thread) {
    if (!_setjmp(static_cast<Fiber*>(thread)->place)) _longjmp(block.scheduler, 1);
}

[[noreturn]] static void abandon_grid(Status status) {
    fault = status;
    _longjmp(block.exit, 1);
}

static void on_stop(Thread*, Stop why) {
    abandon_grid(why == ASSERTED ? cudaErrorAssert : cudaErrorLaunchFailure);
}

static void on_access(Thread*, uint64_t address, int bytes, Access access) {
    if (address & (bytes - 1)) abandon_grid(cudaErrorMisalignedAddress);
    if (!note_access((void*)address, bytes, access)) abandon_grid(cudaErrorIllegalAddress);
}

static int on_barrier(Thread* thread, int vote) {
    int passed = block.barriers_passed;
    block.arrived++;
    block.votes += vote;
    while (passed == block.barriers_passed && block.arrived < block.alive) yield(thread);
    if (passed == block.barriers_passed) {
        block.last_votes = std::exchange(block.votes, 0);
        block.arrived = 0;
        block.barriers_passed++;
    }
    return block.last_votes;
}

static const uint64_t* on_share(Thread* thread, uint32_t lanes, uint64_t value) {
    Warp& warp = block.warps[thread->linear / WARP];
    uint32_t lane = thread->linear % WARP, me = 1u << lane;
    warp.offered[lane] = value;
    warp.arrived |= me;
    while (!(warp.released & me) && lanes & ~(warp.arrived | warp.finished)) yield(thread);
    if (!(warp.released & me)) {
        for (unsigned n = 0; n < WARP; n++)
            if (lanes >> n & 1) warp.values[n] = warp.finished >> n & 1 ? 0 : warp.offered[n];
        warp.released |= warp.arrived & (lanes | me);
        warp.arrived &= ~(lanes | me);
    }
    warp.released &= ~me;
    return warp.values;
}

// A kernel that watches the clock is spinning. It must leave the cores to others, and end
// when the device faults.
static uint64_t on_time() {
    if (fault) abandon_grid(fault);
    std::this_thread::sleep_for(std::chrono::microseconds(150));
    return now() * 1e9;
}

static const Services SERVICES{on_access, on_barrier, on_share, on_stop, on_time};

// Each turn of the loop is this fiber's thread of one block.
static void fiber_main() {
    for (;;) {
        Fiber* fiber = block.current;
        block.kernel->run(fiber, block.parameters);
        fiber->finished = true;
        block.alive--;
        block.warps[fiber->linear / WARP].finished |= 1u << fiber->linear % WARP;
        yield(fiber);
    }
}

static void resume(Fiber& fiber) {
    block.current = &fiber;
    if (_setjmp(block.scheduler)) return;
    if (std::exchange(fiber.started, true)) _longjmp(fiber.place, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = fiber.stack_low, .ss_size = STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
}

static void unravel(uint64_t index, const uint32_t sizes[3], uint32_t coordinates[3]) {
    coordinates[0] = index % sizes[0];
    coordinates[1] = index / sizes[0] % sizes[1];
    coordinates[2] = index / sizes[0] / sizes[1];
}

static void run_as_calls(Thread thread, uint32_t count) {
    uint32_t *at = thread.tid, *sizes = thread.ntid;
    for (thread.linear = 0; thread.linear < count; thread.linear++) {
        block.kernel->run(&thread, block.parameters);
        for (int axis = 0; axis < 3 && ++at[axis] == sizes[axis]; axis++) at[axis] = 0;
    }
}

static void run_as_fibers(const Thread& first, uint32_t count) {
    for (uint32_t n = 0; n < count; n++) {
        Fiber& fiber = block.fibers[n];
        static_cast<Thread&>(fiber) = first;
        fiber.linear = n;
        unravel(n, fiber.ntid, fiber.tid);
        fiber.stack_low = block.memory + n * STACK_BYTES;
        fiber.stack_high = fiber.stack_low + STACK_BYTES;
        fiber.finished = false;
    }
    block.alive = count;
    block.arrived = block.votes = 0;
    for (Warp& warp : block.warps) warp.arrived = warp.released = warp.finished = 0;
    if (count % WARP) block.warps[count / WARP].finished = ~0u << count % WARP;
    while (block.alive)
        for (Fiber& fiber : block.fibers)
            if (!fiber.finished) resume(fiber);
}

void run_grid(const Symbol* kernel, char* const* parameters, Thread shape) {
    uint32_t threads = shape.ntid[0] * shape.ntid[1] * shape.ntid[2];
    uint64_t blocks = uint64_t(shape.nctaid[0]) * shape.nctaid[1] * shape.nctaid[2];
    block.kernel = kernel;
    block.parameters = parameters;
    block.fibers.assign(kernel->cooperates ? threads : 0, {});
    shape.services = &SERVICES;
    shape.shared = block.memory + ALL_STACKS_BYTES;
    shape.stack_high = (char*)__builtin_frame_address(0);
    shape.stack_low = shape.stack_high - 8 * STACK_BYTES;
    if (_setjmp(block.exit)) return;
    for (uint64_t n = blocks; n-- && !fault;) {  // backwards, since CUDA promises no order
        unravel(n, shape.nctaid, shape.ctaid);
        memset(shape.shared, 0xCD, kernel->bytes + shape.dynamic_bytes);
        if (kernel->cooperates) run_as_fibers(shape, threads);
        else run_as_calls(shape, threads);
    }
}

}  // namespace soft
