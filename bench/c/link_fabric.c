/* Tagged messages, RMA, atomics and collectives through whichever libfabric provider FI_PROVIDER names. */
#include "link.h"

#include "addresses.h"
#include "crowd.h"
#include "group.h"
#include "support.h"

#include <rdma/fi_atomic.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>

struct link {
    size_t inject_size;
    fi_addr_t source;
    uint64_t ignore;
    /* Operations since the last link_wait. */
    size_t started;
    size_t completed;
    size_t parked;
    const struct options *options;
    struct endpoint endpoint;
    struct fid_ep **siblings;
    struct group group;
    struct fi_info *info;
    /* One for each operation in flight, then one for each parked receive. */
    struct fi_context2 contexts[];
};

struct link *link_create(const struct options *options) {
    struct link *link = allocate(sizeof *link + (MAX_IN_FLIGHT + options->posted) * sizeof *link->contexts);
    link->ignore = options->ignore_bits ? IGNORABLE_TAG_BITS : 0;
    link->options = options;
    return link;
}

void link_load(struct link *link) {
    link->info = endpoint_find(options_family(link->options));
}

void link_connect(struct link *link, const struct pair *pair, void *memory, size_t bytes) {
    const enum family family = options_family(link->options);
    const struct crowd *crowd = crowd_start(pair, link->options->idle_peers);
    link->endpoint = endpoint_open(link->info, family, memory, bytes);
    endpoint_meet(&link->endpoint, pair);
    crowd_meet(crowd, &link->endpoint, pair);
    link->siblings = siblings_open(&link->endpoint, link->info, pair, link->options->idle_endpoints);
    if (family == COLLECTIVES)
        link->group = group_join(&link->endpoint);
    link->inject_size = link->info->tx_attr->inject_size;
    link->source = link->options->any_source ? FI_ADDR_UNSPEC : link->endpoint.peer;
}

void link_describe(const struct link *link) {
    printf("provider=%s libfabric=%u.%u", link->info->fabric_attr->prov_name, FI_MAJOR(fi_version()),
           FI_MINOR(fi_version()));
}

void link_close(struct link *link) {
    if (link->group.set)
        group_leave(&link->group);
    siblings_close(link->siblings, link->options->idle_endpoints);
    endpoint_close(&link->endpoint);
    fi_freeinfo(link->info);
}

void link_progress(struct link *link) {
    link->completed += endpoint_poll(&link->endpoint);
}

/* When the provider is busy, makes progress so that the caller can try again. */
static bool accepted(struct link *link, ssize_t result, const char *call) {
    if (__builtin_expect(result == 0, true))
        return true;
    if (result != -FI_EAGAIN)
        require_fabric(result, call);
    link_progress(link);
    return false;
}

static bool try_inject(struct link *link, const void *buffer, size_t size, uint64_t tag) {
    const struct endpoint *to = &link->endpoint;
    return accepted(link, fi_tinject(to->ep, buffer, size, to->peer, tag | link->ignore), "fi_tinject");
}

static bool try_send(struct link *link, const void *buffer, size_t size, uint64_t tag, void *context) {
    const struct endpoint *to = &link->endpoint;
    ssize_t result = fi_tsend(to->ep, buffer, size, to->descriptor, to->peer, tag | link->ignore, context);
    return accepted(link, result, "fi_tsend");
}

static bool try_receive(struct link *link, void *buffer, size_t size, uint64_t tag, void *context) {
    const struct endpoint *at = &link->endpoint;
    ssize_t result = fi_trecv(at->ep, buffer, size, at->descriptor, link->source, tag, link->ignore, context);
    return accepted(link, result, "fi_trecv");
}

void link_send(struct link *link, const void *buffer, size_t size, uint64_t tag) {
    if (size <= link->inject_size) {
        while (!try_inject(link, buffer, size, tag)) {
        }
        return;
    }
    void *context = &link->contexts[link->started++];
    while (!try_send(link, buffer, size, tag, context)) {
    }
}

void link_receive(struct link *link, void *buffer, size_t size, uint64_t tag) {
    void *context = &link->contexts[link->started++];
    while (!try_receive(link, buffer, size, tag, context)) {
    }
}

/* The flags are spelled out for each operation, so that no provider's default decides what is timed. */
static const uint64_t access_flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;

static bool try_copy(struct link *link, bool writes, void *local, size_t offset, size_t size, void *context) {
    struct endpoint *at = &link->endpoint;
    const struct fi_msg_rma message = {
        .msg_iov = &(struct iovec){local, size},
        .desc = &at->descriptor,
        .iov_count = 1,
        .addr = at->peer,
        .rma_iov = &(struct fi_rma_iov){at->peer_memory.start + offset, size, at->peer_memory.key},
        .rma_iov_count = 1,
        .context = context};
    return writes ? accepted(link, fi_writemsg(at->ep, &message, access_flags), "fi_writemsg")
                  : accepted(link, fi_readmsg(at->ep, &message, FI_COMPLETION), "fi_readmsg");
}

static bool try_add(struct link *link, bool fetches, uint64_t *terms, size_t offset, void *context) {
    struct endpoint *at = &link->endpoint;
    const struct fi_msg_atomic message = {
        .msg_iov = &(struct fi_ioc){terms, 1},
        .desc = &at->descriptor,
        .iov_count = 1,
        .addr = at->peer,
        .rma_iov = &(struct fi_rma_ioc){at->peer_memory.start + offset, 1, at->peer_memory.key},
        .rma_iov_count = 1,
        .datatype = FI_UINT64,
        .op = FI_SUM,
        .context = context};
    if (!fetches)
        return accepted(link, fi_atomicmsg(at->ep, &message, access_flags), "fi_atomicmsg");
    struct fi_ioc fetched = {terms + 1, 1};
    return accepted(link, fi_fetch_atomicmsg(at->ep, &message, &fetched, &at->descriptor, 1, access_flags),
                    "fi_fetch_atomicmsg");
}

void link_access(struct link *link, enum operation operation, void *local, size_t offset, size_t size) {
    void *context = &link->contexts[link->started++];
    const bool copies = operation == WRITE || operation == READ;
    while (copies ? !try_copy(link, operation == WRITE, local, offset, size, context)
                  : !try_add(link, operation == FETCH_ADD, local, offset, context)) {
    }
}

static bool try_collective(struct link *link, enum operation operation, const void *mine, void *result,
                           size_t size, void *context) {
    const struct endpoint *at = &link->endpoint;
    if (operation == BARRIER)
        return accepted(link, fi_barrier(at->ep, link->group.address, context), "fi_barrier");
    if (operation != ALLREDUCE)
        quit(STATUS_UNSUPPORTED, "all-to-all is measured only through MPI");
    return accepted(link,
                    fi_allreduce(at->ep, mine, size / sizeof(uint64_t), at->descriptor, result,
                                 at->descriptor, link->group.address, FI_UINT64, FI_SUM, 0, context),
                    "fi_allreduce");
}

void link_collective(struct link *link, enum operation operation, const void *mine, void *result,
                     size_t size) {
    void *context = &link->contexts[link->started++];
    while (!try_collective(link, operation, mine, result, size, context)) {
    }
    link_wait(link);
}

double link_insert_addresses(struct link *link, size_t count) {
    return addresses_insert(&link->endpoint, link->info->addr_format, count);
}

void link_wait(struct link *link) {
    while (link->completed < link->started)
        link_progress(link);
    if (link->completed > link->started)
        quit(STATUS_FAILED, "%zu completions for %zu operations", link->completed, link->started);
    link->started = 0;
    link->completed = 0;
}

bool link_park_receive(struct link *link, uint64_t tag) {
    bool parked = try_receive(link, NULL, 0, tag, &link->contexts[MAX_IN_FLIGHT + link->parked]);
    link->parked += parked;
    return parked;
}

bool link_park_message(struct link *link, uint64_t tag) {
    return try_inject(link, NULL, 0, tag);
}
