/* Starting the driver, and which GPUs it shows. */
#include <stdlib.h>
#include <string.h>

#include "driver.h"

enum { CUDA_UNKNOWN = 999, LOG_LENGTH = 64 };

struct machine *machine;
int client, device_count;
pthread_mutex_t driver_mutex = PTHREAD_MUTEX_INITIALIZER;

static int gpus[GPUS];
static atomic_bool is_ready, is_forked;

static struct call {
    const char *symbol;
    CUstream stream;
} calls[LOG_LENGTH];
static uint64_t calls_logged, calls_read;

CUresult begin_call(const char *symbol) { return is_ready ? injected(machine, symbol, -1) : CUDA_NOT_INITIALIZED; }

void log_call(const char *symbol, CUstream stream) {
    calls[calls_logged++ % LOG_LENGTH] = (struct call){symbol, stream};
}

/* For tests: the oldest call that has not been read, of the last few. Null if there is none. */
EXPORT const char *stand_in_next_call(CUstream *stream) {
    HOLDING(&driver_mutex);
    calls_read = larger(calls_read, minus(calls_logged, LOG_LENGTH));
    if (calls_read == calls_logged)
        return NULL;
    *stream = calls[calls_read % LOG_LENGTH].stream;
    return calls[calls_read++ % LOG_LENGTH].symbol;
}

struct gpu *gpu_of(CUdevice device) { return &machine->gpus[gpus[device]]; }

CUresult locate(const struct cu_location *location, CUdevice *device) {
    *device = location->type == CU_LOCATION_DEVICE ? location->id : HOST;
    REQUIRE(location->type != CU_LOCATION_DEVICE || (*device >= 0 && *device < device_count), CUDA_INVALID_DEVICE);
    return CUDA_SUCCESS;
}

/* An index, or the start of a UUID. -1 for anything else. */
static int gpu_named(const char *name, size_t length, const int present[GPUS], int count) {
    char *end;
    unsigned long number = strtoul(name, &end, 10);
    for (int index = 0; length && index < count; index++) {
        const char *uuid = machine->gpus[present[index]].uuid_text;
        if (end == name + length ? number == (unsigned)index : strncmp(uuid, name, length) == 0)
            return present[index];
    }
    return -1;
}

/* The list ends at the first name that means nothing. */
static void choose_visible(const char *names) {
    int present[GPUS], count = device_count;
    memcpy(present, gpus, sizeof gpus);
    for (device_count = 0; device_count < count; device_count++) {
        size_t length = strcspn(names, ",");
        if ((gpus[device_count] = gpu_named(names, length, present, count)) < 0)
            return;
        names += length + (names[length] == ',');
    }
}

static void after_fork_in_child(void) { is_forked = true, is_ready = false; }

CUresult cuInit(unsigned flags) {
    REQUIRE(!is_forked, CUDA_NOT_INITIALIZED);
    REQUIRE(flags == 0, CUDA_INVALID_VALUE);
    HOLDING(&driver_mutex);
    if (is_ready)
        return CUDA_SUCCESS;
    REQUIRE(machine = find_machine(), CUDA_NO_DEVICE);
    device_count = 0;
    for (int gpu = 0; gpu < machine->gpu_count; gpu++)
        if (is_usable(machine, &machine->gpus[gpu]))
            gpus[device_count++] = gpu;
    if (getenv("CUDA_VISIBLE_DEVICES"))
        choose_visible(getenv("CUDA_VISIBLE_DEVICES"));
    REQUIRE(device_count, CUDA_NO_DEVICE);
    LOCKING(machine);
    REQUIRE((client = join(machine)) >= 0, CUDA_UNKNOWN);
    pthread_atfork(NULL, NULL, after_fork_in_child);
    is_ready = true;
    return CUDA_SUCCESS;
}

#define ENTER_DEVICE()                                                                                                 \
    TRY(begin_call(__func__));                                                                                         \
    REQUIRE_DEVICE(device)

EXPORT CUresult cuDeviceGetCount(int *count) {
    *count = device_count;
    return begin_call(__func__);
}

EXPORT CUresult cuDeviceGet(CUdevice *found, int device) {
    ENTER_DEVICE();
    *found = device;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    ENTER_DEVICE();
    snprintf(name, size, "%s", gpu_of(device)->model);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, int attribute, CUdevice device) {
    ENTER_DEVICE();
    *value = attribute == CU_DEVICE_MULTIPROCESSORS              ? gpu_of(device)->multiprocessors
             : attribute == CU_DEVICE_THREADS_PER_MULTIPROCESSOR ? THREADS_PER_MULTIPROCESSOR
                                                                 : 0;
    return CUDA_SUCCESS;
}

/* For a MIG instance, the older call gives its parent's. */
#define DEFINE_UUID(name, gpu)                                                                                         \
    CUresult name(struct cu_uuid *uuid, CUdevice device) {                                                             \
        ENTER_DEVICE();                                                                                                \
        memcpy(uuid->bytes, (gpu)->uuid, sizeof uuid->bytes);                                                          \
        return CUDA_SUCCESS;                                                                                           \
    }
DEFINE_UUID(cuDeviceGetUuid, &machine->gpus[gpu_of(device)->card])
DEFINE_UUID(cuDeviceGetUuid_v2, gpu_of(device))

#define DEFINE_SIZES(suffix, size)                                                                                     \
    CUresult cuDeviceTotalMem##suffix(size *bytes, CUdevice device) {                                                  \
        ENTER();                                                                                                       \
        REQUIRE_DEVICE(device);                                                                                        \
        *bytes = smaller(gpu_of(device)->usable_bytes, (size)-1);                                                      \
        return CUDA_SUCCESS;                                                                                           \
    }                                                                                                                  \
    CUresult cuMemGetInfo##suffix(size *free_bytes, size *total_bytes) {                                               \
        ENTER();                                                                                                       \
        FIND_CURRENT(context);                                                                                         \
        LOCKING(machine);                                                                                              \
        reap(machine);                                                                                                 \
        const struct gpu *gpu = gpu_of(context->device);                                                               \
        *free_bytes = smaller(gpu->usable_bytes - used_bytes(machine, gpu), (size)-1);                                 \
        *total_bytes = smaller(gpu->usable_bytes, (size)-1);                                                           \
        return CUDA_SUCCESS;                                                                                           \
    }
DEFINE_SIZES(, unsigned)
DEFINE_SIZES(_v2, size_t)
