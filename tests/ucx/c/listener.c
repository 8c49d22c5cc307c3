/* Connections by socket address, between the pretend hosts. The program starts on the first. */
#include "pair.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>

static void accept_client(ucp_conn_request_h request, void *side) {
    pair_connect_by(
        side, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request});
}

/* The child listens at `ip`, on `host`. Each side prints how many bytes it has received. */
static void connect_and_exchange(const char *host, const char *ip) {
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(13337), .sin_addr = {inet_addr(ip)}};
    const ucs_sock_addr_t place = {(struct sockaddr *)&address, sizeof address};
    struct side side;
    const bool is_client = pair_fork(&side, false);
    CHECK(is_client || setns(open(host, O_RDONLY), CLONE_NEWNET) == 0);
    pair_make_context(&side);
    pair_make_worker(&side);
    ucp_listener_h listener = NULL;
    const ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                        UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                          .sockaddr = place,
                                          .conn_handler = {accept_client, &side}};
    CHECK(is_client || ucp_listener_create(side.worker, &params, &listener) == UCS_OK);
    pair_meet(&side);
    if (is_client)
        pair_connect_by(
            &side, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                                     .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                                     .sockaddr = place});
    while (!side.ep)
        pair_step(&side);
    size_t received = 0;
    for (unsigned turn = 0; turn < 2 * SIZE_COUNT; turn++) {
        if ((turn % 2 == 0) == is_client) {
            pair_send_pattern(&side, sizes[turn / 2], turn);
        } else {
            pair_receive_pattern(&side, sizes[turn / 2], turn);
            received += sizes[turn / 2];
        }
    }
    printf("bytes=%zu\n", received);
    if (listener)
        ucp_listener_destroy(listener);
    pair_finish(&side);
}

SCENARIO(a_client_reaches_a_local_listener) {
    connect_and_exchange("/run/netns/host-a", "198.18.0.1");
}

SCENARIO(a_client_reaches_a_remote_listener) {
    connect_and_exchange("/run/netns/host-b", "198.18.0.2");
}
