// The driver's calls that load and launch kernels. A module is PTX, translated to a library.
#include <cuda.h>
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <string>

#include "../device/grid.h"
#include "../device/memory.h"
#include "calls.h"

using namespace soft;

constexpr double EMPTY_KERNEL_SECONDS = 1.4e-6;

struct CUlinkState_st {
    std::string ptx;
};
struct CUmod_st {
    const Symbol* symbols;
    int device;
};
struct CUfunc_st {
    const Symbol* kernel;
    int device;
};

// Linking only hands the PTX on.
CUresult cuLinkCreate(unsigned, CUjit_option*, void**, CUlinkState* state) {
    ENTER(DRIVER);
    *state = new CUlinkState_st;
    return CUDA_SUCCESS;
}

CUresult cuLinkAddData(CUlinkState state, CUjitInputType, void* data, size_t size, const char*,
                       unsigned, CUjit_option*, void**) {
    state->ptx.append((char*)data, strnlen((char*)data, size));
    return CUDA_SUCCESS;
}

CUresult cuLinkComplete(CUlinkState state, void** image, size_t* size) {
    *image = state->ptx.data();
    *size = state->ptx.size() + 1;
    return CUDA_SUCCESS;
}

CUresult cuLinkDestroy(CUlinkState state) {
    delete state;
    return CUDA_SUCCESS;
}

static void run_translator(std::string_view ptx, const std::string& library) {
    std::string source = library + "." + std::to_string(gettid()) + ".ptx";
    FILE* file = fopen(source.c_str(), "w");
    if (!file) return;
    fwrite(ptx.data(), 1, ptx.size(), file);
    fclose(file);
    const char* command[] = {
        getenv("SOFTGPU_PYTHON"), "-ES",           getenv("SOFTGPU_TRANSLATOR"),
        source.c_str(),           library.c_str(), nullptr};
    pid_t child;
    if (posix_spawn(&child, command[0], nullptr, nullptr, (char**)command, environ)) return;
    while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
    }
}

static const Symbol* load_symbols(std::string_view ptx) {
    std::string name = std::to_string(std::hash<std::string_view>()(ptx));
    std::string path = getenv("SOFTGPU_KERNELS") + ("/" + name + ".so");
    if (access(path.c_str(), R_OK)) run_translator(ptx, path);
    void* library = dlopen(path.c_str(), RTLD_NOW);
    return library ? (const Symbol*)dlsym(library, "symbols") : nullptr;
}

CUresult cuModuleLoadData(CUmodule* module, const void* ptx) {
    ENTER(DRIVER);
    progress.wait(lock, [] { return !loading_holds; });
    lock.unlock();
    const Symbol* symbols = load_symbols((const char*)ptx);
    if (!symbols) return CUDA_ERROR_INVALID_PTX;
    for (auto symbol = symbols; symbol->name; symbol++)
        if (!symbol->run) pin(symbol->address, symbol->bytes);
    *module = new CUmod_st{symbols, device};
    lock.lock();
    return CUresult(stall_for_all_streams(lock));
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

static const Symbol* find_symbol(CUmodule module, const char* name) {
    for (auto symbol = module->symbols; symbol->name; symbol++)
        if (!strcmp(symbol->name, name)) return symbol;
    return nullptr;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    const Symbol* symbol = find_symbol(module, name);
    if (!symbol) return CUDA_ERROR_NOT_FOUND;
    *function = new CUfunc_st{symbol, module->device};
    return CUDA_SUCCESS;
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* bytes, CUmodule module, const char* name) {
    const Symbol* symbol = find_symbol(module, name);
    if (!symbol) return CUDA_ERROR_NOT_FOUND;
    if (address) *address = CUdeviceptr(symbol->address);
    if (bytes) *bytes = symbol->bytes;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = MOST_THREADS;
    else if (attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) *value = function->kernel->bytes;
    else *value = 0;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
    *blocks = 2;
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxPotentialBlockSize(int* blocks, int* threads, CUfunction, CUoccupancyB2DSize,
                                          size_t, int) {
    *blocks = 4;
    *threads = 256;
    return CUDA_SUCCESS;
}

static bool fits_the_device(const Symbol* kernel, const Thread& shape) {
    for (int axis = 0; axis < 3; axis++) {
        int most_blocks, most_threads;
        cudaDeviceGetAttribute(&most_blocks, cudaDeviceAttr(cudaDevAttrMaxGridDimX + axis), 0);
        cudaDeviceGetAttribute(&most_threads, cudaDeviceAttr(cudaDevAttrMaxBlockDimX + axis), 0);
        if (!shape.nctaid[axis] || shape.nctaid[axis] > unsigned(most_blocks)) return false;
        if (!shape.ntid[axis] || shape.ntid[axis] > unsigned(most_threads)) return false;
    }
    return shape.ntid[0] * shape.ntid[1] * shape.ntid[2] <= MOST_THREADS &&
           size_t(kernel->bytes) + shape.dynamic_bytes <= MOST_SHARED_BYTES;
}

static Work work_of(const Symbol* kernel, const Thread& shape, void** arguments) {
    // In timing mode, a kernel that watches the clock spins for its first argument's nanoseconds.
    if (timing && kernel->keeps_time) return {kernel->name, [] {}, 1e-9 * *(int64_t*)arguments[0]};
    if (timing) return {kernel->name, [] {}, EMPTY_KERNEL_SECONDS};

    std::vector<std::vector<char>> values;
    for (int n = 0; n < kernel->count; n++)
        values.emplace_back((char*)arguments[n], (char*)arguments[n] + kernel->sizes[n]);
    auto run = [kernel, shape, values = std::move(values)]() mutable {
        std::vector<char*> parameters;
        for (auto& value : values) parameters.push_back(value.data());
        run_grid(kernel, parameters.data(), shape);
    };
    return {kernel->name, std::move(run)};
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream handle, void** arguments, void**) {
    cost(2.6);
    ENTER(DRIVER);
    Thread shape{.ntid = {block_x, block_y, block_z},
                 .nctaid = {grid_x, grid_y, grid_z},
                 .dynamic_bytes = shared_bytes};
    if (!fits_the_device(function->kernel, shape)) return CUDA_ERROR_INVALID_VALUE;
    Stream* stream = stream_for_work(handle);
    if (stream->device != function->device) return CUDA_ERROR_INVALID_HANDLE;
    return CUresult(submit(stream, work_of(function->kernel, shape, arguments)));
}
