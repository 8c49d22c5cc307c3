/* Memory that each of a pair has mapped for the other. */
#pragma once

#include "pair.h"

struct window {
    unsigned char *bytes;
    ucp_mem_h handle;
    /* These name the other side's. The key is null for a side without an endpoint. */
    uint64_t address;
    ucp_rkey_h key;
};

/* Both sides call it. The memory starts as zeros. */
struct window window_open(struct side *side, size_t size);

/* Ends the other side's access, and leaves the memory allocated. */
void window_unmap(struct side *side, struct window *window);

void window_close(struct side *side, struct window *window);

ucs_status_ptr_t window_put(struct side *side, const struct window *window, size_t offset, const void *bytes,
                            size_t size);
ucs_status_ptr_t window_get(struct side *side, const struct window *window, size_t offset, void *bytes,
                            size_t size);
