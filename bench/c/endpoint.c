#include "endpoint.h"

#include "support.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <string.h>

#define TRY(call) require_fabric(call, #call)

enum { MAX_NAME = 256, COMPLETION_QUEUE_SIZE = 1024 };

void require_fabric(ssize_t result, const char *call) {
    if (result < 0)
        quit(STATUS_FAILED, "%s: %s", call, fi_strerror((int)-result));
}

struct fi_info *endpoint_find(const char *provider) {
    struct fi_info *hints = fi_allocinfo();
    if (!hints)
        quit(STATUS_FAILED, "fi_allocinfo: out of memory");
    hints->caps = FI_TAGGED | FI_DIRECTED_RECV;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = FI_ORDER_SAS;
    hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->mr_mode =
        FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
    hints->fabric_attr->prov_name = strdup(provider);

    struct fi_info *info = NULL;
    int result = fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info);
    fi_freeinfo(hints);
    if (result < 0)
        quit(STATUS_FAILED, "fi_getinfo for provider \"%s\": %s", provider, fi_strerror(-result));
    return info;
}

static void register_memory(struct endpoint *endpoint, int mr_mode, void *memory, size_t bytes) {
    TRY(fi_mr_reg(endpoint->domain, memory, bytes, FI_SEND | FI_RECV, 0, 0, 0, &endpoint->region, NULL));
    if (mr_mode & FI_MR_ENDPOINT) {
        TRY(fi_mr_bind(endpoint->region, &endpoint->ep->fid, 0));
        TRY(fi_mr_enable(endpoint->region));
    }
    endpoint->descriptor = fi_mr_desc(endpoint->region);
}

static void meet_peer(struct endpoint *endpoint, const struct pair *pair) {
    char mine[MAX_NAME] = {0};
    char theirs[MAX_NAME];
    size_t length = sizeof mine;
    TRY(fi_getname(&endpoint->ep->fid, mine, &length));
    pair_exchange(pair, mine, theirs, sizeof mine);
    if (fi_av_insert(endpoint->av, theirs, 1, &endpoint->peer, 0, NULL) != 1)
        quit(STATUS_FAILED, "fi_av_insert refused the other process's name");
    /* A directed receive need not match what arrived before its sender was inserted. */
    pair_barrier(pair);
}

struct endpoint endpoint_open(struct fi_info *info, const struct pair *pair, void *memory, size_t bytes) {
    struct endpoint endpoint = {0};
    struct fi_av_attr av_attr = {.type = FI_AV_TABLE, .count = 2};
    struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_TAGGED, .size = COMPLETION_QUEUE_SIZE};
    TRY(fi_fabric(info->fabric_attr, &endpoint.fabric, NULL));
    TRY(fi_domain(endpoint.fabric, info, &endpoint.domain, NULL));
    TRY(fi_av_open(endpoint.domain, &av_attr, &endpoint.av, NULL));
    TRY(fi_cq_open(endpoint.domain, &cq_attr, &endpoint.cq, NULL));
    TRY(fi_endpoint(endpoint.domain, info, &endpoint.ep, NULL));
    TRY(fi_ep_bind(endpoint.ep, &endpoint.av->fid, 0));
    TRY(fi_ep_bind(endpoint.ep, &endpoint.cq->fid, FI_TRANSMIT | FI_RECV));
    TRY(fi_enable(endpoint.ep));
    if (info->domain_attr->mr_mode & FI_MR_LOCAL)
        register_memory(&endpoint, info->domain_attr->mr_mode, memory, bytes);
    meet_peer(&endpoint, pair);
    return endpoint;
}

void endpoint_report_error(const struct endpoint *endpoint) {
    struct fi_cq_err_entry error = {0};
    char text[256] = {0};
    TRY(fi_cq_readerr(endpoint->cq, &error, 0));
    quit(STATUS_FAILED, "an operation failed: %s (%s)", fi_strerror(error.err),
         fi_cq_strerror(endpoint->cq, error.prov_errno, error.err_data, text, sizeof text));
}

void endpoint_close(const struct endpoint *endpoint) {
    TRY(fi_close(&endpoint->ep->fid));
    if (endpoint->region)
        TRY(fi_close(&endpoint->region->fid));
    TRY(fi_close(&endpoint->cq->fid));
    TRY(fi_close(&endpoint->av->fid));
    TRY(fi_close(&endpoint->domain->fid));
    TRY(fi_close(&endpoint->fabric->fid));
}
