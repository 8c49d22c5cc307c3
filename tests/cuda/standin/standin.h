// A stand-in for the CUDA driver, with two GPUs. docs/cuda.md says what it holds a caller to.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "../driver.h"

#pragma GCC visibility push(default)
#define CUDA_PROTOTYPE(name, ...) int name(__VA_ARGS__);
CUDA_CALLS(CUDA_PROTOTYPE)
#pragma GCC visibility pop

#define EXPORTED __attribute__((visibility("default")))

enum status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_READY = 600,
    CONTEXT_IS_DESTROYED = 709,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    UNKNOWN_ERROR = 999,
};

enum { DEVICES = 2, CONTEXT_SYNC_MEMOPS = 0x80 };

struct cuda_context {
    int device;
    // It is 0 once the context has been destroyed or reset.
    uint64_t id;
    bool is_primary;
    unsigned flags;
};

enum kind { PLAIN, POOLED, MANAGED, IMPORTED, REGISTERED };

struct allocation {
    struct allocation *next;
    enum kind kind;
    // The caller knows it by `start`, where device memory faults. Its contents are at `bytes`.
    char *start, *bytes;
    size_t length;
    uint64_t id;
    struct cuda_context *context;
    // This memfd holds device memory. An import has none, and is told by its exporter's inode.
    int file;
    uint64_t inode;
    unsigned openings;
    bool is_synchronous;
};

// Every call starts with this. It takes the lock until the function returns, and may return for it.
#define BEGIN_CALL()                                                                                         \
    __attribute__((cleanup(end_call))) int verdict = begin_call(__func__);                                   \
    if (verdict != SUCCESS)                                                                                  \
    return verdict
// The same, for a call that needs a current context.
#define BEGIN_CALL_IN_CONTEXT()                                                                              \
    BEGIN_CALL();                                                                                            \
    if (!current_context())                                                                                  \
    return INVALID_CONTEXT

int begin_call(const char *name);
void end_call(const int *verdict);
void initialise(void);
// RSFAB_STANDIN_CUDA may be "old", "no-gpu", "no-dmabuf", or the name of a call that is to fail.
bool is_set_to(const char *oddity);
// Ends the process, for what the real driver leaves undefined or rsfab promises never to do.
_Noreturn void broken_rule(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *allocate(size_t size);
uint64_t next_id(void);

struct cuda_context *current_context(void);
// Call this where a call waits or polls. Returns false if that spoils a capture.
bool is_safe_during_capture(void);

// Returns the allocation that holds all these bytes, or NULL.
struct allocation *allocation_of(const void *start, size_t length);
struct allocation *add_allocation(struct allocation allocation);
struct allocation *find_import(uint64_t inode);
// Maps a memfd as device memory.
struct allocation *add_device_memory(enum kind kind, int file, size_t length);
void remove_allocation(struct allocation *allocation);
void remove_allocations_of(const struct cuda_context *context);

// These carry out the copies that are under way: those of one context, or with NULL of all.
void finish_copies(const struct cuda_context *context);
void finish_default_stream(void);
bool is_being_copied(const struct allocation *allocation);
