// The part of CUDA's driver API that CuPy calls: modules are PTX, translated to C and run here.
#undef _FORTIFY_SOURCE  // longjmp changes stacks
#include <dlfcn.h>
#include <setjmp.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>
#include <cstring>
#include <fstream>
#include <thread>
#include "device.h"
#include "../kernel.h"

using namespace soft;
#define API extern "C" int
extern "C" const char *cudaGetErrorName(int), *cudaGetErrorString(int);
extern "C" int cudaDriverGetVersion(int*);

// A block's threads are fibers, if they wait for each other.
constexpr size_t STACK = 128 << 10, SHARED = 1 << 18;
struct Fiber : Thread { jmp_buf place; bool started, finished; };
struct Warp { uint32_t arrived, released, gone; uint64_t offered[32], values[32]; };
struct Block {
    const Symbol* kernel;
    char* const* parameters;
    std::vector<Fiber> fibers;
    Warp warps[32];
    int alive, arrived, votes, result, round;
    jmp_buf scheduler, exit;
    char* stacks = (char*)mmap(0, 1024 * STACK + SHARED, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    Fiber* current;
    ~Block() { munmap(stacks, 1024 * STACK + SHARED); }
};
static thread_local Block block;

static void pause(Thread* thread) { if (!_setjmp(static_cast<Fiber*>(thread)->place)) _longjmp(block.scheduler, 1); }
static void stop(Thread*, int status) { fault = status, _longjmp(block.exit, 1); }
static void access(Thread* thread, uint64_t address, int bytes, int kind) {
    if (address % bytes) stop(thread, 716);  // misaligned
    if (!touch((void*)address, bytes, Access(kind), true)) stop(thread, BAD_ADDRESS);
}
static int barrier(Thread* thread, int vote) {
    int round = block.round;
    block.arrived++, block.votes += vote;
    while (round == block.round) {
        if (block.arrived < block.alive) pause(thread);
        else block.result = block.votes, block.arrived = block.votes = 0, block.round++;
    }
    return block.result;
}
static const uint64_t* share(Thread* thread, uint32_t lanes, uint64_t value) {
    Warp& warp = block.warps[thread->linear / 32];
    uint32_t lane = thread->linear % 32, me = 1u << lane;
    warp.offered[lane] = value, warp.arrived |= me;
    while (!(warp.released & me)) {
        if (lanes & ~(warp.arrived | warp.gone)) { pause(thread); continue; }
        for (int n = 0; n < 32; n++) if (lanes >> n & 1) warp.values[n] = warp.gone >> n & 1 ? 0 : warp.offered[n];
        warp.released |= warp.arrived & (lanes | me), warp.arrived &= ~(lanes | me);
    }
    warp.released &= ~me;
    return warp.values;
}
static uint64_t timer() {  // a kernel that watches the clock must leave the cores to others
    std::this_thread::sleep_for(std::chrono::microseconds(150));
    return now() * 1e9;
}
static const Services services{access, barrier, share, stop, timer};

static void fiber_main() {
    for (;;) {
        Fiber* fiber = block.current;
        block.kernel->run(fiber, block.parameters);
        fiber->finished = true, block.alive--, block.warps[fiber->linear / 32].gone |= 1u << fiber->linear % 32;
        pause(fiber);
    }
}
static void resume(Fiber& fiber) {
    block.current = &fiber;
    if (_setjmp(block.scheduler)) return;
    if (std::exchange(fiber.started, true)) _longjmp(fiber.place, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fiber.stack_low, 0, STACK};
    makecontext(&context, fiber_main, 0), setcontext(&context);
}

static void run_grid(const Symbol* kernel, char* const* parameters, Thread shape) {
    uint32_t *n = shape.ntid, *g = shape.nctaid, threads = n[0] * n[1] * n[2];
    block.kernel = kernel, block.parameters = parameters;
    block.fibers.assign(kernel->cooperates ? threads : 1, {});
    shape.services = &services, shape.shared = block.stacks + 1024 * STACK;
    shape.stack_high = (char*)__builtin_frame_address(0), shape.stack_low = shape.stack_high - 8 * STACK;
    if (_setjmp(block.exit)) return;
    for (uint64_t b = uint64_t(g[0]) * g[1] * g[2]; b-- && !fault;) {  // backwards: no order is promised
        shape.ctaid[0] = b % g[0], shape.ctaid[1] = b / g[0] % g[1], shape.ctaid[2] = b / g[0] / g[1];
        memset(shape.shared, 0xCD, kernel->bytes + shape.dynamic_bytes);
        for (uint32_t t = 0; t < threads; t++) {
            shape.linear = t, shape.tid[0] = t % n[0], shape.tid[1] = t / n[0] % n[1], shape.tid[2] = t / n[0] / n[1];
            if (!kernel->cooperates) { kernel->run(&shape, parameters); continue; }
            Fiber& fiber = block.fibers[t];
            static_cast<Thread&>(fiber) = shape, fiber.finished = false;
            fiber.stack_low = block.stacks + t * STACK, fiber.stack_high = fiber.stack_low + STACK;
        }
        if (!kernel->cooperates) continue;
        block.alive = threads, block.arrived = block.votes = 0;
        for (uint32_t w = 0; w < 32; w++) block.warps[w] = {0, 0, w == threads / 32 ? ~0u << threads % 32 : 0};
        while (block.alive)
            for (Fiber& fiber : block.fibers) if (!fiber.finished) resume(fiber);
    }
}

struct Module { const Symbol* symbols; int device; };
struct Function { const Symbol* kernel; int device; };

API softgpu_unsupported() { return UNSUPPORTED; }
API cuGetProcAddress_v2(const char* name, void** call, int, uint64_t, int* found) {
    static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!(*call = dlsym(self, (name + std::string("_v2")).c_str())) && !(*call = dlsym(self, name))) *call = (void*)softgpu_unsupported;
    return found && (*found = 0), OK;
}
API cuGetExportTable(void**, void*) { return UNSUPPORTED; }  // NVRTC asks, for its cache
API cuInit(unsigned) { return OK; }
API cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }
API cuGetErrorName(int status, const char** text) {
    *text = status == BAD_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : cudaGetErrorName(status);
    return OK;
}
API cuGetErrorString(int status, const char** text) { return *text = cudaGetErrorString(status), OK; }
API cuCtxGetCurrent(void** context) { return *context = (void*)uintptr_t(16 + device), OK; }
API cuCtxSetCurrent(void* context) { return device = context ? uintptr_t(context) - 16 : 0, OK; }
API cuDeviceGet(int* handle, int index) { return *handle = index, index < devices ? OK : BAD_DEVICE; }
API cuDevicePrimaryCtxRetain(void** context, int index) { return *context = (void*)uintptr_t(16 + index), OK; }
API cuDevicePrimaryCtxRelease(int) { return OK; }
static thread_local std::vector<int> pushed;
API cuCtxPushCurrent(void* context) { return pushed.push_back(device), cuCtxSetCurrent(context); }
API cuCtxPopCurrent(void** context) { return context && cuCtxGetCurrent(context), device = pushed.back(), pushed.pop_back(), OK; }
API cuCtxGetDevice(int* index) { return *index = device, OK; }
API cuStreamGetCtx(void* handle, void** context) { Lock lock(mutex); return *context = (void*)uintptr_t(16 + stream_of(handle)->device), OK; }

// "Linking" hands the PTX on.
API cuLinkCreate_v2(unsigned, void*, void*, std::string** state) { return *state = new std::string, OK; }
API cuLinkAddData_v2(std::string* state, int, char* text, size_t size, const char*, unsigned, void*, void*) {
    return state->append(text, strnlen(text, size)), OK;
}
API cuLinkComplete(std::string* state, void** image, size_t* size) { return *image = state->data(), *size = state->size() + 1, OK; }
API cuLinkDestroy(std::string* state) { return delete state, OK; }

API cuModuleLoadData(Module** module, const char* ptx) {
    std::string stem = getenv("SOFTGPU_KERNELS") + ("/" + std::to_string(std::hash<std::string_view>()(ptx)));
    if (access((stem + ".so").c_str(), R_OK)) {
        std::string source = stem + "." + std::to_string(gettid()) + ".ptx", target = stem + ".so";
        std::ofstream(source) << ptx;
        char* arguments[] = {getenv("SOFTGPU_PYTHON"), (char*)"-IS", getenv("SOFTGPU_TRANSLATOR"), source.data(), target.data(), nullptr};
        pid_t child;
        if (!posix_spawn(&child, arguments[0], nullptr, nullptr, arguments, environ))
            while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {}
    }
    void* library = dlopen((stem + ".so").c_str(), RTLD_NOW);
    if (!library) return BAD_PTX;
    *module = new Module{(const Symbol*)dlsym(library, "symbols"), device};
    for (auto symbol = (*module)->symbols; symbol->name; symbol++)
        if (!symbol->run) map_host(symbol->address, symbol->bytes);
    Lock lock(mutex);  // as on a real device, loading waits for every stream
    return wait_for(lock, everything(false), false);
}
API cuModuleUnload(Module*) { return OK; }
static const Symbol* find(Module* module, const char* name) {
    for (auto symbol = module->symbols; symbol->name; symbol++) if (!strcmp(symbol->name, name)) return symbol;
    return nullptr;
}
API cuModuleGetFunction(Function** function, Module* module, const char* name) {
    return find(module, name) ? (*function = new Function{find(module, name), module->device}, OK) : NOT_FOUND;
}
API cuModuleGetGlobal_v2(void** address, size_t* bytes, Module* module, const char* name) {
    auto symbol = find(module, name);
    return symbol ? (*address = symbol->address, *bytes = symbol->bytes, OK) : NOT_FOUND;
}
API cuFuncGetAttribute(int* value, int attribute, Function* f) { return *value = attribute == 0 ? 1024 : attribute == 1 ? f->kernel->bytes : 0, OK; }
API cuFuncSetAttribute(Function*, int, int) { return OK; }
API cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function*, int, size_t) { return *blocks = 2, OK; }
API cuOccupancyMaxPotentialBlockSize(int* grid, int* threads, Function*, void*, size_t, int) { return *grid = 4, *threads = 256, OK; }

API cuLaunchKernel(Function* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void* handle, void** arguments, void**) {
    cost(2.6);
    const Symbol* kernel = function->kernel;
    if (!gx || !gy || !gz || gx >> 31 || gy > 65535 || gz > 65535 || bz > 64 || uint64_t(bx) * by * bz - 1 >= 1024) return INVALID;
    if (kernel->bytes + shared > 48 << 10) return INVALID;
    Work work{kernel->name};
    if (timing) {  // a kernel that watches the clock is taken to spin for its first argument, in nanoseconds
        work.run = [] {}, work.seconds = kernel->keeps_time ? 1e-9 * *(int64_t*)arguments[0] : 1.4e-6;
    } else {
        std::vector<std::string> values;
        for (int n = 0; n < kernel->count; n++) values.emplace_back((char*)arguments[n], kernel->sizes[n]), values[n].resize(values[n].size() + 32);
        work.run = [=] {
            std::vector<char*> parameters;
            for (auto& value : values) parameters.push_back(const_cast<char*>(value.data()));
            run_grid(kernel, parameters.data(), {{}, {bx, by, bz}, {}, {gx, gy, gz}, 0, shared});
        };
    }
    Lock lock(mutex);
    Stream* stream = stream_of(handle);
    return stream->device != function->device ? BAD_HANDLE : submit(stream, std::move(work));
}
