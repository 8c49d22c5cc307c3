#include "pair.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

const size_t sizes[SIZE_COUNT] = {1,     8,     49,    735,   4096,  4097,  8184,   8193,   12000,
                                  16384, 16385, 32768, 33016, 33017, 65536, 100001, 300000, LONG_MESSAGE};

void fail(const char *format, ...) {
    char reason[512];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    (void)fprintf(stderr, "failed: %s\n", reason);
    exit(EXIT_FAILURE);
}

static void note_failure(void *side, ucp_ep_h ep, ucs_status_t status) {
    (void)ep;
    ((struct side *)side)->failure = status;
}

void pair_make_worker(struct side *side) {
    CHECK(ucp_worker_create(side->context, &(ucp_worker_params_t){0}, &side->worker) == UCS_OK);
    ucp_address_t *mine = NULL;
    size_t length = 0;
    CHECK(ucp_worker_get_address(side->worker, &mine, &length) == UCS_OK && length <= sizeof side->theirs);
    CHECK(send(side->socket, mine, length, 0) > 0);
    CHECK(recv(side->socket, side->theirs, sizeof side->theirs, 0) > 0);
    ucp_worker_release_address(side->worker, mine);
}

void pair_connect_by(struct side *side, ucp_ep_params_t params) {
    if (!side->ignores_errors) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
        params.err_handler = (ucp_err_handler_t){note_failure, side};
    }
    CHECK(ucp_ep_create(side->worker, &params, &side->ep) == UCS_OK);
}

void pair_connect(struct side *side) {
    pair_connect_by(side, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                            .address = (ucp_address_t *)side->theirs});
}

bool pair_fork(struct side *side, bool sleeps) {
    int sockets[2];
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
    *side = (struct side){.child = fork(), .sleeps = sleeps};
    CHECK(side->child > 0 || (side->child == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0));
    side->socket = sockets[side->child == 0];
    close(sockets[side->child != 0]);
    return side->child != 0;
}

void pair_make_context(struct side *side) {
    const uint64_t features =
        UCP_FEATURE_TAG | UCP_FEATURE_RMA | (side->lacks_atomics ? 0 : UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64);
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                           .features = features | (side->sleeps ? UCP_FEATURE_WAKEUP : 0),
                           .mt_workers_shared = 1};
    CHECK(ucp_init(&params, NULL, &side->context) == UCS_OK);
}

bool pair_open(struct side *side, bool sleeps) {
    const bool is_parent = pair_fork(side, sleeps);
    pair_make_context(side);
    pair_make_worker(side);
    return is_parent;
}

void pair_start(struct side *side, bool sleeps) {
    pair_open(side, sleeps);
    pair_connect(side);
}

void pair_meet(struct side *side) {
    char byte = 0;
    CHECK(send(side->socket, &byte, 1, 0) == 1);
    ssize_t count = 0;
    while ((count = recv(side->socket, &byte, 1, MSG_DONTWAIT)) < 0)
        ucp_worker_progress(side->worker);
    CHECK(count == 1);
}

void pair_step(struct side *side) {
    if (ucp_worker_progress(side->worker) == 0 && side->sleeps)
        CHECK(ucp_worker_wait(side->worker) == UCS_OK);
}

ucs_status_t pair_wait(struct side *side, ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    while (ucp_request_check_status(request) == UCS_INPROGRESS)
        pair_step(side);
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

unsigned char *pattern(size_t size, unsigned seed) {
    unsigned char *bytes = malloc(size + 1);
    CHECK(bytes);
    for (size_t index = 0; index < size; index++)
        bytes[index] = (unsigned char)(index % 251 + (seed >> (index % 4 * 8)));
    return bytes;
}

ucs_status_ptr_t pair_send(struct side *side, const void *bytes, size_t size) {
    return ucp_tag_send_nbx(side->ep, bytes, size, TAG, &(ucp_request_param_t){0});
}

ucs_status_ptr_t pair_receive(struct side *side, void *bytes, size_t size) {
    return ucp_tag_recv_nbx(side->worker, bytes, size, TAG, ~0ul, &(ucp_request_param_t){0});
}

ucs_status_t pair_flush(struct side *side) {
    return pair_wait(side, ucp_ep_flush_nbx(side->ep, &(ucp_request_param_t){0}));
}

void pair_abandon(struct side *side) {
    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    if (side->ep)
        pair_wait(side,
                  ucp_ep_close_nbx(side->ep, side->ignores_errors ? &(ucp_request_param_t){0} : &force));
    side->ep = NULL;
}

void pair_send_pattern(struct side *side, size_t size, unsigned seed) {
    unsigned char *bytes = pattern(size, seed);
    CHECK(pair_wait(side, pair_send(side, bytes, size)) == UCS_OK);
    free(bytes);
}

void pair_receive_pattern(struct side *side, size_t size, unsigned seed) {
    unsigned char *expected = pattern(size, seed), *bytes = pattern(size, ~seed);
    CHECK(pair_wait(side, pair_receive(side, bytes, size)) == UCS_OK && memcmp(bytes, expected, size) == 0);
    free(bytes);
    free(expected);
}

void pair_finish(struct side *side) {
    bool has_failed = side->failure != UCS_OK;
    if (!has_failed) {
        CHECK(!side->ep || pair_flush(side) == UCS_OK);
        pair_meet(side);
    }
    pair_abandon(side);
    ucp_worker_destroy(side->worker);
    ucp_cleanup(side->context);
    int status = 0;
    CHECK(side->child == 0 || (waitpid(side->child, &status, 0) > 0 && (has_failed || status == 0)));
}
