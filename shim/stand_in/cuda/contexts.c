/* Contexts, and each thread's stack of them. */
#include "driver.h"

enum { DEEPEST = 16 };

static __thread CUcontext stack[DEEPEST];
static __thread int depth;

static struct primary {
    struct object *context;
    unsigned references;
} primaries[GPUS];

CUcontext current_context(void) { return depth ? stack[depth - 1] : NULL; }

static CUresult push(CUcontext context) {
    REQUIRE(depth < DEEPEST, CUDA_INVALID_VALUE);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

static CUresult begin_context(CUdevice device, struct object **context) {
    REQUIRE_DEVICE(device);
    struct gpu *gpu = gpu_of(device);
    uint64_t threads = (uint64_t)gpu->multiprocessors * THREADS_PER_MULTIPROCESSOR;
    TRY(create(CONTEXT, device, threads * CONTEXT_BYTES_PER_THREAD, context));
    (*context)->references = 1;
    gpu->shares[client].contexts++;
    return CUDA_SUCCESS;
}

static void end_context(struct object *context) {
    for (struct object *object = objects; object < objects_end; object++)
        if (object->context == context)
            destroy(object);
    gpu_of(context->device)->shares[client].contexts--;
    destroy(context);
}

#define DEFINE_CREATE(name, ...)                                                                                       \
    CUresult name(CUcontext *handle, __VA_ARGS__ UNUSED, CUdevice device) {                                            \
        ENTER();                                                                                                       \
        struct object *context;                                                                                        \
        TRY(begin_context(device, &context));                                                                          \
        return push(*handle = handle_of(context));                                                                     \
    }
DEFINE_CREATE(cuCtxCreate, unsigned flags)
DEFINE_CREATE(cuCtxCreate_v2, unsigned flags)
DEFINE_CREATE(cuCtxCreate_v3, void *affinities UNUSED, int count UNUSED, unsigned flags)
DEFINE_CREATE(cuCtxCreate_v4, void *options UNUSED, unsigned flags)

#define DEFINE_DESTROY(name, is_last)                                                                                  \
    CUresult name(CUcontext handle) {                                                                                  \
        ENTER();                                                                                                       \
        FIND(context, CONTEXT, handle);                                                                                \
        REQUIRE(context != primaries[context->device].context, CUDA_INVALID_CONTEXT);                                  \
        if (is_last) {                                                                                                 \
            depth -= current_context() == handle;                                                                      \
            end_context(context);                                                                                      \
        }                                                                                                              \
        return CUDA_SUCCESS;                                                                                           \
    }
DEFINE_DESTROY(cuCtxDestroy, true)
DEFINE_DESTROY(cuCtxDestroy_v2, true)
DEFINE_DESTROY(cuCtxDetach, --context->references == 0)

EXPORT CUresult cuCtxAttach(CUcontext *handle, unsigned flags UNUSED) {
    ENTER();
    FIND_CURRENT(context);
    context->references++;
    *handle = handle_of(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *handle) {
    *handle = current_context();
    return begin_call(__func__);
}

CUresult cuCtxGetDevice(CUdevice *device) {
    TRY(begin_call(__func__));
    FIND_CURRENT(context);
    *device = context->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext handle) {
    TRY(begin_call(__func__));
    REQUIRE(!handle || find(CONTEXT, (uint64_t)handle), CUDA_INVALID_CONTEXT);
    depth -= depth > 0;
    return handle ? push(handle) : CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext handle) {
    TRY(begin_call(__func__));
    FIND(context, CONTEXT, handle);
    return push(handle);
}

CUresult cuCtxPopCurrent_v2(CUcontext *handle) {
    TRY(begin_call(__func__));
    REQUIRE(depth, CUDA_INVALID_CONTEXT);
    depth--;
    if (handle)
        *handle = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *handle, CUdevice device) {
    ENTER();
    REQUIRE_DEVICE(device);
    if (!primaries[device].context)
        TRY(begin_context(device, &primaries[device].context));
    primaries[device].references++;
    *handle = handle_of(primaries[device].context);
    return CUDA_SUCCESS;
}

/* A reset keeps the count of references. */
static CUresult let_go(CUdevice device, bool is_reset) {
    REQUIRE_DEVICE(device);
    struct primary *primary = &primaries[device];
    REQUIRE(is_reset || primary->references, CUDA_INVALID_CONTEXT);
    if ((is_reset || --primary->references == 0) && primary->context) {
        end_context(primary->context);
        primary->context = NULL;
    }
    return CUDA_SUCCESS;
}

#define DEFINE_LET_GO(name, is_reset)                                                                                  \
    CUresult name(CUdevice device) {                                                                                   \
        ENTER();                                                                                                       \
        return let_go(device, is_reset);                                                                               \
    }
DEFINE_LET_GO(cuDevicePrimaryCtxRelease, false)
DEFINE_LET_GO(cuDevicePrimaryCtxRelease_v2, false)
DEFINE_LET_GO(cuDevicePrimaryCtxReset, true)
DEFINE_LET_GO(cuDevicePrimaryCtxReset_v2, true)

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    ENTER();
    REQUIRE_DEVICE(device);
    *flags = 0;
    *active = primaries[device].context != NULL;
    return CUDA_SUCCESS;
}
