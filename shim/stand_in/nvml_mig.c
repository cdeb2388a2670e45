/* NVML's calls that list MIG instances. A GPU instance's handle is that of its first compute instance. */
#include "nvml.h"

enum { MOST_INSTANCES = 7 };

EXPORT nvmlReturn nvmlDeviceGetMigMode(nvmlDevice device, unsigned *current, unsigned *pending) {
    ENTER(device);
    *current = *pending = (gpu->modes & MIG) != 0;
    return is_instance(machine, gpu) ? NVML_INVALID_ARGUMENT : NVML_SUCCESS;
}

EXPORT nvmlReturn nvmlDeviceGetMaxMigDeviceCount(nvmlDevice device, unsigned *count) {
    ENTER(device);
    *count = MOST_INSTANCES;
    return NVML_SUCCESS;
}

/* The indexes in use have gaps, as they do once an instance has been destroyed. These are the last ones. */
EXPORT nvmlReturn nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice device, unsigned index, nvmlDevice *found) {
    ENTER(device);
    unsigned count = 0;
    EACH_INSTANCE(instance, gpu) count++;
    EACH_INSTANCE(instance, gpu) {
        if (index == MOST_INSTANCES - count--) {
            *found = instance;
            return NVML_SUCCESS;
        }
    }
    return index < MOST_INSTANCES ? NVML_NOT_FOUND : NVML_INVALID_ARGUMENT;
}

EXPORT nvmlReturn nvmlDeviceGetGpuInstanceId(nvmlDevice device, unsigned *id) {
    ENTER(device);
    *id = gpu->gpu_instance;
    return is_instance(machine, gpu) ? NVML_SUCCESS : NVML_NOT_SUPPORTED;
}

EXPORT nvmlReturn nvmlDeviceGetComputeInstanceId(nvmlDevice device, unsigned *id) {
    ENTER(device);
    *id = gpu->compute_instance;
    return is_instance(machine, gpu) ? NVML_SUCCESS : NVML_NOT_SUPPORTED;
}

EXPORT nvmlReturn nvmlDeviceGetGpuInstanceById(nvmlDevice device, unsigned id, void **found) {
    ENTER(device);
    EACH_INSTANCE(instance, gpu) {
        if (instance->gpu_instance == id) {
            *found = instance;
            return NVML_SUCCESS;
        }
    }
    return gpu->modes & MIG ? NVML_NOT_FOUND : NVML_NOT_SUPPORTED;
}

struct nvml_gpu_instance {
    nvmlDevice parent;
    unsigned id, profile, start, size;
};

EXPORT nvmlReturn nvmlGpuInstanceGetInfo(void *instance, struct nvml_gpu_instance *info) {
    ENTER(instance);
    *info = (struct nvml_gpu_instance){&machine->gpus[gpu->card], gpu->gpu_instance, 0, gpu->start, gpu->size};
    return NVML_SUCCESS;
}
