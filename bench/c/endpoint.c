#include "endpoint.h"

#include "support.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const uint64_t family_capabilities[] = {
    [RMA] = FI_RMA, [ATOMICS] = FI_ATOMIC, [COLLECTIVES] = FI_COLLECTIVE, [DEVICE_MESSAGES] = FI_HMEM};

void require_fabric(ssize_t result, const char *call) {
    if (result < 0)
        quit(STATUS_FAILED, "%s: %s", call, fi_strerror((int)-result));
}

static bool is_one_sided(enum family family) {
    return family == RMA || family == ATOMICS;
}

struct fi_info *endpoint_find(enum family family) {
    const char *listed = getenv("FI_PROVIDER");
    if (!listed || !*listed)
        quit(STATUS_USAGE, "set FI_PROVIDER to the provider to measure");
    char provider[64];
    (void)snprintf(provider, sizeof provider, "%.*s", (int)strcspn(listed, ","), listed);

    struct fi_info *hints = fi_allocinfo();
    if (!hints)
        quit(STATUS_FAILED, "fi_allocinfo: out of memory");
    const bool is_connected = family == CONNECTED_MESSAGES;
    const uint64_t messages = family == UNTAGGED_MESSAGES ? FI_MSG : FI_TAGGED;
    hints->caps = is_connected ? FI_MSG : messages | FI_DIRECTED_RECV | family_capabilities[family];
    if (is_one_sided(family))
        hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = is_connected ? FI_EP_MSG : FI_EP_RDM;
    hints->tx_attr->msg_order = FI_ORDER_SAS;
    hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->domain_attr->threading = family == THREADED_MESSAGES ? FI_THREAD_COMPLETION : FI_THREAD_DOMAIN;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->mr_mode =
        FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT | FI_MR_HMEM;
    hints->fabric_attr->prov_name = strdup(provider);

    struct fi_info *info = NULL;
    int result = fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info);
    fi_freeinfo(hints);
    /* Asked for what it lacks, a provider may come back under a utility provider, which is another contender.
     */
    if (family != MESSAGES &&
        (result == -FI_ENODATA || (result == 0 && strcmp(info->fabric_attr->prov_name, provider) != 0)))
        quit(STATUS_UNSUPPORTED, "fi_getinfo finds no provider \"%s\" with this operation", provider);
    if (result < 0)
        quit(STATUS_FAILED, "fi_getinfo for provider \"%s\": %s", provider, fi_strerror(-result));
    return info;
}

void endpoint_register(struct endpoint *endpoint, int mr_mode, enum family family, void *memory,
                       size_t bytes) {
    if (!is_one_sided(family) && !(mr_mode & FI_MR_LOCAL))
        return;
    uint64_t access = FI_SEND | FI_RECV;
    if (is_one_sided(family))
        access |= FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    TRY(fi_mr_reg(endpoint->domain, memory, bytes, access, 0, 0, 0, &endpoint->region, NULL));
    if (mr_mode & FI_MR_ENDPOINT) {
        TRY(fi_mr_bind(endpoint->region, &endpoint->ep->fid, 0));
        TRY(fi_mr_enable(endpoint->region));
    }
    endpoint->descriptor = fi_mr_desc(endpoint->region);
    endpoint->exposed.start = mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)memory : 0;
    endpoint->exposed.key = fi_mr_key(endpoint->region);
}

fi_addr_t endpoint_insert(const struct endpoint *endpoint, const struct name *name) {
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    if (fi_av_insert(endpoint->av, name, 1, &address, 0, NULL) != 1)
        quit(STATUS_FAILED, "fi_av_insert refused another process's name");
    return address;
}

void endpoint_exchange_names(struct endpoint *endpoint, const struct pair *pair) {
    pair_exchange(pair, &endpoint->name, &endpoint->peer_name, sizeof endpoint->name);
    pair_exchange(pair, &endpoint->exposed, &endpoint->peer_memory, sizeof endpoint->exposed);
    /* A collective group needs every member's name, in the same order everywhere. */
    for (enum rank rank = LEADER; rank <= FOLLOWER; rank++)
        if (rank != pair->rank)
            endpoint->peer = endpoint_insert(endpoint, &endpoint->peer_name);
        else if (endpoint->eq)
            endpoint_insert(endpoint, &endpoint->name);
    /* A directed receive need not match what arrived before its sender was inserted. */
    pair_barrier(pair);
}

struct endpoint endpoint_open(struct fi_info *info, enum family family, void *memory, size_t bytes) {
    struct endpoint bare = {0};
    TRY(fi_fabric(info->fabric_attr, &bare.fabric, NULL));
    TRY(fi_domain(bare.fabric, info, &bare.domain, NULL));
    return endpoint_open_beside(&bare, info, family, memory, bytes);
}

struct endpoint endpoint_open_beside(const struct endpoint *first, struct fi_info *info, enum family family,
                                     void *memory, size_t bytes) {
    struct endpoint endpoint = {.fabric = first->fabric, .domain = first->domain};
    struct fi_av_attr av_attr = {.type = FI_AV_TABLE, .count = 2};
    struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_TAGGED, .size = COMPLETION_QUEUE_SIZE};
    if (family == AWAITED_MESSAGES)
        cq_attr.wait_obj = FI_WAIT_UNSPEC;
    TRY(fi_av_open(endpoint.domain, &av_attr, &endpoint.av, NULL));
    TRY(fi_cq_open(endpoint.domain, &cq_attr, &endpoint.cq, NULL));
    TRY(fi_endpoint(endpoint.domain, info, &endpoint.ep, NULL));
    TRY(fi_ep_bind(endpoint.ep, &endpoint.av->fid, 0));
    TRY(fi_ep_bind(endpoint.ep, &endpoint.cq->fid, FI_TRANSMIT | FI_RECV));
    if (family == COLLECTIVES) {
        TRY(fi_eq_open(endpoint.fabric, &(struct fi_eq_attr){0}, &endpoint.eq, NULL));
        TRY(fi_ep_bind(endpoint.ep, &endpoint.eq->fid, 0));
    }
    TRY(fi_enable(endpoint.ep));
    endpoint_register(&endpoint, info->domain_attr->mr_mode, family, memory, bytes);
    endpoint.name_length = sizeof endpoint.name;
    TRY(fi_getname(&endpoint.ep->fid, &endpoint.name, &endpoint.name_length));
    return endpoint;
}

static _Noreturn void report_error(const struct endpoint *endpoint) {
    struct fi_cq_err_entry error = {0};
    char text[256] = {0};
    TRY(fi_cq_readerr(endpoint->cq, &error, 0));
    quit(STATUS_FAILED, "an operation failed: %s (%s)", fi_strerror(error.err),
         fi_cq_strerror(endpoint->cq, error.prov_errno, error.err_data, text, sizeof text));
}

size_t endpoint_read(const struct endpoint *endpoint, struct fi_cq_tagged_entry *entries, int milliseconds) {
    ssize_t count = milliseconds
                        ? fi_cq_sread(endpoint->cq, entries, COMPLETIONS_PER_READ, NULL, milliseconds)
                        : fi_cq_read(endpoint->cq, entries, COMPLETIONS_PER_READ);
    if (count > 0)
        return (size_t)count;
    if (count == -FI_EAVAIL)
        report_error(endpoint);
    if (count != -FI_EAGAIN)
        require_fabric(count, "fi_cq_read");
    return 0;
}

size_t endpoint_poll(const struct endpoint *endpoint) {
    struct fi_cq_tagged_entry entries[COMPLETIONS_PER_READ];
    return endpoint_read(endpoint, entries, 0);
}

void endpoint_close_beside(const struct endpoint *endpoint) {
    TRY(fi_close(&endpoint->ep->fid));
    if (endpoint->region)
        TRY(fi_close(&endpoint->region->fid));
    TRY(fi_close(&endpoint->cq->fid));
    if (endpoint->av)
        TRY(fi_close(&endpoint->av->fid));
}

void endpoint_close(const struct endpoint *endpoint) {
    endpoint_close_beside(endpoint);
    TRY(fi_close(&endpoint->domain->fid));
    if (endpoint->eq)
        TRY(fi_close(&endpoint->eq->fid));
    TRY(fi_close(&endpoint->fabric->fid));
}
