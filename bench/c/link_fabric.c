/* Tagged messages through whichever libfabric provider FI_PROVIDER names. */
#include "link.h"

#include "endpoint.h"
#include "support.h"

#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>

enum { COMPLETIONS_PER_READ = 16 };

struct link {
    struct endpoint endpoint;
    size_t inject_size;
    fi_addr_t source;
    uint64_t ignore;
    /* Operations since the last link_wait. */
    size_t started;
    size_t completed;
    size_t parked;
    bool any_source;
    const char *provider;
    struct fi_info *info;
    /* One for each operation in flight, then one for each parked receive. */
    struct fi_context2 contexts[];
};

struct link *link_create(const struct options *options) {
    struct link *link = allocate(sizeof *link + (MAX_IN_FLIGHT + options->posted) * sizeof *link->contexts);
    link->ignore = options->ignore_bits ? IGNORABLE_TAG_BITS : 0;
    link->any_source = options->any_source;
    link->provider = getenv("FI_PROVIDER");
    if (!link->provider || !*link->provider)
        quit(STATUS_USAGE, "set FI_PROVIDER to the provider to measure");
    return link;
}

void link_load(struct link *link) {
    link->info = endpoint_find(link->provider);
}

void link_connect(struct link *link, const struct pair *pair, void *memory, size_t bytes) {
    link->endpoint = endpoint_open(link->info, pair, memory, bytes);
    link->inject_size = link->info->tx_attr->inject_size;
    link->source = link->any_source ? FI_ADDR_UNSPEC : link->endpoint.peer;
}

void link_describe(const struct link *link) {
    printf("provider=%s libfabric=%u.%u", link->info->fabric_attr->prov_name, FI_MAJOR(fi_version()),
           FI_MINOR(fi_version()));
}

void link_close(struct link *link) {
    endpoint_close(&link->endpoint);
    fi_freeinfo(link->info);
}

void link_progress(struct link *link) {
    struct fi_cq_tagged_entry entries[COMPLETIONS_PER_READ];
    ssize_t count = fi_cq_read(link->endpoint.cq, entries, COMPLETIONS_PER_READ);
    if (count > 0)
        link->completed += (size_t)count;
    else if (count == -FI_EAVAIL)
        endpoint_report_error(&link->endpoint);
    else if (count != -FI_EAGAIN)
        require_fabric(count, "fi_cq_read");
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
