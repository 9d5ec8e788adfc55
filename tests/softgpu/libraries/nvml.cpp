// NVML, with which cuda.core counts devices.
#include "../device/device.h"

enum nvmlReturn { NVML_SUCCESS };

extern "C" nvmlReturn nvmlInit_v2() { return NVML_SUCCESS; }

extern "C" nvmlReturn nvmlDeviceGetCount_v2(unsigned* count) {
    *count = soft::devices;
    return NVML_SUCCESS;
}
