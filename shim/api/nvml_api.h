/* The part of NVML's ABI that the shim touches. */
#pragma once

#include <stdint.h>

typedef int nvmlReturn;
typedef void *nvmlDevice;

enum {
    NVML_SUCCESS = 0,
    NVML_UNINITIALIZED = 1,
    NVML_INVALID_ARGUMENT = 2,
    NVML_NOT_SUPPORTED = 3,
    NVML_NOT_FOUND = 6,
    NVML_INSUFFICIENT_SIZE = 7,
    NVML_DRIVER_NOT_LOADED = 9,
    NVML_TIMEOUT = 10,
    NVML_GPU_IS_LOST = 15,
    NVML_VERSION_MISMATCH = 25,
};

enum { NVML_UUID_SIZE = 96, NVML_MEMORY_V2 = 0x02000028 };

struct nvml_memory {
    uint64_t total, free, used;
};

struct nvml_memory_v2 {
    unsigned version;
    uint64_t total, reserved, free, used;
};

#pragma GCC visibility push(default)

nvmlReturn nvmlDeviceGetUUID(nvmlDevice device, char *uuid, unsigned size);
nvmlReturn nvmlDeviceGetMemoryInfo(nvmlDevice device, struct nvml_memory *memory);
nvmlReturn nvmlDeviceGetMemoryInfo_v2(nvmlDevice device, struct nvml_memory_v2 *memory);

#pragma GCC visibility pop
