/* Runs messages, RMA, atomics and collectives through whichever libfabric provider FI_PROVIDER names.
 */
#include "backend.h"

#include "addresses.h"
#include "connection.h"
#include "group.h"
#include "idle.h"
#include "support.h"

#include <rdma/fi_atomic.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>

struct backend {
    size_t inject_size;
    fi_addr_t source;
    uint64_t ignore;
    bool untagged;
    /* These two count operations since the last backend_wait. */
    size_t started;
    size_t completed;
    size_t parked;
    const struct options *options;
    struct endpoint endpoint;
    struct fid_ep **siblings;
    struct group group;
    struct fi_info *info;
    /* There is one for each operation in flight, and then one for each parked receive. */
    struct fi_context2 contexts[];
};

struct backend *backend_create(const struct options *options) {
    struct backend *backend =
        allocate(sizeof *backend + (MAX_IN_FLIGHT + options->posted) * sizeof *backend->contexts);
    backend->ignore = options->ignore_bits ? IGNORABLE_TAG_BITS : 0;
    backend->untagged = options->untagged;
    backend->options = options;
    return backend;
}

void backend_load(struct backend *backend) {
    const struct options *options = backend->options;
    const enum family family = options->untagged ? UNTAGGED_MESSAGES : options_family(options);
    backend->info = endpoint_find(options->connected ? CONNECTED_MESSAGES : family);
}

void backend_connect(struct backend *backend, const struct pair *pair, void *memory, size_t bytes) {
    const enum family family = options_family(backend->options);
    const struct idle_peers *idle_peers = idle_peers_start(pair, backend->options->idle_peers);
    if (backend->options->connected) {
        backend->endpoint = connection_open(backend->info, pair, memory, bytes);
    } else {
        backend->endpoint = endpoint_open(backend->info, family, memory, bytes);
        endpoint_exchange_names(&backend->endpoint, pair);
    }
    idle_peers_contact(idle_peers, &backend->endpoint, pair);
    backend->siblings =
        siblings_open(&backend->endpoint, backend->info, pair, backend->options->idle_endpoints);
    if (family == COLLECTIVES)
        backend->group = group_join(&backend->endpoint);
    backend->inject_size = backend->info->tx_attr->inject_size;
    backend->source = backend->options->any_source ? FI_ADDR_UNSPEC : backend->endpoint.peer;
}

void backend_describe(const struct backend *backend) {
    printf("provider=%s%s libfabric=%u.%u", backend->info->fabric_attr->prov_name,
           backend->info->ep_attr->type == FI_EP_MSG ? "/msg" : "", FI_MAJOR(fi_version()),
           FI_MINOR(fi_version()));
}

void backend_close(struct backend *backend) {
    if (backend->group.set)
        group_leave(&backend->group);
    siblings_close(backend->siblings, backend->options->idle_endpoints);
    endpoint_close(&backend->endpoint);
    fi_freeinfo(backend->info);
}

void backend_progress(struct backend *backend) {
    backend->completed += endpoint_poll(&backend->endpoint);
}

/* When the provider is busy, makes progress so that the caller can try again. */
static bool accepted(struct backend *backend, ssize_t result, const char *call) {
    if (__builtin_expect(result == 0, true))
        return true;
    if (result != -FI_EAGAIN)
        require_fabric(result, call);
    backend_progress(backend);
    return false;
}

static bool try_inject(struct backend *backend, const void *buffer, size_t size, uint64_t tag) {
    const struct endpoint *to = &backend->endpoint;
    if (backend->untagged)
        return accepted(backend, fi_inject(to->ep, buffer, size, to->peer), "fi_inject");
    return accepted(backend, fi_tinject(to->ep, buffer, size, to->peer, tag | backend->ignore), "fi_tinject");
}

static bool try_send(struct backend *backend, const void *buffer, size_t size, uint64_t tag, void *context) {
    const struct endpoint *to = &backend->endpoint;
    if (backend->untagged)
        return accepted(backend, fi_send(to->ep, buffer, size, to->descriptor, to->peer, context), "fi_send");
    ssize_t result = fi_tsend(to->ep, buffer, size, to->descriptor, to->peer, tag | backend->ignore, context);
    return accepted(backend, result, "fi_tsend");
}

static bool try_receive(struct backend *backend, void *buffer, size_t size, uint64_t tag, void *context) {
    const struct endpoint *at = &backend->endpoint;
    if (backend->untagged)
        return accepted(backend, fi_recv(at->ep, buffer, size, at->descriptor, backend->source, context),
                        "fi_recv");
    ssize_t result =
        fi_trecv(at->ep, buffer, size, at->descriptor, backend->source, tag, backend->ignore, context);
    return accepted(backend, result, "fi_trecv");
}

void backend_send(struct backend *backend, const void *buffer, size_t size, uint64_t tag) {
    if (size <= backend->inject_size) {
        while (!try_inject(backend, buffer, size, tag)) {
        }
        return;
    }
    void *context = &backend->contexts[backend->started++];
    while (!try_send(backend, buffer, size, tag, context)) {
    }
}

void backend_receive(struct backend *backend, void *buffer, size_t size, uint64_t tag) {
    void *context = &backend->contexts[backend->started++];
    while (!try_receive(backend, buffer, size, tag, context)) {
    }
}

/* The flags are spelled out for each operation, so that no provider's default decides what is timed. */
static const uint64_t access_flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;

static bool try_copy(struct backend *backend, enum operation operation, void *local, size_t offset,
                     size_t size, void *context) {
    struct endpoint *at = &backend->endpoint;
    const struct fi_msg_rma message = {
        .msg_iov = &(struct iovec){local, size},
        .desc = &at->descriptor,
        .iov_count = 1,
        .addr = at->peer,
        .rma_iov = &(struct fi_rma_iov){at->peer_memory.start + offset, size, at->peer_memory.key},
        .rma_iov_count = 1,
        .context = context};
    return operation == WRITE ? accepted(backend, fi_writemsg(at->ep, &message, access_flags), "fi_writemsg")
                              : accepted(backend, fi_readmsg(at->ep, &message, FI_COMPLETION), "fi_readmsg");
}

static bool try_add(struct backend *backend, enum operation operation, uint64_t *terms, size_t offset,
                    void *context) {
    struct endpoint *at = &backend->endpoint;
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
    if (operation == ADD)
        return accepted(backend, fi_atomicmsg(at->ep, &message, access_flags), "fi_atomicmsg");
    struct fi_ioc fetched = {terms + 1, 1};
    return accepted(backend, fi_fetch_atomicmsg(at->ep, &message, &fetched, &at->descriptor, 1, access_flags),
                    "fi_fetch_atomicmsg");
}

void backend_access(struct backend *backend, enum operation operation, void *local, size_t offset,
                    size_t size) {
    void *context = &backend->contexts[backend->started++];
    const bool copies = operation == WRITE || operation == READ;
    while (copies ? !try_copy(backend, operation, local, offset, size, context)
                  : !try_add(backend, operation, local, offset, context)) {
    }
}

static bool try_collective(struct backend *backend, enum operation operation, const void *mine, void *result,
                           size_t size, void *context) {
    const struct endpoint *at = &backend->endpoint;
    if (operation == BARRIER)
        return accepted(backend, fi_barrier(at->ep, backend->group.address, context), "fi_barrier");
    if (operation != ALLREDUCE)
        quit(STATUS_UNSUPPORTED, "all-to-all is measured only through MPI");
    return accepted(backend,
                    fi_allreduce(at->ep, mine, size / sizeof(uint64_t), at->descriptor, result,
                                 at->descriptor, backend->group.address, FI_UINT64, FI_SUM, 0, context),
                    "fi_allreduce");
}

void backend_collective(struct backend *backend, enum operation operation, const void *mine, void *result,
                        size_t size) {
    void *context = &backend->contexts[backend->started++];
    while (!try_collective(backend, operation, mine, result, size, context)) {
    }
    backend_wait(backend);
}

double backend_insert_addresses(struct backend *backend, size_t count) {
    return addresses_insert(&backend->endpoint, backend->info->addr_format, count);
}

void backend_wait(struct backend *backend) {
    while (backend->completed < backend->started)
        backend_progress(backend);
    if (backend->completed > backend->started)
        quit(STATUS_FAILED, "%zu completions for %zu operations", backend->completed, backend->started);
    backend->started = 0;
    backend->completed = 0;
}

bool backend_park_receive(struct backend *backend, uint64_t tag) {
    bool parked = try_receive(backend, NULL, 0, tag, &backend->contexts[MAX_IN_FLIGHT + backend->parked]);
    backend->parked += parked;
    return parked;
}

bool backend_park_message(struct backend *backend, uint64_t tag) {
    return try_inject(backend, NULL, 0, tag);
}
