/* What a link does where it has no function of its own: nothing, or give up on the measurement. */
#include "link.h"

#include "support.h"

#define DEFAULT __attribute__((weak))

DEFAULT void link_load(struct link *link) {
    (void)link;
}

DEFAULT void link_adapt(struct link *link, const struct options *options) {
    (void)link, (void)options;
}

DEFAULT void link_progress(struct link *link) {
    (void)link;
}

DEFAULT void link_close(struct link *link) {
    (void)link;
}

DEFAULT bool link_park_receive(struct link *link, uint64_t tag) {
    (void)link, (void)tag;
    return false;
}

DEFAULT bool link_park_message(struct link *link, uint64_t tag) {
    (void)link, (void)tag;
    return false;
}

DEFAULT void link_access(struct link *link, enum operation operation, void *local, size_t offset,
                         size_t size) {
    (void)link, (void)operation, (void)local, (void)offset, (void)size;
    quit(STATUS_UNSUPPORTED, "this program has no RMA and no atomics");
}

DEFAULT void link_collective(struct link *link, enum operation operation, const void *mine, void *result,
                             size_t size) {
    (void)link, (void)operation, (void)mine, (void)result, (void)size;
    quit(STATUS_UNSUPPORTED, "this program has no collectives");
}

DEFAULT double link_insert_addresses(struct link *link, size_t count) {
    (void)link, (void)count;
    quit(STATUS_UNSUPPORTED, "this program has no addresses");
}
