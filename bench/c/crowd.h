/* Other processes on the host. Each exchanges a message with both of the pair, and then sleeps until the
 * leader exits. Both of the pair make these calls. */
#pragma once

#include "endpoint.h"

struct crowd;

/* Before the caller opens its endpoint, so that the new processes inherit no part of it. */
struct crowd *crowd_start(const struct pair *pair, size_t count);

/* After endpoint_meet. */
void crowd_meet(const struct crowd *crowd, const struct endpoint *endpoint, const struct pair *pair);

/* Opens `count` more endpoints on the domain, address vector and queue of `endpoint`. Each exchanges a
 * message with its counterpart in the other process of the pair, and then stays idle. */
struct fid_ep **siblings_open(const struct endpoint *endpoint, struct fi_info *info, const struct pair *pair,
                              size_t count);

void siblings_close(struct fid_ep **siblings, size_t count);
