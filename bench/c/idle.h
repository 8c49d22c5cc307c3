/* Adds idle processes or idle endpoints beside the pair that is timed. Both of the pair make these calls. */
#pragma once

#include "endpoint.h"

/* Each is a process that exchanges a message with both of the pair, and then sleeps until the leader exits.
 */
struct idle_peers;

/* Call this before opening an endpoint, so that the new processes inherit no part of it. */
struct idle_peers *idle_peers_start(const struct pair *pair, size_t count);

/* Exchanges a message with each idle peer. Call this after endpoint_exchange_names. */
void idle_peers_contact(const struct idle_peers *idle_peers, const struct endpoint *endpoint,
                        const struct pair *pair);

/* Opens `count` more endpoints on the domain, address vector and queue of `endpoint`. Each exchanges a
 * message with its counterpart in the other process of the pair, and then stays idle. */
struct fid_ep **siblings_open(const struct endpoint *endpoint, struct fi_info *info, const struct pair *pair,
                              size_t count);

void siblings_close(struct fid_ep **siblings, size_t count);
