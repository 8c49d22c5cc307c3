/* Runs tagged messages and RMA through UCX, on whichever transports UCX_TLS names. */
#include "backend.h"

#include "support.h"

#include <stdio.h>
#include <string.h>
#include <ucp/api/ucp.h>

/* This is what a process must tell its peer. */
struct card {
    char address[2048];
    char remote_key[512];
    uint64_t start;
};

struct backend {
    const struct options *options;
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h endpoint;
    ucp_rkey_h remote_key;
    uint64_t remote_start;
    size_t pending;
    void *requests[MAX_IN_FLIGHT];
};

static void require_ucx(ucs_status_t status, const char *call) {
    if (status != UCS_OK)
        quit(STATUS_FAILED, "%s: %s", call, ucs_status_string(status));
}

#define TRY(call) require_ucx(call, #call)

struct backend *backend_create(const struct options *options) {
    struct backend *backend = allocate(sizeof *backend);
    backend->options = options;
    return backend;
}

static void copy_into(char *field, size_t room, const void *bytes, size_t length) {
    if (length > room)
        quit(STATUS_FAILED, "UCX has an address or a key of %zu bytes", length);
    memcpy(field, bytes, length);
}

static void expose(const struct backend *backend, void *memory, size_t bytes, struct card *card) {
    const ucp_mem_map_params_t mapping = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                        UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                          .address = memory,
                                          .length = bytes};
    ucp_mem_h region;
    void *key;
    size_t length;
    TRY(ucp_mem_map(backend->context, &mapping, &region));
    TRY(ucp_rkey_pack(backend->context, region, &key, &length));
    copy_into(card->remote_key, sizeof card->remote_key, key, length);
    ucp_rkey_buffer_release(key);
    card->start = (uintptr_t)memory;
}

void backend_connect(struct backend *backend, const struct pair *pair, void *memory, size_t bytes) {
    const bool has_rma = options_family(backend->options) == RMA;
    const ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = has_rma ? UCP_FEATURE_RMA : UCP_FEATURE_TAG};
    TRY(ucp_init(&wanted, NULL, &backend->context));
    TRY(ucp_worker_create(backend->context, &(ucp_worker_params_t){0}, &backend->worker));

    struct card own = {0};
    struct card peers;
    ucp_address_t *address;
    size_t length;
    TRY(ucp_worker_get_address(backend->worker, &address, &length));
    copy_into(own.address, sizeof own.address, address, length);
    ucp_worker_release_address(backend->worker, address);
    if (has_rma)
        expose(backend, memory, bytes, &own);
    pair_exchange(pair, &own, &peers, sizeof own);

    const ucp_ep_params_t to_peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                     .address = (const ucp_address_t *)peers.address};
    TRY(ucp_ep_create(backend->worker, &to_peer, &backend->endpoint));
    if (has_rma)
        TRY(ucp_ep_rkey_unpack(backend->endpoint, peers.remote_key, &backend->remote_key));
    backend->remote_start = peers.start;
}

void backend_describe(const struct backend *backend) {
    (void)backend;
    printf("ucx=%s", ucp_get_version_string());
}

void backend_progress(struct backend *backend) {
    ucp_worker_progress(backend->worker);
}

static const ucp_request_param_t plain = {0};

/* An operation that has completed at once has no request. */
static void keep(struct backend *backend, ucs_status_ptr_t request) {
    if (UCS_PTR_IS_PTR(request))
        backend->requests[backend->pending++] = request;
    else
        require_ucx(UCS_PTR_RAW_STATUS(request), "starting an operation");
}

void backend_send(struct backend *backend, const void *buffer, size_t size, uint64_t tag) {
    keep(backend, ucp_tag_send_nbx(backend->endpoint, buffer, size, tag, &plain));
}

void backend_receive(struct backend *backend, void *buffer, size_t size, uint64_t tag) {
    keep(backend, ucp_tag_recv_nbx(backend->worker, buffer, size, tag, UINT64_MAX, &plain));
}

void backend_access(struct backend *backend, enum operation operation, void *local, size_t offset,
                    size_t size) {
    const uint64_t remote = backend->remote_start + offset;
    if (operation == READ) {
        keep(backend, ucp_get_nbx(backend->endpoint, local, size, remote, backend->remote_key, &plain));
    } else if (operation == WRITE) {
        keep(backend, ucp_put_nbx(backend->endpoint, local, size, remote, backend->remote_key, &plain));
        /* A put by itself completes as soon as its buffer is free. */
        keep(backend, ucp_ep_flush_nbx(backend->endpoint, &plain));
    } else {
        quit(STATUS_UNSUPPORTED, "this program has no atomics");
    }
}

void backend_wait(struct backend *backend) {
    for (; backend->pending > 0; backend->pending--) {
        void *request = backend->requests[backend->pending - 1];
        while (ucp_request_check_status(request) == UCS_INPROGRESS)
            backend_progress(backend);
        require_ucx(ucp_request_check_status(request), "an operation");
        ucp_request_free(request);
    }
}

void backend_close(struct backend *backend) {
    if (backend->remote_key)
        ucp_rkey_destroy(backend->remote_key);
    ucp_worker_destroy(backend->worker);
}
