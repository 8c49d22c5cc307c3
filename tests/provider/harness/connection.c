#include "scenario.h"

// Long enough that a lost wake-up cannot pass for a slow machine.
enum { SLEEP_LIMIT_MS = 20000 };

struct fid_pep *listener_open(struct node *node) {
    struct fid_pep *listener;
    OK(fi_passive_ep(node->fabric, node->info, &listener, NULL));
    OK(fi_pep_bind(listener, &node->eq->fid, 0));
    return listener;
}

struct site site_open(struct options options) {
    options.type = FI_EP_MSG;
    options.events = true;
    struct site site = {.node = node_open_bare(options)};
    if (rank == 0) {
        site.listener = listener_open(site.node);
        OK(fi_listen(site.listener));
        OK(fi_getname(&site.listener->fid, name_slot(0), &(size_t){NAME_SIZE}));
    }
    barrier(NULL);
    return site;
}

void site_leave(struct site site) {
    barrier(site.node);
    if (site.listener)
        OK(fi_close(&site.listener->fid));
    node_close(site.node);
}

struct cm_event next_cm_event(struct node *node) {
    struct cm_event event = {0};
    union {
        struct fi_eq_cm_entry entry;
        char room[sizeof(struct fi_eq_cm_entry) + PRIVATE_DATA];
    } read;
    ssize_t result;
    if (node->options.wait_obj == FI_WAIT_NONE)
        WHILE_WAITING ((result = fi_eq_read(node->eq, &event.kind, &read, sizeof read, 0)) == -FI_EAGAIN)
            continue;
    else
        result = fi_eq_sread(node->eq, &event.kind, &read, sizeof read, SLEEP_LIMIT_MS, 0);
    if (result == -FI_EAVAIL) {
        struct fi_eq_err_entry error = {.err_data = event.data, .err_data_size = sizeof event.data};
        CHECK_EQ(fi_eq_readerr(node->eq, &error, 0), sizeof error);
        event.error = error.err;
        event.fid = error.fid;
        event.length = error.err_data_size;
        return event;
    }
    CHECK(result >= (ssize_t)sizeof read.entry);
    event.fid = read.entry.fid;
    event.info = read.entry.info;
    event.length = result - sizeof read.entry;
    memcpy(event.data, read.room + sizeof read.entry, event.length);
    return event;
}

struct cm_event expect_cm_event(struct node *connection, uint32_t kind) {
    struct cm_event event = next_cm_event(connection);
    CHECK_EQ(event.error, 0);
    CHECK_EQ(event.kind, kind);
    CHECK(kind == FI_CONNREQ || event.fid == &connection->ep->fid);
    return event;
}

void expect_no_cm_event(struct node *node) {
    uint32_t kind;
    struct fi_eq_cm_entry entry;
    progress_for(node, 0.05);
    CHECK_EQ(fi_eq_read(node->eq, &kind, &entry, sizeof entry, 0), -FI_EAGAIN);
}

struct node *connection_open(const struct node *node, struct fi_info *request) {
    struct node *connection = memcpy(allocate(1, sizeof *connection), node, sizeof *connection);
    connection->info = request ? request : node->info;
    node_add_endpoint(connection);
    connection->info = node->info;
    fi_freeinfo(request);
    return connection;
}

struct node *start_connecting(const struct node *node, const void *data, size_t length) {
    struct node *connection = connection_open(node, NULL);
    OK(fi_connect(connection->ep, name_slot(0), data, length));
    return connection;
}

struct node *start_accepting(struct node *node) {
    struct node *connection = connection_open(node, expect_cm_event(node, FI_CONNREQ).info);
    OK(fi_accept(connection->ep, NULL, 0));
    return connection;
}

struct node *connect_pair(struct site site) {
    struct node *connection = rank == 0 ? start_accepting(site.node) : start_connecting(site.node, NULL, 0);
    expect_cm_event(connection, FI_CONNECTED);
    // The next request must not come before this event.
    if (rank == 0)
        RUN(connection, SEND, .size = TINY);
    else
        RUN(connection, RECEIVE, .size = TINY);
    return connection;
}

void disconnect_pair(struct node *connection) {
    barrier(connection);
    if (rank == 0)
        expect_cm_event(connection, FI_SHUTDOWN);
    sibling_close(connection);
    barrier(NULL);
}
