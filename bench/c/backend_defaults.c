/* These stand in for the functions that a backend leaves out. Each does nothing, or ends the measurement. */
#include "backend.h"

#include "support.h"

#define DEFAULT __attribute__((weak))

DEFAULT void backend_load(struct backend *backend) {
    (void)backend;
}

DEFAULT void backend_adapt(struct backend *backend, const struct options *options) {
    (void)backend, (void)options;
}

DEFAULT void backend_progress(struct backend *backend) {
    (void)backend;
}

DEFAULT void backend_close(struct backend *backend) {
    (void)backend;
}

DEFAULT bool backend_park_receive(struct backend *backend, uint64_t tag) {
    (void)backend, (void)tag;
    return false;
}

DEFAULT bool backend_park_message(struct backend *backend, uint64_t tag) {
    (void)backend, (void)tag;
    return false;
}

DEFAULT void backend_access(struct backend *backend, enum operation operation, void *local, size_t offset,
                            size_t size) {
    (void)backend, (void)operation, (void)local, (void)offset, (void)size;
    quit(STATUS_UNSUPPORTED, "this program has no RMA and no atomics");
}

DEFAULT void backend_collective(struct backend *backend, enum operation operation, const void *mine,
                                void *result, size_t size) {
    (void)backend, (void)operation, (void)mine, (void)result, (void)size;
    quit(STATUS_UNSUPPORTED, "this program has no collectives");
}

DEFAULT double backend_insert_addresses(struct backend *backend, size_t count) {
    (void)backend, (void)count;
    quit(STATUS_UNSUPPORTED, "this program has no addresses");
}
