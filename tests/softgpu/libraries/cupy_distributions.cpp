// The commonest draws of cupy.random.Generator. CuPy ships them as machine code, so these take
// the place of the functions of the same names in its cupy_distributions.cu.
#include "random.h"

using namespace soft;

template <class T>
static void fill_with(long state, long out, long count, long stream, auto draw) {
    launch_draws((void*)stream, (void*)state, {}, (T*)out, count, draw);
}

static auto at_most(uint64_t most, uint64_t mask) {
    return [=](Random& random) {
        for (;;)
            if (uint64_t value = random.bits() & mask; value <= most) return value;
    };
}

void init_curand_generator(int, long state, uint64_t seed, long, long stream) {
    launch((void*)stream, "curand", [=] { store((void*)state, 0, seed); });
}

void raw(int, long state, long, long out, long count, long stream) {
    fill_with<uint32_t>(state, out, count, stream, &Random::bits);
}
void random_uniform(int, long state, long, long out, long count, long stream) {
    fill_with<double>(state, out, count, stream, &Random::uniform<double>);
}
void random_uniform_float(int, long state, long, long out, long count, long stream) {
    fill_with<float>(state, out, count, stream, &Random::uniform<float>);
}
void standard_normal(int, long state, long, long out, long count, long stream) {
    fill_with<double>(state, out, count, stream, &Random::normal);
}
void standard_normal_float(int, long state, long, long out, long count, long stream) {
    fill_with<float>(state, out, count, stream, &Random::normal);
}
void exponential(int, long state, long, long out, long count, long stream) {
    fill_with<double>(state, out, count, stream, &Random::exponential);
}
void interval_32(int, long state, long, long out, long count, long stream, uint32_t most,
                 uint32_t mask) {
    fill_with<uint32_t>(state, out, count, stream, at_most(most, mask));
}
void interval_64(int, long state, long, long out, long count, long stream, uint64_t most,
                 uint64_t mask) {
    fill_with<uint64_t>(state, out, count, stream, at_most(most, mask));
}
