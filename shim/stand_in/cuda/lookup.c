/* cuGetProcAddress: a plain name and a version of CUDA choose one of the exported symbols. */
#include <dlfcn.h>
#include <string.h>

#include "driver.h"

enum { DRIVER_VERSION = 13050, NO_SUCH_NAME = 1, VERSION_TOO_LOW = 2, FIRST_PER_THREAD = 7000 };

/* The version of CUDA that brought each symbol. One that is not listed has always been there. */
static const struct {
    const char *symbol;
    int version;
} arrivals[] = {
    {"cuArray3DCreate_v2", 3020},      {"cuArrayCreate_v2", 3020},
    {"cuCtxCreate_v2", 3020},          {"cuCtxCreate_v3", 11040},
    {"cuCtxCreate_v4", 12050},         {"cuCtxDestroy_v2", 4000},
    {"cuCtxSynchronize_v2", 13000},    {"cuDeviceGetUuid_v2", 11040},
    {"cuDevicePrimaryCtxRelease_v2", 11000}, {"cuDevicePrimaryCtxReset_v2", 11000},
    {"cuDeviceTotalMem_v2", 3020},     {"cuGetProcAddress", 11030},
    {"cuGetProcAddress_v2", 12000},    {"cuGraphAddNode_v2", 12030},
    {"cuGraphAddNode_v3", 13050},      {"cuGraphInstantiate_v2", 11000},
    {"cuLaunchKernel", 4000},          {"cuMemAllocAsync", 11020},
    {"cuMemAllocPitch_v2", 3020},      {"cuMemAlloc_v2", 3020},
    {"cuMemFree_v2", 3020},            {"cuMemGetInfo_v2", 3020},
    {"cuStreamGetCtx_v2", 12050},
};

static int arrival_of(const char *symbol) {
    for (unsigned index = 0; index < COUNT(arrivals); index++)
        if (strcmp(arrivals[index].symbol, symbol) == 0)
            return arrivals[index].version;
    return 0;
}

/* Through glibc's own dlsym, since the shim's answers with its hooks. */
static void *own_symbol(const char *symbol) {
    static void *_Atomic self;
    if (!self)
        self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return ((dlsym_function *)dlvsym(RTLD_DEFAULT, "dlsym", FIRST_GLIBC))(self, symbol);
}

static int resolve(const char *name, void **function, int version, uint64_t flags) {
    static const char *const suffixes[] = {"_v4", "_v3", "_v2", ""};
    int status = NO_SUCH_NAME;
    *function = NULL;
    for (unsigned index = 0; index < COUNT(suffixes) && !strchr(name, '_'); index++) {
        char symbol[128], twin[sizeof symbol + 5];
        snprintf(symbol, sizeof symbol, "%s%s", name, suffixes[index]);
        snprintf(twin, sizeof twin, "%s_ptsz", symbol);
        if (!own_symbol(symbol))
            continue;
        bool wants_twin = flags == CU_LOOKUP_PER_THREAD && own_symbol(twin);
        if (version >= arrival_of(symbol) && (!wants_twin || version >= FIRST_PER_THREAD)) {
            *function = own_symbol(wants_twin ? twin : symbol);
            return 0;
        }
        status = VERSION_TOO_LOW;
    }
    return status;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
    REQUIRE(name && function && version <= DRIVER_VERSION, CUDA_INVALID_VALUE);
    return resolve(name, function, version, flags) ? CUDA_NOT_FOUND : CUDA_SUCCESS;
}

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    REQUIRE(name && function && version <= DRIVER_VERSION, CUDA_INVALID_VALUE);
    int found = resolve(name, function, version, flags);
    if (status)
        *status = found;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDriverGetVersion(int *version) {
    *version = DRIVER_VERSION;
    return CUDA_SUCCESS;
}

/* The runtime library needs these private tables, so it does not run on the stand-in. */
EXPORT CUresult cuGetExportTable(const void **table, const struct cu_uuid *name UNUSED) {
    *table = NULL;
    return CUDA_INVALID_VALUE;
}
