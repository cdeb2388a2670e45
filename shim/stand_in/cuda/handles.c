/* Virtual memory management. Each mapping is one more reference to its handle. */
#include "driver.h"

enum { GRANULARITY = 2 << 20 };

void release_handle(struct object *handle) {
    if (--handle->references == 0)
        destroy(handle);
}

static CUresult create_handle(CUdevice device, uint64_t bytes, CUhandle *handle) {
    struct object *object;
    TRY(create(HANDLE, device, bytes, &object));
    object->references = 1;
    *handle = address_of(object);
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUhandle *handle, size_t bytes, const struct cu_placement *placement, uint64_t flags UNUSED) {
    ENTER();
    CUdevice device;
    REQUIRE(placement && bytes && bytes % GRANULARITY == 0, CUDA_INVALID_VALUE);
    TRY(locate(&placement->location, &device));
    return create_handle(device, bytes, handle);
}

/* The exporter holds the memory. */
EXPORT CUresult cuMemImportFromShareableHandle(CUhandle *handle, void *shared UNUSED, int type UNUSED) {
    ENTER();
    return create_handle(HOST, 0, handle);
}

CUresult cuMemRelease(CUhandle handle) {
    ENTER();
    FIND(object, HANDLE, handle);
    release_handle(object);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment UNUSED,
                                    CUdeviceptr wanted UNUSED, uint64_t flags UNUSED) {
    ENTER();
    static CUdeviceptr next = 1ull << 40;
    *address = next;
    next += round_up(bytes, GRANULARITY);
    return CUDA_SUCCESS;
}

static CUresult map(enum kind kind, uint64_t address, CUhandle handle, struct object **mapping) {
    FIND(object, HANDLE, handle);
    TRY(create(kind, HOST, 0, mapping));
    (*mapping)->mapping.handle = object;
    (*mapping)->mapping.address = address;
    object->references++;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUhandle handle, uint64_t flags UNUSED) {
    ENTER();
    struct object *mapping;
    REQUIRE(bytes && offset == 0, CUDA_INVALID_VALUE);
    return map(MAPPING, address, handle, &mapping);
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    ENTER();
    CUresult result = CUDA_INVALID_VALUE;
    EACH(mapping, MAPPING) {
        if (mapping->mapping.address - address < bytes)
            destroy(mapping), result = CUDA_SUCCESS;
    }
    return result;
}

CUresult cuMemRetainAllocationHandle(CUhandle *handle, void *address) {
    ENTER();
    EACH(mapping, MAPPING) {
        if ((uint64_t)address - mapping->mapping.address < mapping->mapping.handle->bytes) {
            mapping->mapping.handle->references++;
            *handle = address_of(mapping->mapping.handle);
            return CUDA_SUCCESS;
        }
    }
    return CUDA_INVALID_VALUE;
}

/* Tiles of one array are told apart by how far across they begin. */
static CUresult map_tile(const struct cu_tile *tile) {
    FIND(array, ARRAY, tile->array);
    struct object *made = NULL;
    if (tile->operation == CU_TILE_MAP) {
        TRY(map(TILE, address_of(array), tile->handle, &made));
        made->mapping.x = tile->region[2];
        made->context = array->context;
    }
    EACH(old, TILE) {
        if (old != made && old->mapping.address == address_of(array) && old->mapping.x == tile->region[2])
            destroy(old);
    }
    return CUDA_SUCCESS;
}

#define DEFINE_MAP_ARRAY(name, stream_zero)                                                                            \
    CUresult name(struct cu_tile *tiles, unsigned count, CUstream stream) {                                            \
        ENTER_ON(stream);                                                                                              \
        for (unsigned index = 0; index < count; index++)                                                               \
            TRY(map_tile(&tiles[index]));                                                                              \
        return CUDA_SUCCESS;                                                                                           \
    }
CU_DEFINE_TWINS(DEFINE_MAP_ARRAY, cuMemMapArrayAsync)
