// Address vectors, and senders that are not in them.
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

SCENARIO(bad_names_fail_alone, .ranks = 1, .path = "none", .may_warn = "^rsfab: .*(name|address)") {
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
    struct node *node = OPEN(.av_type = type);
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
    struct node *node = JOIN();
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
