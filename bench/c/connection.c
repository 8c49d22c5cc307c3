#include "connection.h"

#include "support.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

enum { EVENT_TIMEOUT_MILLISECONDS = 10 * 1000 };

/* Returns the fi_info that comes with a request. */
static struct fi_info *await_event(struct fid_eq *eq, uint32_t expected) {
    uint32_t event = 0;
    struct fi_eq_cm_entry entry = {0};
    ssize_t result = fi_eq_sread(eq, &event, &entry, sizeof entry, EVENT_TIMEOUT_MILLISECONDS, 0);
    if (result == -FI_EAVAIL) {
        struct fi_eq_err_entry error = {0};
        TRY(fi_eq_readerr(eq, &error, 0));
        result = -error.err;
    }
    require_fabric(result, "waiting for the connection");
    if (event != expected)
        quit(STATUS_FAILED, "the event queue gave event %u in place of %u", event, expected);
    return entry.info;
}

static void enable(struct endpoint *endpoint, struct fi_info *info) {
    TRY(fi_endpoint(endpoint->domain, info, &endpoint->ep, NULL));
    TRY(fi_ep_bind(endpoint->ep, &endpoint->eq->fid, 0));
    TRY(fi_ep_bind(endpoint->ep, &endpoint->cq->fid, FI_TRANSMIT | FI_RECV));
    TRY(fi_enable(endpoint->ep));
}

static struct fid_pep *start_listening(struct endpoint *endpoint, struct fi_info *info) {
    struct fid_pep *listener = NULL;
    TRY(fi_passive_ep(endpoint->fabric, info, &listener, NULL));
    TRY(fi_pep_bind(listener, &endpoint->eq->fid, 0));
    TRY(fi_listen(listener));
    endpoint->name_length = sizeof endpoint->name;
    TRY(fi_getname(&listener->fid, &endpoint->name, &endpoint->name_length));
    return listener;
}

struct endpoint connection_open(struct fi_info *info, const struct pair *pair, void *memory, size_t bytes) {
    struct endpoint endpoint = {.peer = FI_ADDR_UNSPEC};
    struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_TAGGED, .size = COMPLETION_QUEUE_SIZE};
    TRY(fi_fabric(info->fabric_attr, &endpoint.fabric, NULL));
    TRY(fi_eq_open(endpoint.fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &endpoint.eq, NULL));
    TRY(fi_domain(endpoint.fabric, info, &endpoint.domain, NULL));
    TRY(fi_cq_open(endpoint.domain, &cq_attr, &endpoint.cq, NULL));

    struct fid_pep *listener = pair->rank == LEADER ? start_listening(&endpoint, info) : NULL;
    pair_exchange(pair, &endpoint.name, &endpoint.peer_name, sizeof endpoint.name);
    if (listener) {
        struct fi_info *request = await_event(endpoint.eq, FI_CONNREQ);
        enable(&endpoint, request);
        TRY(fi_accept(endpoint.ep, NULL, 0));
        fi_freeinfo(request);
    } else {
        enable(&endpoint, info);
        TRY(fi_connect(endpoint.ep, &endpoint.peer_name, NULL, 0));
    }
    await_event(endpoint.eq, FI_CONNECTED);
    pair_barrier(pair);
    if (listener)
        TRY(fi_close(&listener->fid));
    endpoint_register(&endpoint, info->domain_attr->mr_mode, CONNECTED_MESSAGES, memory, bytes);
    return endpoint;
}
