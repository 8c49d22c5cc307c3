// Making connections, and failing to. Rank 0 is the server.
#include <arpa/inet.h>
#include <poll.h>

#include "../harness/scenario.h"

static void check_refused(struct node *connection, const char *data) {
    struct cm_event event = next_cm_event(connection);
    CHECK_EQ(event.error, FI_ECONNREFUSED);
    CHECK(event.fid == &connection->ep->fid);
    CHECK_EQ(event.length, strlen(data));
    OK(memcmp(event.data, data, event.length));
    sibling_close(connection);
}

static void converse_and_leave(struct site site, struct node *connection) {
    converse(connection, 0);
    disconnect_pair(connection);
    site_leave(site);
}

static struct sockaddr_in name_of(fid_t fid) {
    struct sockaddr_in name;
    size_t length = sizeof name;
    OK(fi_getname(fid, &name, &length));
    CHECK_EQ(length, sizeof name);
    return name;
}

static void trade_private_data(struct options options) {
    struct site site = site_open(options);
    char data[PRIVATE_DATA + 1];
    struct node *connection;
    pattern_fill(data, sizeof data, rank, 0);
    if (rank == 0) {
        struct cm_event request = expect_cm_event(site.node, FI_CONNREQ);
        CHECK(request.fid == &site.listener->fid);
        CHECK_EQ(request.length, PRIVATE_DATA);
        pattern_check(request.data, PRIVATE_DATA, 1, 0);
        connection = connection_open(site.node, request.info);
        OK(fi_accept(connection->ep, data, sizeof data));
        CHECK_EQ(expect_cm_event(connection, FI_CONNECTED).length, 0);
        CHECK_EQ(name_of(&connection->ep->fid).sin_port, name_of(&site.listener->fid).sin_port);
    } else {
        connection = connection_open(site.node, NULL);
        OK(fi_connect(connection->ep, name_slot(0), data, sizeof data));
        struct cm_event connected = expect_cm_event(connection, FI_CONNECTED);
        CHECK_EQ(connected.length, PRIVATE_DATA);
        pattern_check(connected.data, PRIVATE_DATA, 0, 0);
        publish_name(connection, 1);
    }
    barrier(connection);
    struct sockaddr_in peer;
    OK(fi_getpeer(connection->ep, &peer, &(size_t){sizeof peer}));
    OK(memcmp(&peer, name_slot(1 - rank), sizeof peer));
    converse_and_leave(site, connection);
}

SCENARIO(private_data_goes_both_ways, .ranks = 2, .lossy = true, .may_warn = "private data are cut to 256") {
    trade_private_data((struct options){0});
}

SCENARIO(both_sides_may_sleep, .ranks = 2, .may_warn = "private data are cut to 256") {
    trade_private_data((struct options){.wait_obj = FI_WAIT_UNSPEC});
}

SCENARIO(a_request_wakes_a_descriptor, .ranks = 2) {
    struct site site = MEET_TO_CONNECT(.wait_obj = FI_WAIT_FD);
    struct pollfd descriptor = {.events = POLLIN};
    OK(fi_control(&site.node->eq->fid, FI_GETWAIT, &descriptor.fd));
    if (rank == 0)
        OK(fi_trywait(site.node->fabric, &(fid_t){&site.node->eq->fid}, 1));
    barrier(NULL);
    if (rank == 0)
        CHECK_EQ(poll(&descriptor, 1, 20000), 1);
    converse_and_leave(site, connect_pair(site));
}

SCENARIO(a_rejection_brings_its_reason, .ranks = 2, .may_warn = "not that of an unanswered") {
    struct site site = MEET_TO_CONNECT();
    if (rank == 0) {
        struct fi_info *request = expect_cm_event(site.node, FI_CONNREQ).info;
        OK(fi_reject(site.listener, request->handle, "full", 4));
        CHECK_EQ(fi_reject(site.listener, request->handle, NULL, 0), -FI_EINVAL);
        fi_freeinfo(request);

        request = expect_cm_event(site.node, FI_CONNREQ).info;
        OK(fi_close(request->handle));
        fi_freeinfo(request);

        sibling_close(connection_open(site.node, expect_cm_event(site.node, FI_CONNREQ).info));
    } else {
        check_refused(start_connecting(site.node, NULL, 0), "full");
        note("the request is closed");
        check_refused(start_connecting(site.node, NULL, 0), "");
        note("its endpoint is closed");
        check_refused(start_connecting(site.node, NULL, 0), "");
    }
    converse_and_leave(site, connect_pair(site));
}

SCENARIO(an_answered_handle_names_no_later_request, .ranks = 2, .may_warn = "unanswered") {
    struct site site = MEET_TO_CONNECT();
    struct node *connection;
    if (rank == 0) {
        struct fi_info *first = expect_cm_event(site.node, FI_CONNREQ).info;
        struct node *rejected = connection_open(site.node, fi_dupinfo(first));
        OK(fi_reject(site.listener, first->handle, NULL, 0));
        struct fi_info *second = expect_cm_event(site.node, FI_CONNREQ).info;
        CHECK_EQ(fi_reject(site.listener, first->handle, NULL, 0), -FI_EINVAL);
        CHECK_EQ(fi_close(first->handle), -FI_EINVAL);
        CHECK_EQ(fi_endpoint(site.node->domain, first, &(struct fid_ep *){0}, NULL), -FI_EINVAL);
        CHECK_EQ(fi_accept(rejected->ep, NULL, 0), -FI_EINVAL);
        sibling_close(rejected);
        fi_freeinfo(first);
        connection = connection_open(site.node, second);
        OK(fi_accept(connection->ep, NULL, 0));
    } else {
        check_refused(start_connecting(site.node, NULL, 0), "");
        connection = start_connecting(site.node, NULL, 0);
    }
    expect_cm_event(connection, FI_CONNECTED);
    converse_and_leave(site, connection);
}

static void listen_again(struct site *site) {
    site->listener = listener_open(site->node);
    OK(fi_setname(&site->listener->fid, name_slot(0), sizeof(struct sockaddr_in)));
    OK(fi_listen(site->listener));
}

SCENARIO(a_forgotten_request_does_not_keep_the_port, .ranks = 2) {
    struct site site = MEET_TO_CONNECT();
    if (rank == 0) {
        fi_freeinfo(expect_cm_event(site.node, FI_CONNREQ).info);
        OK(fi_close(&site.listener->fid));
        listen_again(&site);
    } else {
        check_refused(start_connecting(site.node, NULL, 0), "");
    }
    barrier(site.node);
    converse_and_leave(site, connect_pair(site));
}

// If each close waited for it, the watchdog would end the test.
SCENARIO(a_stopped_client_holds_up_no_close, ON_TWO_HOSTS, .may_warn = "has not acknowledged|" PEER_DIED) {
    enum { CONNECTIONS = 1000 };
    struct site site = MEET_TO_CONNECT();
    struct node *connections[CONNECTIONS];
    for (int i = 0; i < CONNECTIONS; i++)
        connections[i] = connect_pair(site);
    if (rank == 1) {
        start_connecting(site.node, NULL, 0);
        await_turn(site.node);
    }
    struct fi_info *request = expect_cm_event(site.node, FI_CONNREQ).info;
    stop_rank(1);
    OK(fi_reject(site.listener, request->handle, NULL, 0));
    fi_freeinfo(request);
    OK(fi_close(&site.listener->fid));
    for (int i = 0; i < CONNECTIONS; i++)
        sibling_close(connections[i]);
    kill_rank(1);
    node_close(site.node);
}

// The second listener has the first's address, to which the client may still have a session.
SCENARIO(a_listener_can_come_and_go, .ranks = 2) {
    struct site site = MEET_TO_CONNECT();
    struct node *first = connect_pair(site);
    if (rank == 0)
        OK(fi_close(&site.listener->fid));
    barrier(first);
    if (rank == 1)
        check_refused(start_connecting(site.node, NULL, 0), "");
    barrier(first);
    if (rank == 0) {
        site.listener = listener_open(site.node);
        OK(fi_setname(&site.listener->fid, name_slot(0), sizeof(struct sockaddr_in)));
    }
    barrier(first);
    note("it has the address, but does not listen");
    if (rank == 1)
        check_refused(start_connecting(site.node, NULL, 0), "");
    barrier(first);
    if (rank == 0)
        OK(fi_listen(site.listener));
    barrier(first);
    struct node *second = connect_pair(site);
    converse(first, 0);
    disconnect_pair(first);
    converse_and_leave(site, second);
}

// The client gives its session with the listener up after a second, and each request meets that in another
// state.
SCENARIO(requests_may_come_at_any_interval, .ranks = 2, .needs_real_speed = true) {
    struct site site = MEET_TO_CONNECT();
    for (int round = 0; round < 4; round++) {
        disconnect_pair(connect_pair(site));
        progress_for(site.node, 0.4 * round);
    }
    converse_and_leave(site, connect_pair(site));
}

SCENARIO(a_closed_listener_leaves_only_the_requests_that_were_read, .ranks = 2) {
    struct site site = MEET_TO_CONNECT();
    struct node *connection;
    if (rank == 0) {
        struct fi_info *request = expect_cm_event(site.node, FI_CONNREQ).info;
        await_turn(NULL);
        progress_for(site.node, 0.3);
        OK(fi_close(&site.listener->fid));
        site.listener = NULL;
        expect_no_cm_event(site.node);
        await_turn(NULL);
        connection = connection_open(site.node, request);
        OK(fi_accept(connection->ep, NULL, 0));
    } else {
        connection = start_connecting(site.node, NULL, 0);
        struct node *unread = start_connecting(site.node, NULL, 0);
        give_turn(0);
        check_refused(unread, "");
        give_turn(0);
    }
    expect_cm_event(connection, FI_CONNECTED);
    converse_and_leave(site, connection);
}

SCENARIO(requests_beyond_the_backlog_are_refused, .ranks = 2) {
    struct site site = MEET_TO_CONNECT();
    struct node *connection;
    if (rank == 0)
        OK(fi_control(&site.listener->fid, FI_BACKLOG, &(int){1}));
    barrier(NULL);
    if (rank == 0) {
        await_turn(NULL);
        connection = start_accepting(site.node);
    } else {
        connection = start_connecting(site.node, NULL, 0);
        check_refused(start_connecting(site.node, NULL, 0), "");
        give_turn(0);
    }
    expect_cm_event(connection, FI_CONNECTED);
    disconnect_pair(connection);
    converse_and_leave(site, connect_pair(site));
}

SCENARIO(a_server_hears_of_a_client_that_has_given_up, .ranks = 2) {
    struct site site = MEET_TO_CONNECT();
    if (rank == 0) {
        struct node *connection = connection_open(site.node, expect_cm_event(site.node, FI_CONNREQ).info);
        give_turn(1);
        await_turn(NULL);
        OK(fi_accept(connection->ep, NULL, 0));
        check_refused(connection, "");
    } else {
        struct node *connection = start_connecting(site.node, NULL, 0);
        await_turn(site.node);
        sibling_close(connection);
        give_turn(0);
    }
    barrier(site.node);
    converse_and_leave(site, connect_pair(site));
}

// The server's own port is not known in advance, so a firewall may well let only the listener's through.
SCENARIO(a_server_behind_a_firewall_calls_its_client, ON_TWO_HOSTS) {
    struct site site = MEET_TO_CONNECT();
    if (rank == 0) {
        char match[128];
        snprintf(match, sizeof match, "udp dport != %d ct state new",
                 ntohs(name_of(&site.listener->fid).sin_port));
        filter_arrivals(match, "drop");
    }
    barrier(NULL);
    struct node *connection = connect_pair(site);
    CHECK(rank != 0 || filtered_packets() > 0);
    converse_and_leave(site, connection);
}

SCENARIO(over_ipv6, ON_TWO_HOSTS) {
    use_only_ipv6();
    struct site site = MEET_TO_CONNECT(.addr_format = FI_SOCKADDR_IN6);
    converse_and_leave(site, connect_pair(site));
}

SCENARIO(a_wrong_key_is_no_refusal, .ranks = 2, .path = "any", .may_warn = "auth_key") {
    struct site site = MEET_TO_CONNECT(.auth_key = rank == 0 ? "ours" : "theirs");
    if (rank == 1) {
        struct node *connection = start_connecting(site.node, NULL, 0);
        struct cm_event event = next_cm_event(connection);
        CHECK_EQ(event.error, FI_EACCES);
        check_contains(event.data, "auth_key");
        sibling_close(connection);
    }
    site_leave(site);
}

SCENARIO(a_process_can_connect_to_itself, .ranks = 1, .path = "self,shm") {
    struct site site = MEET_TO_CONNECT(.host = "127.0.0.1", .listens = true);
    struct node *client = start_connecting(site.node, NULL, 0), *server = start_accepting(site.node);
    expect_cm_event(server, FI_CONNECTED);
    expect_cm_event(client, FI_CONNECTED);
    for (size_t i = 0; i < PROTOCOLS; i++) {
        struct transfer *sent = POST(client, SEND, .size = protocol_sizes[i]);
        RUN(server, RECEIVE, .size = protocol_sizes[i]);
        finish(client, sent);
    }
    sibling_close(client);
    // Its event goes with it, which site_leave() checks.
    sibling_close(server);
    site_leave(site);
}

// The listener goes by another address, so each request's session is merged into the first one's.
SCENARIO(a_request_can_be_given_up_before_its_listener_is_found, .ranks = 1, .path = "any") {
    struct site site = MEET_TO_CONNECT();
    struct sockaddr_in alias = name_of(&site.listener->fid);
    alias.sin_addr.s_addr = htonl(INADDR_LOOPBACK + 1);
    struct node *patient = connection_open(site.node, NULL), *hasty = connection_open(site.node, NULL);
    OK(fi_connect(patient->ep, &alias, NULL, 0));
    struct fi_info *request = expect_cm_event(site.node, FI_CONNREQ).info;
    OK(fi_connect(hasty->ep, &alias, NULL, 0));
    OK(fi_shutdown(hasty->ep, 0));
    OK(fi_reject(site.listener, request->handle, NULL, 0));
    fi_freeinfo(request);
    // The second request may have left before the shutdown, and then comes before or after the refusal.
    struct cm_event event;
    while ((event = next_cm_event(site.node)).error == 0) {
        CHECK_EQ(event.kind, FI_CONNREQ);
        fi_freeinfo(event.info);
    }
    CHECK(event.error == FI_ECONNREFUSED && event.fid == &patient->ep->fid);
    struct fi_eq_cm_entry late;
    if (fi_eq_sread(site.node->eq, &(uint32_t){0}, &late, sizeof late, 200, 0) > 0)
        fi_freeinfo(late.info);
    sibling_close(patient);
    sibling_close(hasty);
    site_leave(site);
}

SCENARIO(
    calls_out_of_turn_are_refused, .ranks = 2,
    .may_warn =
        "not connected|only once|needs an endpoint that was opened|needs an event queue|listening already") {
    struct site site = MEET_TO_CONNECT();
    struct fid_ep *bare;
    OK(fi_endpoint(site.node->domain, site.node->info, &bare, NULL));
    CHECK_EQ(fi_connect(bare, name_slot(0), NULL, 0), -FI_ENOEQ);
    OK(fi_close(&bare->fid));

    struct node *unconnected = connection_open(site.node, NULL);
    OK(fi_enable(unconnected->ep));
    CHECK_EQ(fi_inject(unconnected->ep, "", 1, 0), -FI_ENOTCONN);
    CHECK_EQ(fi_accept(unconnected->ep, NULL, 0), -FI_EOPBADSTATE);
    sibling_close(unconnected);
    if (rank == 0)
        CHECK_EQ(fi_listen(site.listener), -FI_EOPBADSTATE);

    struct node *connection = connect_pair(site);
    CHECK_EQ(fi_connect(connection->ep, name_slot(0), NULL, 0), -FI_EOPBADSTATE);
    converse_and_leave(site, connection);
}

static void check_can_be_named(struct node *node, uint16_t port) {
    struct sockaddr_in name = name_of(&node->ep->fid);
    name.sin_port = htons(port);
    OK(fi_setname(&node->ep->fid, &name, sizeof name));
    OK(fi_enable(node->ep));
    CHECK_EQ(name_of(&node->ep->fid).sin_port, name.sin_port);
}

SCENARIO(a_client_can_choose_its_port, .ranks = 2) {
    struct site site = MEET_TO_CONNECT();
    // The second round finds the port free again.
    for (int round = 0; round < 2; round++) {
        struct node *connection = rank == 0 ? start_accepting(site.node) : connection_open(site.node, NULL);
        if (rank == 1) {
            check_can_be_named(connection, 7001);
            OK(fi_connect(connection->ep, name_slot(0), NULL, 0));
        }
        expect_cm_event(connection, FI_CONNECTED);
        struct sockaddr_in peer;
        OK(fi_getpeer(connection->ep, &peer, &(size_t){sizeof peer}));
        CHECK(rank == 1 || ntohs(peer.sin_port) == 7001);
        converse(connection, 0);
        disconnect_pair(connection);
    }
    site_leave(site);
}

SCENARIO(a_server_can_choose_its_port_too, .ranks = 2) {
    struct site site = MEET_TO_CONNECT();
    struct node *connection = rank == 0
                                  ? connection_open(site.node, expect_cm_event(site.node, FI_CONNREQ).info)
                                  : start_connecting(site.node, NULL, 0);
    if (rank == 0) {
        check_can_be_named(connection, 7002);
        OK(fi_accept(connection->ep, NULL, 0));
    }
    expect_cm_event(connection, FI_CONNECTED);
    converse_and_leave(site, connection);
}

// The listener starts on every address. An address without a port keeps the port.
SCENARIO(a_listener_can_be_narrowed_to_one_address, .ranks = 1, .path = "none") {
    struct node *node = OPEN_BARE(.type = FI_EP_MSG, .events = true, .port = "7004", .listens = true);
    struct fid_pep *listener = listener_open(node);
    struct sockaddr_in name = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    OK(fi_setname(&listener->fid, &name, sizeof name));
    CHECK_EQ(name_of(&listener->fid).sin_addr.s_addr, name.sin_addr.s_addr);
    CHECK_EQ(ntohs(name_of(&listener->fid).sin_port), 7004);
    CHECK_EQ(count_lines("/proc/net/udp", "0100007F:1B5C"), 1);
    OK(fi_close(&listener->fid));
    node_close(node);
}

SCENARIO(a_connectionless_endpoint_can_be_named_too, .ranks = 2) {
    struct node *node = OPEN_BARE(.addr_format = FI_SOCKADDR_IN);
    node_add_endpoint(node);
    check_can_be_named(node, 7002 + rank);
    node_meet(node);
    converse(node, 1 - rank);
    node_leave(node);
}
