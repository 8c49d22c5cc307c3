// Allocations, and what the driver says of a pointer.
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "standin.h"

enum attribute {
    CONTEXT = 1,
    MEMORY_TYPE = 2,
    SYNC_MEMOPS = 6,
    BUFFER_ID = 7,
    IS_MANAGED = 8,
    DEVICE_ORDINAL = 9,
    IS_LEGACY_IPC_CAPABLE = 10,
    RANGE_START = 11,
    RANGE_SIZE = 12,
    ALLOWED_HANDLE_TYPES = 14,
    MEMPOOL_HANDLE = 17,
};
enum { HOST_TYPE = 1, DEVICE_TYPE = 2 };

static const size_t TOTAL_BYTES = (size_t)16 << 30;
static struct allocation *allocations;

struct allocation *allocation_of(const void *start, size_t length) {
    for (struct allocation *known = allocations; known; known = known->next) {
        size_t offset = (uintptr_t)start - (uintptr_t)known->start;
        if (offset < known->length && length <= known->length - offset)
            return known;
    }
    return NULL;
}

struct allocation *find_import(uint64_t inode) {
    struct allocation *known = allocations;
    while (known &&
           !(known->kind == IMPORTED && known->inode == inode && known->context == current_context()))
        known = known->next;
    return known;
}

struct allocation *add_allocation(struct allocation allocation) {
    allocation.next = allocations;
    allocation.id = next_id();
    allocation.context = current_context();
    allocations = memcpy(allocate(sizeof allocation), &allocation, sizeof allocation);
    return allocations;
}

struct allocation *add_device_memory(enum kind kind, int file, size_t length) {
    struct stat status;
    char *bytes = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    char *start = kind == MANAGED ? bytes : mmap(NULL, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED || start == MAP_FAILED || fstat(file, &status) != 0)
        broken_rule("the host has no room for %zu bytes of device memory", length);
    if (kind != PLAIN)
        close(file);
    return add_allocation((struct allocation){.kind = kind,
                                              .start = start,
                                              .bytes = bytes,
                                              .length = length,
                                              .file = file,
                                              .inode = status.st_ino});
}

void remove_allocation(struct allocation *allocation) {
    struct allocation **link = &allocations;
    while (*link != allocation)
        link = &(*link)->next;
    *link = allocation->next;
    if (allocation->kind != REGISTERED)
        munmap(allocation->bytes, allocation->length);
    if (allocation->start != allocation->bytes)
        munmap(allocation->start, allocation->length);
    if (allocation->kind == PLAIN)
        close(allocation->file);
    free(allocation);
}

void remove_allocations_of(const struct cuda_context *context) {
    for (struct allocation *known = allocations, *next; known; known = next) {
        next = known->next;
        if (known->context == context)
            remove_allocation(known);
    }
}

static int allocate_on_device(enum kind kind, void **start, size_t length) {
    int file = length ? memfd_create("gpu-memory", MFD_CLOEXEC) : -1;
    if (file < 0 || ftruncate(file, (off_t)length) != 0)
        return length ? OUT_OF_MEMORY : INVALID_VALUE;
    *start = add_device_memory(kind, file, length)->start;
    return SUCCESS;
}

int cuMemAlloc_v2(void **start, size_t length) {
    BEGIN_CALL_IN_CONTEXT();
    return allocate_on_device(PLAIN, start, length);
}

int cuMemAllocManaged(void **start, size_t length, unsigned flags) {
    BEGIN_CALL_IN_CONTEXT();
    return flags == CUDA_ATTACH_GLOBALLY ? allocate_on_device(MANAGED, start, length) : INVALID_VALUE;
}

int cuMemAllocAsync(void **start, size_t length, struct cuda_stream *stream) {
    BEGIN_CALL_IN_CONTEXT();
    (void)stream;
    return allocate_on_device(POOLED, start, length);
}

static int release(void *start, bool is_registered) {
    struct allocation *known = allocation_of(start, 0);
    if (!known || known->start != start || known->kind == IMPORTED ||
        (known->kind == REGISTERED) != is_registered)
        return INVALID_VALUE;
    finish_copies(NULL);
    remove_allocation(known);
    return SUCCESS;
}

int cuMemFree_v2(void *start) {
    BEGIN_CALL();
    return release(start, false);
}

int cuMemHostRegister_v2(void *start, size_t length, unsigned flags) {
    BEGIN_CALL_IN_CONTEXT();
    (void)flags;
    if (allocation_of(start, 0))
        broken_rule("memory is pinned twice, or was unmapped while it was pinned");
    add_allocation((struct allocation){.kind = REGISTERED, .start = start, .bytes = start, .length = length});
    return SUCCESS;
}

int cuMemHostUnregister(void *start) {
    BEGIN_CALL_IN_CONTEXT();
    return release(start, true);
}

EXPORTED int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    BEGIN_CALL();
    *bytes = TOTAL_BYTES;
    return device < DEVICES ? SUCCESS : INVALID_DEVICE;
}

// It sees only this process. An import counts, since it keeps its memory from going back to the GPU.
int cuMemGetInfo_v2(size_t *free, size_t *total) {
    BEGIN_CALL_IN_CONTEXT();
    *free = *total = TOTAL_BYTES;
    for (struct allocation *known = allocations; known; known = known->next)
        *free -= known->kind == REGISTERED ? 0 : known->length;
    return SUCCESS;
}

EXPORTED int cuMemGetAddressRange_v2(void **start, size_t *length, void *address) {
    BEGIN_CALL_IN_CONTEXT();
    struct allocation *known = allocation_of(address, 0);
    if (!known)
        return INVALID_VALUE;
    *start = known->start;
    *length = known->length;
    return SUCCESS;
}

static void get_attribute(enum attribute attribute, void *value, const struct allocation *known) {
    bool is_known = known->id != 0;
    switch (attribute) {
    case CONTEXT:
        *(struct cuda_context **)value = known->kind == POOLED ? NULL : known->context;
        break;
    case MEMORY_TYPE:
        *(unsigned *)value = !is_known ? 0 : known->kind == REGISTERED ? HOST_TYPE : DEVICE_TYPE;
        break;
    case SYNC_MEMOPS:
        *(unsigned *)value = known->is_synchronous;
        break;
    case BUFFER_ID:
        *(uint64_t *)value = known->id;
        break;
    case IS_MANAGED:
        *(unsigned *)value = known->kind == MANAGED;
        break;
    case DEVICE_ORDINAL:
        *(int *)value = is_known ? known->context->device : -2;
        break;
    case IS_LEGACY_IPC_CAPABLE:
        *(unsigned *)value = is_known && known->kind == PLAIN;
        break;
    case RANGE_START:
        *(char **)value = known->start;
        break;
    case RANGE_SIZE:
        *(size_t *)value = known->length;
        break;
    case ALLOWED_HANDLE_TYPES:
    case MEMPOOL_HANDLE:
        *(uint64_t *)value = 0;
        break;
    default:
        broken_rule("pointer attribute %d is not modelled", attribute);
    }
}

EXPORTED int cuPointerGetAttributes(unsigned count, enum attribute *attributes, void **values,
                                    void *address) {
    BEGIN_CALL();
    static const struct allocation unknown;
    const struct allocation *known = allocation_of(address, 0);
    for (unsigned i = 0; i < count; i++)
        get_attribute(attributes[i], values[i], known ? known : &unknown);
    return SUCCESS;
}

EXPORTED int cuPointerSetAttribute(const unsigned *value, enum attribute attribute, void *address) {
    BEGIN_CALL();
    struct allocation *known = allocation_of(address, 0);
    if (!known || attribute != SYNC_MEMOPS || known->kind == POOLED)
        return known ? NOT_SUPPORTED : INVALID_VALUE;
    finish_default_stream();
    known->is_synchronous = *value;
    return SUCCESS;
}
