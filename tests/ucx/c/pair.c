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

enum { TAG = 7 };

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

static void swap_addresses(struct side *side) {
    ucp_address_t *mine = NULL;
    size_t length = 0;
    CHECK(ucp_worker_get_address(side->worker, &mine, &length) == UCS_OK && length <= sizeof side->theirs);
    CHECK(send(side->socket, mine, length, 0) > 0);
    CHECK(recv(side->socket, side->theirs, sizeof side->theirs, 0) > 0);
    ucp_worker_release_address(side->worker, mine);
}

void pair_connect(struct side *side) {
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .address = (ucp_address_t *)side->theirs,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = {note_failure, side}};
    CHECK(ucp_ep_create(side->worker, &params, &side->ep) == UCS_OK);
}

bool pair_open(struct side *side, bool sleeps) {
    int sockets[2];
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
    *side = (struct side){.child = fork(), .sleeps = sleeps};
    CHECK(side->child > 0 || (side->child == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0));
    side->socket = sockets[side->child == 0];
    close(sockets[side->child != 0]);
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_TAG | (sleeps ? UCP_FEATURE_WAKEUP : 0)};
    CHECK(ucp_init(&params, NULL, &side->context) == UCS_OK);
    CHECK(ucp_worker_create(side->context, &(ucp_worker_params_t){0}, &side->worker) == UCS_OK);
    swap_addresses(side);
    return side->child != 0;
}

void pair_start(struct side *side, bool sleeps) {
    pair_open(side, sleeps);
    pair_connect(side);
}

void pair_meet(struct side *side) {
    char byte = 0;
    CHECK(send(side->socket, &byte, 1, 0) == 1);
    while (recv(side->socket, &byte, 1, MSG_DONTWAIT) != 1)
        ucp_worker_progress(side->worker);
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

void pair_send_pattern(struct side *side, size_t size, unsigned seed) {
    unsigned char *bytes = pattern(size, seed);
    CHECK(pair_wait(side, pair_send(side, bytes, size)) == UCS_OK);
    free(bytes);
}

void pair_receive_pattern(struct side *side, size_t size, unsigned seed) {
    unsigned char *expected = pattern(size, seed), *bytes = pattern(size, ~seed);
    void *request = ucp_tag_recv_nbx(side->worker, bytes, size, TAG, ~0ul, &(ucp_request_param_t){0});
    CHECK(pair_wait(side, request) == UCS_OK && memcmp(bytes, expected, size) == 0);
    free(bytes);
    free(expected);
}

void pair_finish(struct side *side) {
    bool has_failed = side->failure != UCS_OK;
    if (!has_failed) {
        CHECK(pair_wait(side, ucp_ep_flush_nbx(side->ep, &(ucp_request_param_t){0})) == UCS_OK);
        pair_meet(side);
    }
    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    pair_wait(side, ucp_ep_close_nbx(side->ep, &force));
    ucp_worker_destroy(side->worker);
    ucp_cleanup(side->context);
    int status = 0;
    CHECK(side->child == 0 || (waitpid(side->child, &status, 0) > 0 && (has_failed || status == 0)));
}
