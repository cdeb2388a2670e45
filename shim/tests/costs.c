/* Times calls to the driver, for bench/shim.py. Prints a line for each: its name, and the least nanoseconds that it
 * took in any round, since other work on the machine can only add to a time. */
#include <stdlib.h>

#include "../api/common.h"
#include "../api/cuda_api.h"

CUresult cuStreamCreate(CUstream *stream, unsigned flags);

enum { ROUNDS = 40, LIVE = 10000 };

static CUstream stream;
static CUdeviceptr live[LIVE];

static void check(CUresult result) {
    if (result != CUDA_SUCCESS)
        fprintf(stderr, "a call returned error %d\n", result), exit(1);
}

static void launch(void) { check(cuLaunchKernel(&stream, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL)); }

static int live_count;

/* One chosen at random, so no end of a list and no cache line is favoured. */
static void replace(void) {
    static unsigned seed;
    CUdeviceptr *pointer = &live[rand_r(&seed) % live_count];
    check(cuMemFree_v2(*pointer));
    check(cuMemAlloc_v2(pointer, 4096));
}

static void grow_to(int count) {
    while (live_count < count)
        check(cuMemAlloc_v2(&live[live_count++], 4096));
}

static void measure(const char *name, void action(void), int calls) {
    uint64_t least = UINT64_MAX;
    for (int round = 0; round < ROUNDS; round++) {
        uint64_t began = now();
        for (int turn = 0; turn < calls; turn++)
            action();
        least = smaller(least, now() - began);
    }
    printf("%s %.1f\n", name, (double)least / calls);
}

int main(void) {
    CUcontext context;
    uint64_t began = now();
    check(cuInit(0));
    check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxSetCurrent(context));
    printf("start %.1f\n", (double)(now() - began));
    measure("launch", launch, 20000);
    check(cuStreamCreate(&stream, 0));
    measure("stream_launch", launch, 20000);
    grow_to(1);
    measure("pair_of_few", replace, 2000);
    grow_to(LIVE);
    measure("pair_of_many", replace, 2000);
}
