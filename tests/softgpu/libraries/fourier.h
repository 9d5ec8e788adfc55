// The discrete Fourier transform, in place. `sign` is that of the exponent.
#pragma once
#include <bit>
#include <complex>
#include <numbers>
#include <vector>

namespace soft {

using Signal = std::vector<std::complex<double>>;

// Stockham's algorithm, for a length that is a power of two.
inline void transform_power_of_two(Signal& x, int sign) {
    size_t n = x.size();
    Signal y(n);
    for (size_t done = 1; done < n; done *= 2) {
        size_t rest = n / done / 2;
        for (size_t k = 0; k < done; k++) {
            auto turn = std::polar(1.0, sign * std::numbers::pi * k / done);
            for (size_t j = 0; j < rest; j++) {
                auto even = x[2 * k * rest + j], odd = turn * x[(2 * k + 1) * rest + j];
                y[k * rest + j] = even + odd;
                y[k * rest + j + n / 2] = even - odd;
            }
        }
        x.swap(y);
    }
}

// Bluestein's algorithm turns any other length into a convolution of such a length.
inline void transform(Signal& x, int sign) {
    size_t n = x.size(), m = std::bit_ceil(2 * n);
    if (std::has_single_bit(n)) return transform_power_of_two(x, sign);
    Signal chirp(n), a(m), b(m);
    for (size_t k = 0; k < n; k++) {
        chirp[k] = std::polar(1.0, sign * std::numbers::pi * (k * k % (2 * n)) / n);
        a[k] = x[k] * chirp[k];
        b[k] = b[(m - k) % m] = std::conj(chirp[k]);
    }
    transform_power_of_two(a, -1);
    transform_power_of_two(b, -1);
    for (size_t k = 0; k < m; k++) a[k] *= b[k];
    transform_power_of_two(a, 1);
    for (size_t k = 0; k < n; k++) x[k] = a[k] * chirp[k] / double(m);
}

// Along every axis of an array in C's order.
inline void transform(Signal& x, const std::vector<size_t>& shape, int sign) {
    size_t step = x.size();
    for (size_t length : shape) {
        step /= length;
        Signal line(length);
        for (size_t first = 0; first < x.size(); first++) {
            if (first / step % length) continue;
            for (size_t k = 0; k < length; k++) line[k] = x[first + k * step];
            transform(line, sign);
            for (size_t k = 0; k < length; k++) x[first + k * step] = line[k];
        }
    }
}

}  // namespace soft
