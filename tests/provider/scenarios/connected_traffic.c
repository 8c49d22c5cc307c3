// What connections carry, and how they end. Rank 0 is the server.
#include "../harness/scenario.h"

enum { SEVERAL = 5, KEY = 9 };

// Both ends of the i-th connection are the i-th on their rank. The two ranks number them differently inside.
static void connect_several(struct site site, struct node *connections[SEVERAL]) {
    struct node *spare = rank == 1 ? connection_open(site.node, NULL) : NULL;
    for (int i = 0; i < SEVERAL; i++)
        connections[i] = connect_pair(site);
    if (spare)
        sibling_close(spare);
}

static void leave_several(struct site site, struct node *connections[SEVERAL]) {
    for (int i = 0; i < SEVERAL; i++)
        disconnect_pair(connections[i]);
    site_leave(site);
}

// All use one tag, and the receives are posted in the other order, so a message on the wrong connection
// shows.
static void check_kept_apart(enum timing timing, bool untagged) {
    struct site site = MEET_TO_CONNECT();
    struct node *connections[SEVERAL];
    connect_several(site, connections);
    for (size_t protocol = 0; protocol < PROTOCOLS; protocol++) {
        struct transfer *transfers[SEVERAL];
        bool is_first = (rank == 0) == (timing == POSTED_FIRST);
        if (!is_first)
            await_turn(site.node);
        for (int step = 0; step < SEVERAL; step++) {
            int i = rank == 0 ? SEVERAL - 1 - step : step;
            transfers[i] = POST(connections[i], rank == 0 ? RECEIVE : SEND, .untagged = untagged, .seed = i,
                                .size = protocol_sizes[protocol], .flags = i % 2 ? FI_REMOTE_CQ_DATA : 0);
        }
        if (is_first) {
            progress_for(site.node, 0.02);
            give_turn(1 - rank);
        }
        for (int i = 0; i < SEVERAL; i++)
            finish(connections[i], transfers[i]);
    }
    leave_several(site, connections);
}

SCENARIO(expected_messages_keep_to_their_connections, .ranks = 2, .lossy = true) {
    check_kept_apart(POSTED_FIRST, true);
}

SCENARIO(unexpected_messages_keep_to_their_connections, .ranks = 2) {
    check_kept_apart(SENT_FIRST, false);
}

SCENARIO(remote_access_is_counted_on_its_connection, .ranks = 2) {
    struct site site = MEET_TO_CONNECT(.with_caps = FI_ATOMIC | FI_RMA_EVENT);
    struct node *connections[SEVERAL];
    struct fid_cntr *counters[SEVERAL];
    connect_several(site, connections);
    struct region region = region_open(site.node, MIB, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
    const size_t sizes[] = {TINY, MEDIUM, MIB};
    // This gives the client a key to the region, which must not let it go uncounted afterwards.
    barrier(site.node);
    for (int round = 0; rank == 1 && round < 3; round++)
        RUN(connections[0], WRITE, .size = MIB, .key = KEY);
    barrier(site.node);
    for (int i = 0; i < SEVERAL; i++) {
        counters[i] = counter_open(site.node);
        OK(fi_ep_bind(connections[i]->ep, &counters[i]->fid, FI_REMOTE_READ | FI_REMOTE_WRITE));
    }
    barrier(site.node);
    converse(connections[0], 0);
    for (int i = 0; rank == 1 && i < SEVERAL; i++)
        for (int round = 0; round < i; round++) {
            struct op op = {WRITE, .seed = i, .size = sizes[round % COUNT(sizes)], .key = KEY};
            finish(connections[i], post(connections[i], op));
            op.verb = READ;
            finish(connections[i], post(connections[i], op));
            struct transfer *call = new_call();
            OK(fi_atomic(connections[i]->ep, &(uint8_t){0}, 1, NULL, 0, 0, KEY, FI_UINT8, FI_SUM, call));
            finish_call(connections[i], call, FI_ATOMIC | FI_WRITE, 0);
        }
    barrier(site.node);
    for (int i = 0; i < SEVERAL; i++) {
        await_count(counters[i], rank == 0 ? 3 * i : 0);
        disconnect_pair(connections[i]);
        OK(fi_close(&counters[i]->fid));
    }
    region_close(region);
    site_leave(site);
}

SCENARIO(connections_share_receives, .ranks = 2) {
    struct site site = MEET_TO_CONNECT(.contexts = FI_SHARED_CONTEXT);
    struct node shared = *site.node, *connections[SEVERAL];
    OK(fi_srx_context(site.node->domain, site.node->info->rx_attr, &shared.ep, NULL));
    // A server fills its queue before it has a client, and a connection ignores the source.
    struct transfer *early = POST(&shared, RECEIVE, .untagged = true, .peer = 0, .size = TINY);
    for (int i = 0; i < SEVERAL; i++) {
        connections[i] =
            connection_open(site.node, rank == 0 ? expect_cm_event(site.node, FI_CONNREQ).info : NULL);
        OK(fi_ep_bind(connections[i]->ep, &shared.ep->fid, 0));
        OK(rank == 0 ? fi_accept(connections[i]->ep, NULL, 0)
                     : fi_connect(connections[i]->ep, name_slot(0), NULL, 0));
        expect_cm_event(connections[i], FI_CONNECTED);
        barrier(site.node);
    }
    RUN(connections[0], SEND, .untagged = true, .size = TINY);
    finish(&shared, early);
    // The receives of the odd connections come late.
    struct transfer *sends[SEVERAL], *receives[SEVERAL];
    for (int i = 0; i < SEVERAL; i += 2)
        receives[i] =
            POST(&shared, RECEIVE, .any_source = true, .tag = i, .size = protocol_sizes[i % PROTOCOLS]);
    barrier(site.node);
    for (int i = 0; i < SEVERAL; i++)
        sends[i] = POST(connections[i], SEND, .tag = i, .size = protocol_sizes[i % PROTOCOLS]);
    finish(&shared, receives[SEVERAL - 1]);
    for (int i = SEVERAL - 2; i >= 0; i--)
        finish(&shared, i % 2 ? POST(&shared, RECEIVE, .any_source = true, .tag = i,
                                     .size = protocol_sizes[i % PROTOCOLS])
                              : receives[i]);
    for (int i = 0; i < SEVERAL; i++)
        finish(connections[i], sends[i]);
    for (int i = 0; i < SEVERAL; i++)
        disconnect_pair(connections[i]);
    OK(fi_close(&shared.ep->fid));
    site_leave(site);
}

SCENARIO(a_shutdown_cancels_what_waits_on_both_sides, .ranks = 2, .lossy = true) {
    struct site site = MEET_TO_CONNECT();
    struct node *bystander = connect_pair(site), *connection = connect_pair(site);
    struct transfer *receive = POST(connection, RECEIVE, .tag = 1, .size = SMALL);
    struct transfer *send = POST(connection, SEND, .tag = 2, .size = LARGE);
    struct transfer *unharmed = POST(bystander, SEND, .tag = 2, .size = LARGE);
    barrier(connection);
    if (rank == 1) {
        OK(fi_shutdown(connection->ep, 0));
        // The completions are there when the call returns.
        CHECK(collect(connection) && collect(connection));
        CHECK(send->done && receive->done);
    }
    expect_cm_event(connection, FI_SHUTDOWN);
    finish_with_error(connection, receive, FI_ECANCELED);
    finish_with_error(connection, send, rank == 1 ? FI_ECANCELED : FI_ESHUTDOWN);
    finish_with_error(connection, POST(connection, SEND, .size = TINY), FI_ESHUTDOWN);
    finish_with_error(connection, POST(connection, RECEIVE, .tag = 1, .size = TINY), FI_ECANCELED);
    OK(fi_shutdown(connection->ep, 0));
    expect_no_cm_event(connection);
    sibling_close(connection);

    RUN(bystander, RECEIVE, .tag = 2, .size = LARGE);
    finish(bystander, unharmed);
    // This one has the place of the one that has gone, and must find none of its messages.
    connection = connect_pair(site);
    receive = POST(connection, RECEIVE, .tag = 2, .seed = 1, .size = LARGE);
    RUN(connection, SEND, .tag = 2, .seed = 1, .size = LARGE);
    finish(connection, receive);
    disconnect_pair(connection);
    disconnect_pair(bystander);
    site_leave(site);
}

// The answer to rank 1's second read waits behind that to its first, while rank 2 takes its connection's
// place.
SCENARIO(a_read_does_not_outlast_its_connection, .ranks = 3, .setting = "FI_RSFAB_SINGLE_COPY=no") {
    enum { BLOCKING = 3 * MIB / 2 };
    struct site site = MEET_TO_CONNECT(.with_caps = FI_RMA_EVENT);
    struct region region = region_open(site.node, BLOCKING, FI_REMOTE_READ, KEY);
    pattern_fill(region.bytes, BLOCKING, payload_seed((struct op){0}), 0);
    struct fid_cntr *reads = counter_open(site.node);
    struct node *kept = rank < 2 ? connect_pair(site) : NULL, *ended = rank < 2 ? connect_pair(site) : NULL;
    barrier(site.node);
    struct node *next = NULL;
    if (rank == 0) {
        expect_cm_event(ended, FI_SHUTDOWN);
        sibling_close(ended);
        next = connect_pair(site);
        OK(fi_ep_bind(next->ep, &reads->fid, FI_REMOTE_READ));
        resume_rank(1);
    } else if (rank == 1) {
        CHECK(ended);
        stop_rank(0);
        struct transfer *first = POST(kept, READ, .size = BLOCKING, .key = KEY);
        struct transfer *second = POST(ended, READ, .size = TINY, .key = KEY);
        OK(fi_shutdown(ended->ep, 0));
        finish_with_error(ended, second, FI_ECANCELED);
        give_turn(2);
        finish(kept, first);
        sibling_close(ended);
    } else {
        await_turn(NULL);
        stop_rank(1);
        resume_rank(0);
        next = connect_pair(site);
    }
    if (kept)
        converse(kept, 0);
    barrier(site.node);
    CHECK_EQ(fi_cntr_read(reads), 0);
    if (kept)
        sibling_close(kept);
    if (next)
        sibling_close(next);
    OK(fi_close(&reads->fid));
    region_close(region);
    site_leave(site);
}

enum { INJECTS = 200 };

// There are more than a ring or a window holds, so some are still queued when the connection is closed.
SCENARIO(what_was_injected_can_be_received_after_the_close, .ranks = 2, .lossy = true) {
    struct site site = MEET_TO_CONNECT();
    struct node *connection = connect_pair(site);
    if (rank == 1) {
        for (int i = 0; i < INJECTS; i++)
            RUN(connection, SEND, .form = INJECT, .untagged = true, .seed = i, .size = INJECT_SIZE);
        sibling_close(connection);
        node_close(site.node);
        return;
    }
    expect_cm_event(connection, FI_SHUTDOWN);
    await_end(connection, 1);
    for (int i = 0; i < INJECTS; i++)
        RUN(connection, RECEIVE, .untagged = true, .seed = i, .size = INJECT_SIZE);
    finish_with_error(connection, POST(connection, RECEIVE, .untagged = true, .size = TINY), FI_ECANCELED);
    sibling_close(connection);
    site_leave(site);
}

// Nothing is posted on the idle connection, and the server reads only its event queue.
SCENARIO(a_killed_client_is_a_shutdown, .ranks = 2) {
    struct site site = MEET_TO_CONNECT(.wait_obj = FI_WAIT_UNSPEC);
    struct node *idle = connect_pair(site);
    converse(idle, 0);
    prepare_for_a_death(idle);
    barrier(NULL);
    if (rank == 1)
        await_turn(NULL);
    kill_rank(1);
    expect_cm_event(idle, FI_SHUTDOWN);
    finish_with_error(idle, POST(idle, RECEIVE, .size = TINY), FI_ECONNRESET);
    finish_with_error(idle, POST(idle, SEND, .size = TINY), FI_ECONNRESET);
    sibling_close(idle);
    site_leave(site);
}
