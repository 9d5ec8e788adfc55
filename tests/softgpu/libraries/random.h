// Random numbers whose state is on the device, so that draws which overlap race.
// They are not the numbers that cuRAND gives for the same seed.
#pragma once
#include <numbers>
#include <optional>

#include "library.h"

namespace soft {

// The SplitMix64 generator.
struct Random {
    uint64_t state;

    uint64_t bits() {
        uint64_t z = state += 0x9e3779b97f4a7c15;
        z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
        z = (z ^ z >> 27) * 0x94d049bb133111eb;
        return z ^ z >> 31;
    }

    // From 0, and below 1.
    template <class T = double>
    T uniform() {
        constexpr int digits = std::numeric_limits<T>::digits;
        return T(bits() >> (64 - digits)) / T(1ull << digits);
    }

    double exponential() { return -std::log(1 - uniform()); }

    double normal() {
        double radius = std::sqrt(2 * exponential());
        return radius * std::cos(2 * std::numbers::pi * uniform());
    }
};

// Queues `count` draws, which start from `seed` if there is one and else from the state.
template <class T>
bool launch_draws(void* stream, void* state, std::optional<uint64_t> seed, T* out, size_t count,
                  auto draw) {
    return launch(stream, "curand", [=] {
        Random random{seed ? *seed : load<uint64_t>(state, 0)};
        for (size_t n = 0; n < count; n++) store<T>(out, n, std::invoke(draw, random));
        store(state, 0, random.state);
    });
}

}  // namespace soft
