// cuRAND's host API, which cupy.random.RandomState calls.
#include <utility>

#include "random.h"

using namespace soft;

enum curandStatus {
    CURAND_STATUS_SUCCESS,
    CURAND_STATUS_ALLOCATION_FAILED = 102,
    CURAND_STATUS_LAUNCH_FAILURE = 201
};

struct Generator {
    void *stream, *state;
    uint64_t seed = 0;
    bool restarts = true;  // from the seed, at its next draw
};

template <class T>
static curandStatus generate(Generator* generator, T* out, size_t count, auto draw) {
    std::optional<uint64_t> seed;
    if (std::exchange(generator->restarts, false)) seed = generator->seed;
    bool queued = launch_draws(generator->stream, generator->state, seed, out, count, draw);
    return queued ? CURAND_STATUS_SUCCESS : CURAND_STATUS_LAUNCH_FAILURE;
}

// cuRAND's uniform numbers exclude 0 and include 1.
template <class T>
static T above_zero(Random& random) {
    return 1 - random.uniform<T>();
}

static auto normal(double mean, double deviation) {
    return [=](Random& random) { return mean + deviation * random.normal(); };
}

extern "C" {

curandStatus curandGetVersion(int* version) {
    *version = 10400;
    return CURAND_STATUS_SUCCESS;
}

curandStatus curandCreateGenerator(Generator** made, int) {
    void* state = allocate_state(__func__);
    if (!state) return CURAND_STATUS_ALLOCATION_FAILED;
    *made = new Generator{nullptr, state};
    return CURAND_STATUS_SUCCESS;
}

// The state is kept, since draws may still be queued.
curandStatus curandDestroyGenerator(Generator* generator) {
    delete generator;
    return CURAND_STATUS_SUCCESS;
}

curandStatus curandSetStream(Generator* generator, void* stream) {
    generator->stream = stream;
    return CURAND_STATUS_SUCCESS;
}

curandStatus curandSetPseudoRandomGeneratorSeed(Generator* generator, uint64_t seed) {
    generator->seed = seed;
    generator->restarts = true;
    return CURAND_STATUS_SUCCESS;
}

curandStatus curandSetGeneratorOffset(Generator* generator, uint64_t) {
    generator->restarts = true;
    return CURAND_STATUS_SUCCESS;
}

curandStatus curandGenerate(Generator* generator, uint32_t* out, size_t count) {
    return generate(generator, out, count, &Random::bits);
}
curandStatus curandGenerateUniform(Generator* generator, float* out, size_t count) {
    return generate(generator, out, count, above_zero<float>);
}
curandStatus curandGenerateUniformDouble(Generator* generator, double* out, size_t count) {
    return generate(generator, out, count, above_zero<double>);
}
curandStatus curandGenerateNormal(Generator* generator, float* out, size_t count, float mean,
                                  float deviation) {
    return generate(generator, out, count, normal(mean, deviation));
}
curandStatus curandGenerateNormalDouble(Generator* generator, double* out, size_t count,
                                        double mean, double deviation) {
    return generate(generator, out, count, normal(mean, deviation));
}

}  // extern "C"
