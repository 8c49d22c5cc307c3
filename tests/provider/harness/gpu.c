#include "scenario.h"

static struct cuda driver;
static int gpus;

static void use_gpu(int device) {
    struct cuda_context *context;
    OK(driver.cuDevicePrimaryCtxRetain(&context, device % gpus));
    OK(driver.cuCtxSetCurrent(context));
}

void use_own_gpu(void) {
    use_gpu(rank);
}

int own_gpu(void) {
    return rank % gpus;
}

const struct cuda *cuda(void) {
    if (gpus == 0) {
        if (!cuda_load(&driver) || driver.cuInit(0) != 0)
            skip("a CUDA driver with a GPU");
        OK(driver.cuDeviceGetCount(&gpus));
        use_own_gpu();
    }
    return &driver;
}

bool is_on_gpu(enum memory memory) {
    return memory != HOST && memory != PINNED;
}

void *memory_new(enum memory memory, size_t length) {
    void *start = NULL;
    switch (memory) {
    case HOST:
        return allocate(length, 1);
    case PINNED:
        OK(posix_memalign(&start, getpagesize(), length + getpagesize()));
        OK(cuda()->cuMemHostRegister_v2(start, length, 0));
        break;
    case POOLED:
        OK(cuda()->cuMemAllocAsync(&start, length, NULL));
        break;
    case MANAGED:
        OK(cuda()->cuMemAllocManaged(&start, length, CUDA_ATTACH_GLOBALLY));
        break;
    case OTHER_DEVICE:
        cuda();
        use_gpu(rank + 1);
        OK(driver.cuMemAlloc_v2(&start, length));
        use_own_gpu();
        break;
    default:
        OK(cuda()->cuMemAlloc_v2(&start, length));
    }
    return start;
}

void memory_free(enum memory memory, void *start) {
    if (memory == PINNED)
        OK(cuda()->cuMemHostUnregister(start));
    if (is_on_gpu(memory))
        OK(cuda()->cuMemFree_v2(start));
    else
        free(start);
}

void memory_write(enum memory memory, void *to, const void *from, size_t length) {
    if (!is_on_gpu(memory) || length == 0) {
        memcpy(to, from, length);
        return;
    }
    OK(cuda()->cuMemcpyHtoD_v2(to, from, length));
    // For plain device memory, it is up to rsfab that this copy lands first.
    if (memory != DEVICE)
        OK(cuda()->cuCtxSynchronize());
}

void memory_read(enum memory memory, void *to, const void *from, size_t length) {
    if (is_on_gpu(memory) && length > 0)
        OK(cuda()->cuMemcpyDtoH_v2(to, from, length));
    else
        memcpy(to, from, length);
}

size_t free_gpu_bytes(void) {
    size_t free, total;
    OK(cuda()->cuMemGetInfo_v2(&free, &total));
    return free;
}
