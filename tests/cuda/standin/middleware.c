// The further calls that Open MPI, UCX and fabtests make, or merely link. rsfab makes none of them.
#include "standin.h"

enum { MEMORY_TYPE = 2, HOST_TYPE = 1 };

int cuPointerGetAttributes(unsigned count, int *attributes, void **values, void *address);

EXPORTED int cuPointerGetAttribute(void *value, int attribute, void *address) {
    unsigned type = 0;
    int status = cuPointerGetAttributes(1, &(int){MEMORY_TYPE}, &(void *){&type}, address);
    if (status != SUCCESS || type == 0)
        return status ? status : INVALID_VALUE;
    return cuPointerGetAttributes(1, &attribute, &value, address);
}

static bool is_on_gpu(const void *address) {
    unsigned type;
    return cuPointerGetAttribute(&type, MEMORY_TYPE, (void *)address) == SUCCESS && type != HOST_TYPE;
}

EXPORTED int cuMemcpyAsync(void *to, const void *from, size_t length, struct cuda_stream *stream) {
    if (is_on_gpu(to))
        return (is_on_gpu(from) ? cuMemcpyDtoDAsync_v2 : cuMemcpyHtoDAsync_v2)(to, from, length, stream);
    if (is_on_gpu(from))
        return cuMemcpyDtoHAsync_v2(to, from, length, stream);
    memmove(to, from, length);
    return SUCCESS;
}

EXPORTED int cuStreamCreate(struct cuda_stream **stream, unsigned flags) {
    (void)flags;
    return cuStreamCreateWithPriority(stream, CUDA_NON_BLOCKING_STREAM, 0);
}

EXPORTED int cuDeviceCanAccessPeer(int *can_access, int device, int peer) {
    *can_access = device != peer;
    return SUCCESS;
}

EXPORTED int cuDeviceGetUuid_v2(char uuid[16], int device) {
    memset(uuid, 'A' + device, 16);
    return SUCCESS;
}

EXPORTED int cuGetErrorString(int status, const char **text) {
    *text = status == SUCCESS ? "no error" : "an error of the stand-in driver";
    return SUCCESS;
}

EXPORTED int cuGetErrorName(int status, const char **name) {
    return cuGetErrorString(status, name);
}

// Their callers pass arguments, which the calling convention lets a function ignore.
#define ANSWER(name, status)                                                                                 \
    EXPORTED int name(void) {                                                                                \
        return status;                                                                                       \
    }

ANSWER(cuEventDestroy_v2, SUCCESS)
ANSWER(cuStreamDestroy_v2, SUCCESS)
ANSWER(cuGetProcAddress_v2, NOT_SUPPORTED)
ANSWER(cuMemAddressFree, NOT_SUPPORTED)
ANSWER(cuMemAddressReserve, NOT_SUPPORTED)
ANSWER(cuMemCreate, NOT_SUPPORTED)
ANSWER(cuMemExportToShareableHandle, NOT_SUPPORTED)
ANSWER(cuMemGetAccess, NOT_SUPPORTED)
ANSWER(cuMemGetAllocationGranularity, NOT_SUPPORTED)
ANSWER(cuMemGetAllocationPropertiesFromHandle, NOT_SUPPORTED)
ANSWER(cuMemImportFromShareableHandle, NOT_SUPPORTED)
ANSWER(cuMemMap, NOT_SUPPORTED)
ANSWER(cuMemPoolDestroy, NOT_SUPPORTED)
ANSWER(cuMemPoolExportPointer, NOT_SUPPORTED)
ANSWER(cuMemPoolExportToShareableHandle, NOT_SUPPORTED)
ANSWER(cuMemPoolGetAccess, NOT_SUPPORTED)
ANSWER(cuMemPoolImportFromShareableHandle, NOT_SUPPORTED)
ANSWER(cuMemPoolImportPointer, NOT_SUPPORTED)
ANSWER(cuMemPoolSetAccess, NOT_SUPPORTED)
ANSWER(cuMemRangeGetAttribute, NOT_SUPPORTED)
ANSWER(cuMemRelease, NOT_SUPPORTED)
ANSWER(cuMemRetainAllocationHandle, NOT_SUPPORTED)
ANSWER(cuMemSetAccess, NOT_SUPPORTED)
ANSWER(cuMemUnmap, NOT_SUPPORTED)
ANSWER(cuStreamAddCallback, NOT_SUPPORTED)
// UCX links this from libnvidia-ml, which the stand-in also answers to.
ANSWER(nvmlErrorString, 0)
