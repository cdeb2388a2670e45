/* Stream-ordered allocation. A pool keeps what is freed, until it is trimmed or the program synchronises. */
#include "driver.h"

static struct object *defaults[1 + GPUS], *chosen[GPUS]; /* the first default is the host's */

#define FIND_POOL(name, handle)                                                                                        \
    FIND(name, POOL, handle);                                                                                          \
    REQUIRE(!name->pool.is_destroyed, CUDA_INVALID_VALUE)

static void trim(struct object *pool, uint64_t keep) {
    resize(pool, smaller(pool->bytes, round_up(larger(pool->pool.live, keep), RESERVE_STEP)));
}

void release_idle_pools(void) {
    EACH(pool, POOL) { trim(pool, pool->pool.threshold); }
}

void return_to_pool(struct object *pool, uint64_t bytes) {
    pool->pool.live -= bytes;
    if (pool->pool.is_destroyed && pool->pool.live == 0)
        destroy(pool);
}

static CUresult get_pool(CUpool *handle, CUdevice device, bool is_current) {
    if (!defaults[1 + device])
        TRY(create(POOL, device, 0, &defaults[1 + device]));
    *handle = handle_of(is_current && device != HOST && chosen[device] ? chosen[device] : defaults[1 + device]);
    return CUDA_SUCCESS;
}

#define DEFINE_GET(of_device, of_location, is_current)                                                                 \
    CUresult of_device(CUpool *handle, CUdevice device) {                                                              \
        ENTER();                                                                                                       \
        REQUIRE_DEVICE(device);                                                                                        \
        return get_pool(handle, device, is_current);                                                                   \
    }                                                                                                                  \
    CUresult of_location(CUpool *handle, struct cu_location *location, int type UNUSED) {                              \
        ENTER();                                                                                                       \
        CUdevice device;                                                                                               \
        TRY(locate(location, &device));                                                                                \
        return get_pool(handle, device, is_current);                                                                   \
    }
DEFINE_GET(cuDeviceGetMemPool, cuMemGetMemPool, true)
DEFINE_GET(cuDeviceGetDefaultMemPool, cuMemGetDefaultMemPool, false)

EXPORT CUresult cuDeviceSetMemPool(CUdevice device, CUpool handle) {
    ENTER();
    FIND_POOL(pool, handle);
    REQUIRE(device != HOST && pool->device == device, CUDA_INVALID_VALUE);
    chosen[device] = pool;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUpool *handle, const struct cu_placement *placement) {
    ENTER();
    CUdevice device;
    struct object *pool;
    REQUIRE(placement, CUDA_INVALID_VALUE);
    TRY(locate(&placement->location, &device));
    TRY(create(POOL, device, 0, &pool));
    *handle = handle_of(pool);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUpool handle) {
    ENTER();
    FIND_POOL(pool, handle);
    REQUIRE(pool != defaults[1 + pool->device], CUDA_INVALID_VALUE);
    if (pool->device != HOST && chosen[pool->device] == pool)
        chosen[pool->device] = NULL;
    pool->pool.is_destroyed = true;
    return_to_pool(pool, 0);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUpool handle, size_t keep) {
    ENTER();
    FIND_POOL(pool, handle);
    TRY(forbid_during_capture());
    trim(pool, keep);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUpool handle, int attribute, void *value) {
    ENTER();
    FIND_POOL(pool, handle);
    REQUIRE(attribute == CU_POOL_RESERVED, CUDA_INVALID_VALUE);
    TRY(forbid_during_capture());
    *(uint64_t *)value = pool->bytes;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemPoolSetAttribute(CUpool handle, int attribute, const uint64_t *value) {
    ENTER();
    FIND_POOL(pool, handle);
    REQUIRE(attribute == CU_POOL_RELEASE_THRESHOLD, CUDA_INVALID_VALUE);
    pool->pool.threshold = *value;
    return CUDA_SUCCESS;
}

/* With no `handle`, from the current pool of the stream's device. */
static CUresult allocate(CUdeviceptr *pointer, uint64_t bytes, CUpool handle, CUstream stream) {
    struct object *context, *object, *graph = captured_graph(stream);
    TRY(context_of_stream(stream, &context));
    if (!handle)
        TRY(get_pool(&handle, context->device, true));
    FIND_POOL(pool, handle);
    *pointer = 0;
    if (bytes == 0)
        return CUDA_SUCCESS;
    if (graph) {
        TRY(add_node(graph, CU_NODE_ALLOCATION, pool->device, bytes, &object));
    } else {
        TRY(resize(pool, larger(pool->bytes, round_up(plus(pool->pool.live, bytes), RESERVE_STEP))));
        TRY(create(POINTER, HOST, 0, &object));
        object->pooled.pool = pool;
        pool->pool.live += object->pooled.bytes = bytes;
    }
    *pointer = address_of(object);
    return CUDA_SUCCESS;
}

#define DEFINE_ASYNC(suffix)                                                                                           \
    CUresult cuMemAllocAsync##suffix(CUdeviceptr *pointer, size_t bytes, CUstream stream) {                            \
        ENTER_ON(stream);                                                                                              \
        return allocate(pointer, bytes, NULL, stream);                                                                 \
    }                                                                                                                  \
    CUresult cuMemAllocFromPoolAsync##suffix(CUdeviceptr *pointer, size_t bytes, CUpool pool, CUstream stream) {       \
        ENTER_ON(stream);                                                                                              \
        return pool ? allocate(pointer, bytes, pool, stream) : CUDA_INVALID_VALUE;                                     \
    }                                                                                                                  \
    CUresult cuMemFreeAsync##suffix(CUdeviceptr pointer, CUstream stream) {                                            \
        ENTER_ON(stream);                                                                                              \
        return find(NODE, pointer) ? CUDA_SUCCESS : free_pointer(pointer);                                             \
    }
DEFINE_ASYNC()
DEFINE_ASYNC(_ptsz)
