/* What the files of the stand-in NVML share. A device's handle is its GPU in the machine. */
#pragma once

#include "../api/nvml_api.h"
#include "machine.h"

extern struct machine *machine;

nvmlReturn check(const struct gpu *gpu, const char *symbol);

#define ENTER(device)                                                                                                  \
    struct gpu *gpu = device;                                                                                          \
    nvmlReturn failure = check(gpu, __func__);                                                                         \
    if (failure)                                                                                                       \
        return failure;                                                                                                \
    LOCKING(machine)

/* Over the instances of a card that the container has. */
#define EACH_INSTANCE(instance, parent)                                                                                \
    for (struct gpu *instance = machine->gpus; instance < machine->gpus + machine->gpu_count; instance++)              \
        if (instance != (parent) && &machine->gpus[instance->card] == (parent) && is_usable(machine, instance))
