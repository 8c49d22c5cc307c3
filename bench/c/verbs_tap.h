/* Counts what any library in this program asks of libibverbs. The program must be linked with -rdynamic. */
#pragma once

#include <stddef.h>

enum tap_count {
    TAP_REGISTRATIONS,
    /* These three count the work requests that carry payload. */
    TAP_SENDS,
    TAP_WRITES,
    TAP_READS,
    /* These are the work requests that carry none. */
    TAP_CONTROL_MESSAGES,
    /* These count the payload that goes inline, that the adapter reads from an application's buffer, and that
     * it writes to one. Any other payload passes through a bounce buffer at that end. */
    TAP_INLINE_BYTES,
    TAP_BYTES_FROM_APPLICATION,
    TAP_BYTES_TO_APPLICATION,
    TAP_COUNTS
};

/* Says where the application's buffers are, in this process and in its peer. */
void tap_watch(const void *own, const void *peers, size_t bytes);

/* Returns the byte to fill messages with from now on, by which the tap knows a payload. It is a new one each
 * time, since the unused parts of a header may hold what an earlier message left in its bounce buffer. */
unsigned char tap_next_payload(void);

double tap_read(enum tap_count count);
