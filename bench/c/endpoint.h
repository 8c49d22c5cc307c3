/* A libfabric endpoint with one peer, opened the way an MPI opens it. */
#pragma once

#include "pair.h"

#include <rdma/fi_domain.h>

struct endpoint {
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    /* Both NULL unless the provider needs local buffers registered. */
    struct fid_mr *region;
    void *descriptor;
    fi_addr_t peer;
};

/* Fails with libfabric's text if `result` is negative. */
void require_fabric(ssize_t result, const char *call);

struct fi_info *endpoint_find(const char *provider);

struct endpoint endpoint_open(struct fi_info *info, const struct pair *pair, void *memory, size_t bytes);

/* Fails with the error entry at the head of the completion queue. */
_Noreturn void endpoint_report_error(const struct endpoint *endpoint);

void endpoint_close(const struct endpoint *endpoint);
