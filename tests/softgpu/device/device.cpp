#include "device.h"

#include <chrono>
#include <cstdlib>

namespace soft {

double setting(const char* variable, double otherwise) {
    const char* text = getenv(variable);
    return text && *text ? atof(text) : otherwise;
}

double now() {
    auto time = std::chrono::steady_clock::now().time_since_epoch();
    return std::chrono::duration<double>(time).count();
}

void cost(double microseconds) {
    if (!timing) return;
    double end = now() + 1e-6 * microseconds;
    while (now() < end) {
    }
}

}  // namespace soft
