/* Opens a libfabric endpoint with one peer, the way an MPI opens it. */
#pragma once

#include "pair.h"

#include <rdma/fi_domain.h>

#define TRY(call) require_fabric(call, #call)

enum { COMPLETION_QUEUE_SIZE = 1024, COMPLETIONS_PER_READ = 16 };

struct name {
    char bytes[256];
};

/* A peer needs these to address registered memory. */
struct remote_memory {
    uint64_t start;
    uint64_t key;
};

struct endpoint {
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    /* This is NULL unless the endpoint is connected, or opened for collectives. */
    struct fid_eq *eq;
    /* Both are NULL unless the provider or the peer needs the buffers registered. */
    struct fid_mr *region;
    void *descriptor;
    struct remote_memory exposed;
    struct name name;
    size_t name_length;
    /* These three come from endpoint_exchange_names. */
    fi_addr_t peer;
    struct name peer_name;
    struct remote_memory peer_memory;
};

/* Fails with libfabric's text if `result` is negative. */
void require_fabric(ssize_t result, const char *call);

/* Returns the fi_info of the first provider that FI_PROVIDER lists. Any others are there for that one to use.
 */
struct fi_info *endpoint_find(enum family family);

struct endpoint endpoint_open(struct fi_info *info, enum family family, void *memory, size_t bytes);

/* Opens another endpoint in the domain of `first`, with its own address vector and completion queue. */
struct endpoint endpoint_open_beside(const struct endpoint *first, struct fi_info *info, enum family family,
                                     void *memory, size_t bytes);

/* Registers the buffers, if the provider or the peer needs that. */
void endpoint_register(struct endpoint *endpoint, int mr_mode, enum family family, void *memory,
                       size_t bytes);

fi_addr_t endpoint_insert(const struct endpoint *endpoint, const struct name *name);

/* Exchanges names and remote keys with the other process, and inserts its name. */
void endpoint_exchange_names(struct endpoint *endpoint, const struct pair *pair);

/* Makes progress, and returns how many operations completed. Fails if one has failed. */
size_t endpoint_poll(const struct endpoint *endpoint);

/* This is like endpoint_poll, but also gives up to COMPLETIONS_PER_READ entries. An endpoint for
 * AWAITED_MESSAGES can sleep for some milliseconds until the first comes. */
size_t endpoint_read(const struct endpoint *endpoint, struct fi_cq_tagged_entry *entries, int milliseconds);

/* Leaves the domain open. */
void endpoint_close_beside(const struct endpoint *endpoint);

void endpoint_close(const struct endpoint *endpoint);
