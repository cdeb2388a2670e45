/* Streams, their capture, events and waiting. Only a stream that the program created can be captured. */
#include "driver.h"

enum { CAPTURE_GLOBAL = 0, CAPTURE_ACTIVE = 1, CAPTURE_RUINED = 2, QUEUE_DEPTH = 1024 };

static __thread int capture_mode;
static int captures;

CUresult context_of_stream(CUstream stream, struct object **context) {
    if (stream <= CU_STREAM_PER_THREAD)
        return (*context = find(CONTEXT, (uint64_t)current_context())) ? CUDA_SUCCESS : CUDA_INVALID_CONTEXT;
    FIND(object, STREAM, stream);
    *context = object->context;
    return CUDA_SUCCESS;
}

static bool is_green(CUstream stream) {
    struct object *object = find(STREAM, (uint64_t)stream);
    return object && object->is_green;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *handle) {
    struct object *context;
    TRY(begin_call(__func__));
    TRY(context_of_stream(stream, &context));
    REQUIRE(!is_green(stream), CUDA_NOT_SUPPORTED);
    *handle = handle_of(context);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext *handle, void **green) {
    struct object *context;
    TRY(begin_call(__func__));
    TRY(context_of_stream(stream, &context));
    *handle = handle_of(context);
    *green = is_green(stream) ? *handle : NULL;
    return CUDA_SUCCESS;
}

/* A green context is a part of the primary one, and here it is that one. */
EXPORT CUresult cuGreenCtxCreate(void **green, void *resources UNUSED, CUdevice device, unsigned flags UNUSED) {
    return cuDevicePrimaryCtxRetain(green, device);
}

EXPORT CUresult cuGreenCtxStreamCreate(CUstream *handle, void *green, unsigned flags UNUSED, int priority UNUSED) {
    ENTER();
    struct object *stream;
    FIND(context, CONTEXT, green);
    TRY(create(STREAM, context->device, 0, &stream));
    stream->context = context;
    stream->is_green = true;
    *handle = handle_of(stream);
    return CUDA_SUCCESS;
}

#define DEFINE_LIFE(create_name, destroy_name, kind)                                                                   \
    EXPORT CUresult create_name(void **handle, unsigned flags UNUSED) {                                                \
        ENTER();                                                                                                       \
        struct object *object;                                                                                         \
        TRY(create_in_context(kind, 0, &object));                                                                      \
        *handle = handle_of(object);                                                                                   \
        return CUDA_SUCCESS;                                                                                           \
    }                                                                                                                  \
    EXPORT CUresult destroy_name(void *handle) {                                                                       \
        ENTER();                                                                                                       \
        FIND(object, kind, handle);                                                                                    \
        destroy(object);                                                                                               \
        return CUDA_SUCCESS;                                                                                           \
    }
DEFINE_LIFE(cuStreamCreate, cuStreamDestroy_v2, STREAM)
DEFINE_LIFE(cuEventCreate, cuEventDestroy_v2, EVENT)

struct object *captured_graph(CUstream stream) {
    struct object *object = find(STREAM, (uint64_t)stream);
    return object ? object->capture.graph : NULL;
}

CUresult forbid_during_capture(void) {
    CUresult result = CUDA_SUCCESS;
    if (captures && capture_mode != CU_CAPTURE_RELAXED)
        EACH(stream, STREAM) {
            if (stream->capture.graph && stream->capture.is_global)
                stream->capture.is_ruined = true, result = CUDA_CAPTURE_UNSUPPORTED;
        }
    return result;
}

CUresult cuThreadExchangeStreamCaptureMode(int *mode) {
    int before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamBeginCapture_v2(CUstream handle, int mode) {
    ENTER_ON(handle);
    FIND(stream, STREAM, handle);
    REQUIRE(!stream->capture.graph, CUDA_INVALID_VALUE);
    TRY(create(GRAPH, HOST, 0, &stream->capture.graph));
    stream->capture.is_global = mode == CAPTURE_GLOBAL;
    stream->capture.is_ruined = false;
    captures++;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
    ENTER_ON(handle);
    FIND(stream, STREAM, handle);
    REQUIRE(stream->capture.graph, CUDA_INVALID_VALUE);
    *graph = stream->capture.is_ruined ? NULL : handle_of(stream->capture.graph);
    stream->capture.graph = NULL;
    captures--;
    return *graph ? CUDA_SUCCESS : CUDA_CAPTURE_INVALIDATED;
}

CUresult cuStreamIsCapturing(CUstream handle, int *status) {
    TRY(begin_call(__func__));
    struct object *stream = find(STREAM, (uint64_t)handle);
    *status = !stream || !stream->capture.graph ? 0 : stream->capture.is_ruined ? CAPTURE_RUINED : CAPTURE_ACTIVE;
    return CUDA_SUCCESS;
}

static uint64_t time_to(CUdevice device, uint64_t mark) {
    LOCKING(machine);
    run_kernels(machine, gpu_of(device));
    return minus(mark, gpu_of(device)->shares[client].done);
}

/* Lets the process's other threads in meanwhile. */
static void wait_for(CUdevice device, uint64_t mark) {
    for (uint64_t left; (left = time_to(device, mark));) {
        pthread_mutex_unlock(&driver_mutex);
        nap(left);
        pthread_mutex_lock(&driver_mutex);
    }
}

static uint64_t submitted(CUdevice device) { return gpu_of(device)->shares[client].submitted; }

CUresult submit(CUdevice device, uint64_t nanoseconds) {
    if (nanoseconds) {
        wait_for(device, minus(submitted(device), times(nanoseconds, QUEUE_DEPTH)));
        LOCKING(machine);
        gpu_of(device)->shares[client].submitted += nanoseconds;
    }
    return CUDA_SUCCESS;
}

static CUresult synchronize(CUdevice device, uint64_t mark) {
    wait_for(device, mark);
    release_idle_pools();
    return CUDA_SUCCESS;
}

EXPORT CUresult cuEventRecord(CUevent handle, CUstream stream) {
    ENTER_ON(stream);
    FIND(event, EVENT, handle);
    event->mark = submitted(event->device);
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent handle) {
    ENTER();
    FIND(event, EVENT, handle);
    return synchronize(event->device, event->mark);
}

CUresult cuCtxSynchronize(void) {
    ENTER();
    FIND_CURRENT(context);
    return synchronize(context->device, submitted(context->device));
}

CUresult cuCtxSynchronize_v2(CUcontext handle) {
    ENTER();
    FIND(context, CONTEXT, handle ? handle : current_context());
    return synchronize(context->device, submitted(context->device));
}

#define DEFINE_SYNCHRONIZE(name, stream_zero)                                                                          \
    CUresult name(CUstream stream) {                                                                                   \
        ENTER_ON(stream);                                                                                              \
        struct object *context;                                                                                        \
        TRY(context_of_stream(stream, &context));                                                                      \
        if (captured_graph(stream))                                                                                    \
            return find(STREAM, (uint64_t)stream)->capture.is_ruined = true, CUDA_CAPTURE_UNSUPPORTED;                 \
        return synchronize(context->device, submitted(context->device));                                               \
    }
CU_DEFINE_TWINS(DEFINE_SYNCHRONIZE, cuStreamSynchronize)
