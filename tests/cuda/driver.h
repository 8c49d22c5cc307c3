// The calls of the CUDA driver that the tests and the benchmark make. They are declared here so that neither
// needs CUDA to build, and are found at run time in the real driver or the stand-in.
#pragma once

#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct cuda_context;
struct cuda_stream;
struct cuda_event;
struct cuda_ipc_handle {
    uint64_t words[8];
};

enum {
    CUDA_NON_BLOCKING_STREAM = 1,
    CUDA_ATTACH_GLOBALLY = 1,
    CUDA_CAPTURE_GLOBALLY = 0,
    CUDA_LAZY_PEER_ACCESS = 1
};

// The driver's type for device memory is a 64-bit integer, which is passed as a pointer is.
#define CUDA_CALLS(X)                                                                                        \
    X(cuInit, unsigned flags)                                                                                \
    X(cuDeviceGetCount, int *count)                                                                          \
    X(cuDeviceGetName, char *name, int room, int device)                                                     \
    X(cuDevicePrimaryCtxRetain, struct cuda_context **context, int device)                                   \
    X(cuDevicePrimaryCtxReset_v2, int device)                                                                \
    X(cuCtxCreate_v2, struct cuda_context **context, unsigned flags, int device)                             \
    X(cuCtxDestroy_v2, struct cuda_context *context)                                                         \
    X(cuCtxGetCurrent, struct cuda_context **context)                                                        \
    X(cuCtxSetCurrent, struct cuda_context *context)                                                         \
    X(cuCtxSynchronize, void)                                                                                \
    X(cuMemAlloc_v2, void **start, size_t length)                                                            \
    X(cuMemAllocManaged, void **start, size_t length, unsigned flags)                                        \
    X(cuMemAllocAsync, void **start, size_t length, struct cuda_stream *stream)                              \
    X(cuMemFree_v2, void *start)                                                                             \
    X(cuMemHostRegister_v2, void *start, size_t length, unsigned flags)                                      \
    X(cuMemHostUnregister, void *start)                                                                      \
    X(cuMemGetInfo_v2, size_t *free, size_t *total)                                                          \
    X(cuIpcGetMemHandle, struct cuda_ipc_handle *handle, void *start)                                        \
    X(cuIpcOpenMemHandle_v2, void **start, struct cuda_ipc_handle handle, unsigned flags)                    \
    X(cuMemcpyHtoD_v2, void *to, const void *from, size_t length)                                            \
    X(cuMemcpyDtoH_v2, void *to, const void *from, size_t length)                                            \
    X(cuMemcpyHtoDAsync_v2, void *to, const void *from, size_t length, struct cuda_stream *stream)           \
    X(cuMemcpyDtoHAsync_v2, void *to, const void *from, size_t length, struct cuda_stream *stream)           \
    X(cuMemcpyDtoDAsync_v2, void *to, const void *from, size_t length, struct cuda_stream *stream)           \
    X(cuStreamCreateWithPriority, struct cuda_stream **stream, unsigned flags, int priority)                 \
    X(cuStreamSynchronize, struct cuda_stream *stream)                                                       \
    X(cuStreamBeginCapture_v2, struct cuda_stream *stream, int mode)                                         \
    X(cuStreamEndCapture, struct cuda_stream *stream, void **graph)

struct cuda {
#define CUDA_FIELD(name, ...) int (*name)(__VA_ARGS__);
    CUDA_CALLS(CUDA_FIELD)
    // Only the stand-in has these. After `successes` more calls of that name, each fails; NULL ends that.
    void (*standin_fail)(const char *call, int successes);
    // Returns how often this process has made the call.
    size_t (*standin_count)(const char *call);
};

// Returns false if there is no driver, or it lacks a call.
static inline bool cuda_load(struct cuda *cuda) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        return false;
    cuda->standin_fail = dlsym(library, "standin_fail");
    cuda->standin_count = dlsym(library, "standin_count");
#define CUDA_FIND(name, ...) &&(cuda->name = dlsym(library, #name)) != NULL
    return true CUDA_CALLS(CUDA_FIND);
}
