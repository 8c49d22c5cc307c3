// Giving device memory to another process by an IPC handle, or to an adapter by a dma-buf.
#include <fcntl.h>
#include <stdio.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "standin.h"

enum { DMABUF_HANDLE = 1 };

struct handle {
    int64_t pid, file;
    uint64_t inode, length;
    // Two handles of one allocation need not be equal.
    uint64_t serial;
    uint64_t unused[3];
};

static int reopen(pid_t pid, int file) {
    char path[64];
    (void)snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, file);
    return open(path, O_RDWR | O_CLOEXEC);
}

int cuIpcGetMemHandle(struct cuda_ipc_handle *handle, void *start) {
    BEGIN_CALL_IN_CONTEXT();
    struct allocation *known = allocation_of(start, 0);
    if (!known || known->kind != PLAIN)
        return INVALID_VALUE;
    if (known->start != start)
        broken_rule("cuIpcGetMemHandle needs the start of an allocation");
    memcpy(handle, &(struct handle){getpid(), known->file, known->inode, known->length, next_id(), {0}},
           sizeof *handle);
    return SUCCESS;
}

int cuIpcOpenMemHandle_v2(void **start, struct cuda_ipc_handle opaque, unsigned flags) {
    BEGIN_CALL_IN_CONTEXT();
    struct handle handle;
    memcpy(&handle, &opaque, sizeof handle);
    if (flags != CUDA_LAZY_PEER_ACCESS || handle.pid == getpid())
        return flags != CUDA_LAZY_PEER_ACCESS ? INVALID_VALUE : INVALID_CONTEXT;
    struct allocation *known = find_import(handle.inode);
    if (!known) {
        struct stat status;
        int file = reopen((pid_t)handle.pid, (int)handle.file);
        if (file < 0)
            return INVALID_HANDLE;
        if (fstat(file, &status) != 0 || status.st_ino != handle.inode) {
            close(file);
            return INVALID_HANDLE;
        }
        known = add_device_memory(IMPORTED, file, handle.length);
    }
    known->openings++;
    *start = known->start;
    return SUCCESS;
}

EXPORTED int cuIpcCloseMemHandle(void *start) {
    BEGIN_CALL_IN_CONTEXT();
    struct allocation *known = allocation_of(start, 0);
    if (!known || known->kind != IMPORTED || known->start != start || known->context != current_context())
        broken_rule("cuIpcCloseMemHandle is given what this context has not opened");
    if (--known->openings > 0)
        return SUCCESS;
    if (is_being_copied(known))
        broken_rule("an IPC handle is closed while a copy uses it");
    remove_allocation(known);
    return SUCCESS;
}

// The stand-in adapters take the file's position for the start of the dma-buf.
EXPORTED int cuMemGetHandleForAddressRange(int *file, char *start, size_t length, int type, uint64_t flags) {
    BEGIN_CALL_IN_CONTEXT();
    size_t page = getpagesize();
    if (type != DMABUF_HANDLE || flags != 0 || ((uintptr_t)start | length) % page != 0)
        broken_rule("a dma-buf must be of whole pages");
    struct allocation *known = allocation_of(start, 0);
    if (!known || known->kind != PLAIN || start + length > known->start + roundup(known->length, page))
        return INVALID_VALUE;
    *file = reopen(getpid(), known->file);
    return *file >= 0 && lseek(*file, start - known->start, SEEK_SET) >= 0 ? SUCCESS : OUT_OF_MEMORY;
}
