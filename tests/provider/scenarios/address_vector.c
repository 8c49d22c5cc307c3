// Address vectors, and senders that are not in them.
#include <arpa/inet.h>
#include <sched.h>

#include "../harness/scenario.h"

enum { NAMES = 5 };

// Publishes the names of NAMES endpoints that are closed again: inserting a name must not contact it.
static void publish_unused_names(struct node *node) {
    for (int slot = 0; slot < NAMES; slot++) {
        struct node *sibling = sibling_open(node);
        publish_name(sibling, slot);
        sibling_close(sibling);
    }
}

static void check_lookup(struct node *node, fi_addr_t address, int slot) {
    char name[2 * NAME_SIZE];
    size_t length = sizeof name;
    OK(fi_av_lookup(node->av, address, name, &length));
    CHECK_EQ(length, NAME_SIZE);
    OK(memcmp(name, name_slot(slot), NAME_SIZE));
}

static void remove_address(struct node *node, fi_addr_t address) {
    OK(fi_av_remove(node->av, &address, 1, 0));
}

SCENARIO(table_reuses_the_lowest_free_index, .ranks = 1, .path = "none", .warns = "address 1 is not in") {
    struct node *node = OPEN();
    publish_unused_names(node);
    // Packed and oddly aligned, as MPIs pass them. A table need not be asked for the addresses.
    char packed[1 + NAMES * NAME_SIZE];
    for (size_t slot = 0; slot < NAMES; slot++)
        memcpy(packed + 1 + slot * NAME_SIZE, name_slot((int)slot), NAME_SIZE);
    CHECK_EQ(fi_av_insert(node->av, packed + 1, NAMES, NULL, 0, NULL), NAMES);
    for (int slot = 0; slot < NAMES; slot++)
        check_lookup(node, slot, slot);

    fi_addr_t removed[] = {1, 3, 0};
    OK(fi_av_remove(node->av, removed, COUNT(removed), 0));
    size_t length = NAME_SIZE;
    CHECK(fi_av_lookup(node->av, 3, packed, &length) < 0);
    CHECK(fi_av_lookup(node->av, NAMES, packed, &length) < 0);
    CHECK(fi_av_remove(node->av, removed, 1, 0) < 0);

    CHECK_EQ(insert_name(node, 3), 0);
    CHECK_EQ(insert_name(node, 0), 1);
    CHECK_EQ(insert_name(node, 1), 3);
    check_lookup(node, 0, 3);
    check_lookup(node, 2, 2);
    check_lookup(node, 3, 1);
    node_close(node);
}

SCENARIO(lookup_and_text_respect_short_buffers, .ranks = 1, .path = "none") {
    enum { SHORT = 9 };
    struct node *node = OPEN();
    publish_unused_names(node);
    struct buffer cramped = buffer_new(SHORT, 1);
    char *bytes = cramped.pieces[0].iov_base;
    size_t length = SHORT;
    OK(fi_av_lookup(node->av, insert_name(node, 0), bytes, &length));
    CHECK_EQ(length, NAME_SIZE);
    OK(memcmp(bytes, name_slot(0), SHORT));

    char texts[2][256];
    for (int slot = 0; slot < 2; slot++) {
        length = sizeof texts[slot];
        CHECK(fi_av_straddr(node->av, name_slot(slot), texts[slot], &length) == texts[slot]);
        CHECK_EQ(length, strlen(texts[slot]) + 1);
    }
    CHECK(strcmp(texts[0], texts[1]) != 0);
    length = SHORT;
    fi_av_straddr(node->av, name_slot(0), bytes, &length);
    CHECK_EQ(length, strlen(texts[0]) + 1);
    CHECK_EQ(strnlen(bytes, SHORT), SHORT - 1);
    OK(strncmp(bytes, texts[0], SHORT - 1));
    buffer_free(&cramped);
    node_close(node);
}

SCENARIO(bad_names_fail_alone, .ranks = 1, .path = "none", .may_warn = "^rsfab: fi_av_insert refused ") {
    enum { GOOD, ZEROS, NOISE, OTHER_MAGIC, OTHER_VERSION, ALSO_GOOD, CASES, VERSION_AT = 3 };
    struct node *node = OPEN();
    publish_unused_names(node);
    char names[CASES][NAME_SIZE];
    for (int i = 0; i < CASES; i++)
        memcpy(names[i], name_slot(i == ALSO_GOOD), NAME_SIZE);
    memset(names[ZEROS], 0, NAME_SIZE);
    pattern_fill(names[NOISE], NAME_SIZE, 0, 0);
    names[OTHER_MAGIC][0]++;
    names[OTHER_VERSION][VERSION_AT]++;

    fi_addr_t addresses[CASES];
    int errors[CASES];
    memset(errors, 1, sizeof errors);
    CHECK_EQ(fi_av_insert(node->av, names, CASES, addresses, FI_SYNC_ERR, errors), 2);
    for (int i = 0; i < CASES; i++) {
        note("name %d", i);
        bool good = i == GOOD || i == ALSO_GOOD;
        CHECK_EQ(addresses[i], good ? (fi_addr_t)(i == ALSO_GOOD) : FI_ADDR_NOTAVAIL);
        CHECK_EQ(abs(errors[i]), good ? 0 : FI_EINVAL);
    }
    node_close(node);
}

static struct node *open_as_strangers(enum fi_av_type type) {
    struct node *node = OPEN(.av_type = type, .with_caps = FI_SOURCE);
    publish_name(node, rank);
    barrier(NULL);
    return node;
}

SCENARIO(map_addresses_carry_traffic, .ranks = 2) {
    struct node *node = open_as_strangers(FI_AV_MAP);
    fi_addr_t self = insert_name(node, rank), other = insert_name(node, 1 - rank);
    CHECK(self != other);
    check_lookup(node, other, 1 - rank);
    converse(node, other);
    remove_address(node, self);
    converse(node, other);
    node_leave(node);
}

SCENARIO(order_survives_removal_and_reinsertion, .ranks = 2, .may_warn = "not in the address vector") {
    struct node *node = JOIN(.with_caps = FI_SOURCE);
    int other = 1 - rank;
    struct transfer *out[PROTOCOLS];
    for (size_t i = 0; i < PROTOCOLS; i++) {
        out[i] = POST(node, SEND, .peer = other, .seed = i, .size = protocol_sizes[PROTOCOLS - 1 - i]);
        remove_address(node, other);
        CHECK(fi_tinject(node->ep, NULL, 0, other, 0) < 0);
        CHECK_EQ(insert_name(node, other), other);
    }
    for (size_t i = 0; i < PROTOCOLS; i++)
        RUN(node, RECEIVE, .peer = other, .seed = i, .size = protocol_sizes[PROTOCOLS - 1 - i]);
    for (size_t i = 0; i < PROTOCOLS; i++)
        finish(node, out[i]);
    node_leave(node);
}

SCENARIO(a_reused_index_reaches_the_new_peer, .ranks = 3) {
    struct node *node = open_as_strangers(FI_AV_TABLE);
    for (int other = 0; other < ranks; other++) {
        if ((rank == 0) == (other == 0))
            continue;
        CHECK_EQ(insert_name(node, other), 0);
        converse(node, 0);
        remove_address(node, 0);
    }
    node_leave(node);
}

// Each size is sent twice. The first is received from a stranger; the second waits until its sender is known.
SCENARIO(senders_inserted_late, .ranks = 2) {
    struct node *node = open_as_strangers(FI_AV_TABLE);
    if (rank == 0) {
        fi_addr_t receiver = insert_name(node, 1);
        struct transfer *out[2 * PROTOCOLS];
        for (size_t i = 0; i < COUNT(out); i++)
            out[i] = POST(node, SEND, .peer = receiver, .tag = i, .size = protocol_sizes[i / 2]);
        RUN(node, SEND, .peer = receiver, .tag = COUNT(out));
        for (size_t i = 0; i < COUNT(out); i++)
            finish(node, out[i]);
    } else {
        for (size_t i = 0; i <= PROTOCOLS; i++)
            RUN(node, RECEIVE, .any_source = true, .peer = FI_ADDR_NOTAVAIL, .tag = 2 * i,
                .size = i < PROTOCOLS ? protocol_sizes[i] : 0);
        // The stranger took no index.
        CHECK_EQ(insert_name(node, rank), 0);
        CHECK_EQ(insert_name(node, 0), 1);
        for (size_t i = 0; i < PROTOCOLS; i++)
            RUN(node, RECEIVE, .peer = 1, .tag = 2 * i + 1, .size = protocol_sizes[i]);
    }
    node_leave(node);
}

// The first message of each size is an error that brings the sender's name, with its data intact.
static void learn_name_from_error(uint32_t addr_format) {
    struct node *node = OPEN(.with_caps = FI_SOURCE | FI_SOURCE_ERR, .addr_format = addr_format);
    publish_name(node, rank);
    barrier(NULL);
    fi_addr_t receiver = rank == 0 ? insert_name(node, 1) : FI_ADDR_NOTAVAIL;
    for (size_t i = 0; i < PROTOCOLS; i++) {
        struct op op = {.peer = receiver, .tag = i, .size = protocol_sizes[i]};
        note("format %u, %zu bytes", addr_format, op.size);
        if (rank == 0) {
            finish(node, post(node, op));
            converse(node, receiver);
            barrier(node);
            continue;
        }
        struct transfer *in = POST(node, RECEIVE, .any_source = true, .tag = i, .size = op.size);
        const struct fi_cq_err_entry *error = &await(node, in)->cq;
        CHECK(error->err == FI_EADDRNOTAVAIL && error->len == op.size && error->tag == i);
        buffer_check(&in->buffer, payload_seed(op), op.size);
        CHECK_EQ(error->err_data_size, addr_format ? sizeof(struct sockaddr_in) : NAME_SIZE);
        OK(memcmp(error->err_data, name_slot(0), error->err_data_size));
        fi_addr_t sender;
        CHECK_EQ(fi_av_insert(node->av, error->err_data, 1, &sender, 0, NULL), 1);
        release(in);
        converse(node, sender);
        remove_address(node, sender);
        barrier(node);
    }
    node_leave(node);
}

SCENARIO(source_errors_name_the_stranger, .ranks = 2) {
    learn_name_from_error(FI_FORMAT_UNSPEC);
}

SCENARIO(source_errors_give_a_socket_address, .ranks = 2, .needs_real_speed = true) {
    learn_name_from_error(FI_SOCKADDR_IN);
}

SCENARIO(inserts_report_to_an_event_queue, .ranks = 1, .path = "none", .may_warn = "needs an event queue") {
    enum { BAD = 1 };
    struct node *node = OPEN(.av_flags = FI_EVENT, .events = true);
    publish_unused_names(node);
    char names[NAMES][NAME_SIZE];
    fi_addr_t addresses[NAMES];
    for (int slot = 0; slot < NAMES; slot++)
        memcpy(names[slot], name_slot(slot), NAME_SIZE);
    memset(names[BAD], 0, NAME_SIZE);
    CHECK_EQ(fi_av_insert(node->av, names, NAMES, addresses, 0, names), -FI_ENOEQ);
    OK(fi_av_bind(node->av, &node->eq->fid, 0));
    OK(fi_av_insert(node->av, names, NAMES, addresses, 0, names));

    uint32_t kind;
    struct fi_eq_entry event;
    struct fi_eq_err_entry error = {0};
    CHECK_EQ(fi_eq_read(node->eq, &kind, &event, sizeof event, 0), -FI_EAVAIL);
    CHECK_EQ(fi_eq_readerr(node->eq, &error, 0), sizeof error);
    CHECK(error.fid == &node->av->fid && error.context == names && error.data == BAD &&
          error.err == FI_EINVAL);
    event = next_event(node, FI_AV_COMPLETE);
    CHECK(event.fid == &node->av->fid && event.context == names && event.data == NAMES - 1);
    for (int slot = 0; slot < NAMES; slot++)
        if (slot == BAD)
            CHECK_EQ(addresses[slot], FI_ADDR_NOTAVAIL);
        else
            check_lookup(node, addresses[slot], slot);
    node_close(node);
}

// Nothing is sent to these, which are addresses for documentation.
SCENARIO(symmetric_inserts_count_ports_and_then_hosts, .ranks = 1, .path = "none") {
    enum { HOSTS = 3, PORTS = 2 };
    struct node *node = OPEN(.addr_format = FI_SOCKADDR_IN);
    fi_addr_t addresses[HOSTS * PORTS];
    CHECK_EQ(fi_av_insertsym(node->av, "192.0.2.9", HOSTS, "7000", PORTS, addresses, 0, NULL),
             COUNT(addresses));
    for (size_t i = 0; i < COUNT(addresses); i++) {
        struct sockaddr_in name;
        size_t length = sizeof name;
        CHECK_EQ(addresses[i], i);
        OK(fi_av_lookup(node->av, i, &name, &length));
        CHECK_EQ(ntohl(name.sin_addr.s_addr), ntohl(inet_addr("192.0.2.9")) + i / PORTS);
        CHECK_EQ(ntohs(name.sin_port), 7000 + i % PORTS);
    }
    node_close(node);
}

// So that the files there are this scenario's alone.
static void use_own_dev_shm(void) {
    enter_namespaces(CLONE_NEWNS);
    cover_with_tmpfs("/dev/shm");
}

static struct node *open_named(uint64_t flags) {
    return OPEN(.with_caps = FI_SHARED_AV | FI_SOURCE, .av_name = "the job's", .av_flags = flags);
}

static void check_no_named_vector(void) {
    struct node *node = OPEN(.with_caps = FI_SHARED_AV);
    struct fid_av *av;
    CHECK_EQ(fi_av_open(node->domain, &(struct fi_av_attr){.name = "the job's", .flags = FI_READ}, &av, NULL),
             -FI_ENOENT);
    node_close(node);
    CHECK_EQ(count_paths("/dev/shm/*"), 0);
}

// Rank 0 keeps the vector, and the others only read it.
SCENARIO(named_vectors_are_shared, .ranks = 3, .placement = ONE_HOST, .prepare = use_own_dev_shm,
         .may_warn = "^rsfab: .*(FI_READ|not in the address vector)") {
    if (rank > 0)
        await_turn(NULL);
    struct node *node = open_named(rank > 0 ? FI_READ : 0);
    for (int other = 1; rank == 0 && other < ranks; other++)
        give_turn(other);
    publish_name(node, rank);
    // Posted before the sender is known, and yet its completion must name it.
    struct transfer *early =
        rank == 1 ? POST(node, RECEIVE, .any_source = true, .peer = 2, .size = TINY) : NULL;
    barrier(NULL);
    for (int other = 0; rank == 0 && other < ranks; other++)
        CHECK_EQ(insert_name(node, other), other);
    barrier(NULL);
    if (rank == 2)
        RUN(node, SEND, .peer = 1, .size = TINY);
    if (early)
        finish(node, early);
    for (int other = 0; other < ranks; other++) {
        check_lookup(node, other, other);
        if (other != rank)
            converse(node, other);
    }
    barrier(node);
    if (rank == 0)
        remove_address(node, 2);
    else
        CHECK_EQ(fi_av_insert(node->av, name_slot(0), 1, NULL, 0, NULL), -FI_EACCES);
    barrier(node);
    CHECK_EQ(fi_tinject(node->ep, NULL, 0, 2, 0), -FI_EINVAL);
    CHECK_EQ(count_paths("/dev/shm/*"), 1);
    node_leave(node);
    barrier(NULL);
    CHECK_EQ(count_paths("/dev/shm/*"), 0);
    barrier(NULL);
    check_no_named_vector();
}

// Then the two others insert at the same time, and must agree on who got which address.
SCENARIO(a_killed_jobs_named_vector_starts_afresh, .ranks = 3, .placement = ONE_HOST,
         .prepare = use_own_dev_shm) {
    enum { VICTIM = 2 };
    if (rank == VICTIM) {
        struct node *node = open_named(0);
        publish_name(node, rank);
        CHECK_EQ(insert_name(node, rank), 0);
        kill_rank(VICTIM);
    }
    await_end(NULL, VICTIM);
    CHECK_EQ(count_paths("/dev/shm/*"), 1);
    struct node *node = open_named(0);
    publish_name(node, rank);
    barrier(NULL);
    fi_addr_t own = insert_name(node, rank);
    CHECK(own < 2);
    barrier(NULL);
    check_lookup(node, 1 - own, 1 - rank);
    converse(node, 1 - own);
    node_leave(node);
    barrier(NULL);
    CHECK_EQ(count_paths("/dev/shm/*"), 0);
}
