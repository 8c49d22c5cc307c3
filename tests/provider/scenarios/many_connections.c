// Servers with many connections, and with one that floods them. Rank 0 is the server.
#include "../harness/scenario.h"

enum { CONNECTIONS = 10000, CLIENTS = 4, EACH = CONNECTIONS / CLIENTS, BYTES_EACH = 2 * KIB };

// It is all that the scenario keeps for a connection, and is there before memory is measured.
struct link {
    struct fi_context2 context;
    struct fid_ep *ep;
    uint64_t word;
};
static struct link links[CONNECTIONS];

static void open_link(struct node *node, struct fi_info *info, struct link *link) {
    OK(fi_endpoint(node->domain, info, &link->ep, link));
    OK(fi_ep_bind(link->ep, &node->cq->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_ep_bind(link->ep, &node->eq->fid, 0));
    OK(fi_enable(link->ep));
    OK(fi_recv(link->ep, &link->word, sizeof link->word, NULL, 0, link));
}

static void send_word(struct node *node, const struct link *link, uint64_t word) {
    ssize_t result;
    WHILE_WAITING ((result = fi_inject(link->ep, &word, sizeof word, 0)) == -FI_EAGAIN)
        progress(node);
    OK(result);
}

static struct link *next_received(struct node *node) {
    struct entry entry = next_entry(node);
    OK(entry.cq.err);
    return entry.cq.op_context;
}

// A client numbers its connections, and the server echoes on each.
static void be_client(struct node *node) {
    for (int i = 0; i < EACH; i++) {
        open_link(node, node->info, &links[i]);
        OK(fi_connect(links[i].ep, name_slot(0), NULL, 0));
        CHECK_EQ(next_cm_event(node).kind, FI_CONNECTED);
    }
    for (int i = 0; i < EACH; i++) {
        send_word(node, &links[i], mix(rank * EACH + i));
        CHECK(next_received(node) == &links[i]);
        CHECK_EQ(links[i].word, mix(rank * EACH + i));
    }
}

static void accept_all(struct node *node) {
    for (int accepted = 0, connected = 0; connected < CONNECTIONS;) {
        struct cm_event event = next_cm_event(node);
        if (event.kind == FI_CONNECTED) {
            connected++;
            continue;
        }
        CHECK_EQ(event.kind, FI_CONNREQ);
        open_link(node, event.info, &links[accepted]);
        OK(fi_accept(links[accepted++].ep, NULL, 0));
        fi_freeinfo(event.info);
    }
}

SCENARIO(ten_thousand_take_two_kilobytes_each_and_no_descriptor, .ranks = 1 + CLIENTS, .unprivileged = true,
         .greedy = true, .needs_real_speed = true) {
    memset(links, 0, sizeof links);
    struct site site = MEET_TO_CONNECT();
    struct node *node = site.node;
    if (rank != 0) {
        be_client(node);
        barrier(node);
        await_turn(node);
    }
    // The memory includes the server's transport, and its sessions with the clients.
    size_t allocated = allocated_bytes(), resident = resident_data_bytes(), descriptors = open_descriptors();
    accept_all(node);
    for (int i = 0; i < CONNECTIONS; i++) {
        struct link *link = next_received(node);
        send_word(node, link, link->word);
        OK(fi_recv(link->ep, &link->word, sizeof link->word, NULL, 0, link));
    }
    barrier(node);
    allocated = (allocated_bytes() - allocated) / CONNECTIONS;
    resident = (resident_data_bytes() - resident) / CONNECTIONS;
    printf("a connection takes %zu bytes of the heap, and %zu resident\n", allocated, resident);
    OK(fflush(stdout));
    CHECK(allocated <= BYTES_EACH && resident <= BYTES_EACH);
    CHECK(open_descriptors() - descriptors < 40);

    for (int client = 1; client <= CLIENTS; client++)
        kill_rank(client);
    for (int i = 0; i < CONNECTIONS; i++) {
        struct cm_event event = next_cm_event(node);
        CHECK_EQ(event.kind, FI_SHUTDOWN);
        struct link *link = event.fid->context;
        CHECK(link->ep);
        OK(fi_close(&link->ep->fid));
        link->ep = NULL;
        CHECK_EQ(next_entry(node).cq.err, FI_ECONNRESET);
    }
    site_leave(site);
}

enum { FLOOD = 16000 };

// The server has a receive posted on the other connection all along. That would raise the ceiling of a
// session that was stopped as a whole, until it held the entire flood.
SCENARIO(a_flood_on_one_holds_up_no_other, .ranks = 2, .setting = "FI_RSFAB_UNEXPECTED_LIMIT=8M") {
    struct site site = MEET_TO_CONNECT();
    struct node *flooded = connect_pair(site), *other = connect_pair(site);
    char bytes[INJECT_SIZE];
    int sent = 0;
    if (rank == 1) {
        for (double last = now(); sent < FLOOD && now() < last + 1; progress(flooded)) {
            pattern_fill(bytes, sizeof bytes, payload_seed((struct op){.seed = sent}), 0);
            if (fi_inject(flooded->ep, bytes, sizeof bytes, 0) == 0) {
                sent++;
                last = now();
            }
        }
        CHECK(sent * sizeof bytes < 8 * MIB);
    }
    converse(other, 0);
    for (int i = sent; i < FLOOD; i++)
        RUN(flooded, rank == 0 ? RECEIVE : SEND, .form = rank == 0 ? PLAIN : INJECT, .untagged = true,
            .seed = i, .size = INJECT_SIZE);
    disconnect_pair(other);
    disconnect_pair(flooded);
    site_leave(site);
}

// The first messages are not wanted yet, and a pause must not keep the last one away.
SCENARIO(a_paused_one_still_brings_what_is_awaited, .ranks = 2, .setting = "FI_RSFAB_UNEXPECTED_LIMIT=1M",
         .may_warn = BUDGET_WARNING) {
    enum { EARLIER = 1000 };
    struct site site = MEET_TO_CONNECT();
    struct node *connection = connect_pair(site);
    if (rank == 0) {
        progress_for(connection, 0.5);
        RUN(connection, RECEIVE, .tag = 1, .size = TINY);
    }
    for (int i = 0; i < EARLIER; i++)
        RUN(connection, rank == 0 ? RECEIVE : SEND, .form = rank == 0 ? PLAIN : INJECT, .untagged = true,
            .seed = i, .size = INJECT_SIZE);
    if (rank == 1)
        RUN(connection, SEND, .form = INJECT, .tag = 1, .size = TINY);
    disconnect_pair(connection);
    site_leave(site);
}
