// Memory regions, and reads and writes of them.
#include "../harness/scenario.h"

// MPICH sets the top bit of its keys.
static const uint64_t KEY = 0x8000000000000abc;
static const uint64_t BOTH_WAYS = FI_REMOTE_READ | FI_REMOTE_WRITE;

SCENARIO(registration, .ranks = 1, .path = "self") {
    struct node *node = JOIN();
    struct buffer buffer = buffer_new(SMALL, 1);
    struct iovec *iov = buffer.pieces;
    struct fi_mr_attr attributes = {.mr_iov = iov, .iov_count = 1, .access = BOTH_WAYS, .requested_key = 3};
    struct fid_mr *mrs[3], *twin;
    OK(fi_mr_reg(node->domain, iov->iov_base, SMALL, BOTH_WAYS, 0, 1, 0, &mrs[0], &buffer));
    OK(fi_mr_regv(node->domain, iov, 1, BOTH_WAYS, 0, 2, 0, &mrs[1], NULL));
    OK(fi_mr_regattr(node->domain, &attributes, 0, &mrs[2]));
    CHECK(mrs[0]->fid.context == &buffer);
    CHECK_EQ(fi_mr_regattr(node->domain, &attributes, 0, &twin), -FI_ENOKEY);

    for (uint64_t key = 1; key <= COUNT(mrs); key++) {
        CHECK_EQ(fi_mr_key(mrs[key - 1]), key);
        struct op op = {WRITE, .seed = key, .size = SMALL, .key = key, .flags = FI_DELIVERY_COMPLETE};
        finish(node, post(node, op));
        buffer_check(&buffer, payload_seed(op), SMALL);
        OK(fi_close(&mrs[key - 1]->fid));
    }
    OK(fi_mr_regattr(node->domain, &attributes, 0, &twin));
    OK(fi_close(&twin->fid));
    buffer_free(&buffer);
    node_leave(node);
}

static void check_notice(struct node *node, struct op write) {
    struct entry entry = next_entry(node);
    OK(entry.cq.err);
    CHECK(entry.cq.op_context == NULL);
    CHECK_EQ(entry.cq.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    CHECK_EQ(entry.cq.data, remote_data(write));
    CHECK_EQ(entry.cq.len, write.size);
}

// The first rank works on the region of the last, which may be itself. The data ends where the region does.
static void write_and_read_back(struct node *node, struct op op) {
    bool target = rank == ranks - 1;
    struct region region = region_open(node, op.offset + op.size, BOTH_WAYS, KEY);
    barrier(node);
    struct transfer *out = rank == 0 ? post(node, op) : NULL;
    if (op.flags & FI_REMOTE_CQ_DATA) {
        if (target) {
            check_notice(node, op);
            pattern_check(region.bytes + op.offset, op.size, payload_seed(op), 0);
        }
        barrier(node);
    }
    if (out) {
        finish(node, out);
        RUN(node, SEND, .peer = op.peer, .flags = FI_FENCE);
    }
    if (target) {
        RUN(node, RECEIVE, .peer = 0);
        blank_check(region.bytes, op.offset);
        pattern_check(region.bytes + op.offset, op.size, payload_seed(op), 0);
    }
    op.verb = READ;
    op.form %= INJECT;
    op.flags = 0;
    if (rank == 0)
        finish(node, post(node, op));
    barrier(node);
    region_close(region);
}

static void every_form(void) {
    const struct op calls[] = {{.form = PLAIN},
                               {.form = VECTOR},
                               {.form = MESSAGE},
                               {.form = INJECT},
                               {.flags = FI_INJECT},
                               {.form = PLAIN, .flags = FI_REMOTE_CQ_DATA},
                               {.form = MESSAGE, .flags = FI_REMOTE_CQ_DATA},
                               {.form = INJECT, .flags = FI_REMOTE_CQ_DATA}};
    struct node *node = JOIN();
    for (size_t i = 0; i < COUNT(calls) * edge_size_count; i++) {
        struct op op = calls[i / edge_size_count];
        op.verb = WRITE;
        op.peer = ranks - 1;
        op.seed = i;
        op.size = edge_sizes[i % edge_size_count];
        op.key = KEY;
        op.offset = random_below(100);
        note("%zu bytes, form %d, flags %#lx", op.size, op.form, op.flags);
        // On one rank the notice and the write's own completion would share a queue, in either order.
        if (fits_its_form(op) && (ranks > 1 || !(op.flags & FI_REMOTE_CQ_DATA)))
            write_and_read_back(node, op);
    }
    node_leave(node);
}

SCENARIO(forms, .ranks = 2) {
    every_form();
}

SCENARIO(forms_to_self, .ranks = 1, .path = "self") {
    every_form();
}

SCENARIO(many_in_flight_both_ways, .ranks = 2, .lossy = true) {
    enum { TRANSFERS = 200 };
    struct node *node = JOIN();
    struct region region = region_open(node, (size_t)TRANSFERS * LARGE, BOTH_WAYS, KEY);
    barrier(node);
    for (enum verb verb = WRITE; verb <= READ; verb++) {
        struct transfer *transfers[TRANSFERS];
        for (size_t i = 0; i < TRANSFERS; i++)
            transfers[i] = POST(node, verb, .peer = 1 - rank, .seed = 2 * i + rank,
                                .size = protocol_sizes[i % PROTOCOLS], .key = KEY, .offset = i * LARGE,
                                .flags = FI_DELIVERY_COMPLETE);
        for (size_t i = 0; i < TRANSFERS; i++)
            finish(node, transfers[i]);
    }
    barrier(node);
    region_close(region);
    node_leave(node);
}

static void expect_refusal(struct node *node, struct op op, uint64_t key, uint64_t offset, int error) {
    note("verb %d, %zu bytes, key %lu, offset %lu", op.verb, op.size, key, offset);
    op.key = key;
    op.offset = offset;
    struct transfer *transfer = post(node, op);
    await(node, transfer);
    if (op.verb == READ)
        buffer_check(&transfer->buffer, 0, 0);
    finish_with_error(node, transfer, error);
}

// No completion level is asked for, and the refusal must still reach the caller.
SCENARIO(keys_bounds_and_access_are_checked, .ranks = 2) {
    enum { OPEN_TO_ALL, READ_ONLY, WRITE_ONLY, LOCAL_ONLY, REGIONS, CLOSED, UNKNOWN };
    const uint64_t access[REGIONS] = {BOTH_WAYS, FI_REMOTE_READ, FI_REMOTE_WRITE,
                                      FI_READ | FI_WRITE | FI_SEND};
    struct node *node = JOIN();
    struct region regions[REGIONS];
    for (int key = 0; key < REGIONS; key++) {
        regions[key] = region_open(node, LARGE, access[key], key);
        buffer_fill(&regions[key].buffer, key);
    }
    region_close(region_open(node, LARGE, BOTH_WAYS, CLOSED));
    barrier(node);
    for (size_t i = 0; i < 2 * PROTOCOLS; i++) {
        struct op op = {i % 2 ? READ : WRITE, .peer = 1 - rank, .size = protocol_sizes[i / 2]};
        expect_refusal(node, op, UNKNOWN, 0, FI_ENOKEY);
        expect_refusal(node, op, CLOSED, 0, FI_ENOKEY);
        expect_refusal(node, op, OPEN_TO_ALL, LARGE - op.size + 1, FI_EACCES);
        expect_refusal(node, op, OPEN_TO_ALL, LARGE + 1, FI_EACCES);
        expect_refusal(node, op, OPEN_TO_ALL, 1ULL << 32, FI_EACCES);
        expect_refusal(node, op, OPEN_TO_ALL, UINT64_MAX - 3, FI_EACCES);
        expect_refusal(node, op, op.verb == READ ? WRITE_ONLY : READ_ONLY, 0, FI_EACCES);
        expect_refusal(node, op, LOCAL_ONLY, 0, FI_ENOKEY);
    }
    converse(node, 1 - rank);
    barrier(node);
    for (int key = 0; key < REGIONS; key++) {
        buffer_check(&regions[key].buffer, key, LARGE);
        region_close(regions[key]);
    }
    node_leave(node);
}

SCENARIO(a_refused_inject_is_reported, .ranks = 2) {
    struct node *node = JOIN();
    release(POST(node, WRITE, .form = INJECT, .peer = 1 - rank, .size = TINY, .key = KEY));
    struct entry entry = next_entry(node);
    CHECK_EQ(entry.cq.err, FI_ENOKEY);
    CHECK(entry.cq.op_context == NULL);
    converse(node, 1 - rank);
    node_leave(node);
}

// Once fi_close has succeeded, the memory is the application's again, even with a transfer under way.
SCENARIO(closing_a_region_ends_access_to_it, .ranks = 2) {
    const size_t size = 32 * MIB;
    struct node *node = JOIN();
    for (enum verb verb = WRITE; verb <= READ; verb++) {
        struct op op = {verb, .peer = 1, .size = size, .key = KEY, .flags = FI_DELIVERY_COMPLETE};
        struct region region = region_open(node, size, BOTH_WAYS, KEY);
        buffer_fill(&region.buffer, payload_seed(op));
        barrier(node);
        struct transfer *transfer = rank == 0 ? post(node, op) : NULL;
        catch_up(node, 0, 1);
        WHILE_WAITING (fi_close(&region.mr->fid) == -FI_EBUSY)
            progress(node);
        buffer_blank(&region.buffer);
        if (transfer && await(node, transfer)->cq.err)
            finish_with_error(node, transfer, FI_ENOKEY);
        else if (transfer)
            finish(node, transfer);
        barrier(node);
        blank_check(region.bytes, size);
        buffer_free(&region.buffer);
    }
    node_leave(node);
}

// The target polls nothing but a counter, and finds the data in place when that moves. Reads and refusals
// leave a region's counter alone.
SCENARIO(targets_count_what_is_done_to_them, .ranks = 2) {
    enum { OTHER_KEY = 1 };
    struct node *node = OPEN_BARE(.with_caps = FI_RMA_EVENT | FI_ATOMIC);
    struct fid_cntr *written = counter_open(node), *read = counter_open(node), *changes = counter_open(node);
    node_add_endpoint(node);
    OK(fi_ep_bind(node->ep, &written->fid, FI_REMOTE_WRITE));
    OK(fi_ep_bind(node->ep, &read->fid, FI_REMOTE_READ));
    OK(fi_enable(node->ep));
    struct region other = region_open(node, LARGE, BOTH_WAYS, OTHER_KEY),
                  region = region_open(node, LARGE, BOTH_WAYS, KEY);
    OK(fi_mr_bind(region.mr, &changes->fid, FI_REMOTE_WRITE));
    OK(fi_mr_enable(region.mr));
    node_meet(node);
    for (size_t i = 0; i < PROTOCOLS; i++) {
        struct op op = {WRITE, .peer = 1 - rank, .seed = i, .size = protocol_sizes[i], .key = KEY};
        note("%zu bytes", op.size);
        struct transfer *out = post(node, op);
        await_count(changes, i + 1);
        pattern_check(region.bytes, op.size, payload_seed(op), 0);
        finish(node, out);
        RUN(node, READ, .peer = op.peer, .seed = i, .size = op.size, .key = KEY);
        RUN(node, WRITE, .peer = op.peer, .size = op.size, .key = OTHER_KEY);
        expect_refusal(node, op, KEY, LARGE, FI_EACCES);
        await_count(written, 2 * (i + 1));
        await_count(read, i + 1);
        barrier(node);
    }
    uint8_t byte = 0;
    struct transfer *call = new_call();
    OK(fi_fetch_atomic(node->ep, NULL, 1, NULL, &byte, NULL, 1 - rank, 0, KEY, FI_UINT8, FI_ATOMIC_READ,
                       call));
    finish_call(node, call, FI_ATOMIC | FI_READ, 0);
    OK(fi_inject_atomic(node->ep, &byte, 1, 1 - rank, 0, KEY, FI_UINT8, FI_BXOR));
    await_count(written, 2 * PROTOCOLS + 1);
    CHECK_EQ(fi_cntr_read(changes), PROTOCOLS + 1);
    CHECK_EQ(region.bytes[0], 0);
    barrier(node);
    CHECK_EQ(fi_close(&changes->fid), -FI_EBUSY);
    region_close(region);
    region_close(other);
    OK(fi_close(&node->ep->fid));
    node->ep = NULL;
    OK(fi_close(&changes->fid));
    OK(fi_close(&written->fid));
    OK(fi_close(&read->fid));
    node_close(node);
}

// Basic regions have the provider's keys and virtual addresses, scalable ones the caller's keys and offsets.
// A raw key with its base works for both.
SCENARIO(old_registration_modes_and_raw_keys, .ranks = 1, .path = "self") {
    const int modes[] = {FI_MR_BASIC, FI_MR_SCALABLE};
    for (size_t i = 0; i < COUNT(modes); i++) {
        bool basic = modes[i] == FI_MR_BASIC;
        struct node *node = JOIN(.mr_mode = modes[i]);
        CHECK_EQ(node->info->domain_attr->mr_mode, modes[i]);
        struct region region = region_open(node, SMALL, BOTH_WAYS, KEY),
                      twin = region_open(node, SMALL, BOTH_WAYS, basic ? KEY : KEY + 1);
        CHECK(fi_mr_key(region.mr) != fi_mr_key(twin.mr));
        CHECK(basic || fi_mr_key(region.mr) == KEY);

        uint8_t raw[2 * sizeof(uint64_t)];
        uint64_t base, key;
        size_t size = 1;
        CHECK_EQ(fi_mr_raw_attr(region.mr, &base, raw, &size, 0), -FI_ETOOSMALL);
        CHECK_EQ(size, node->info->domain_attr->mr_key_size);
        OK(fi_mr_raw_attr(region.mr, &base, raw, &size, 0));
        CHECK_EQ(base, basic ? (uintptr_t)region.bytes : 0);
        OK(fi_mr_map_raw(node->domain, base, raw, size, &key, 0));
        CHECK_EQ(key, fi_mr_key(region.mr));

        struct op op = {WRITE, .size = SMALL - TINY, .key = key, .offset = base + TINY,
                        .flags = FI_DELIVERY_COMPLETE};
        finish(node, post(node, op));
        expect_refusal(node, op, key, base - 1, FI_EACCES);
        expect_refusal(node, op, key, basic ? 0 : (uintptr_t)region.bytes, FI_EACCES);
        blank_check(region.bytes, TINY);
        pattern_check(region.bytes + TINY, op.size, payload_seed(op), 0);
        blank_check(twin.bytes, SMALL);
        OK(fi_mr_unmap_key(node->domain, key));
        region_close(region);
        region_close(twin);
        node_leave(node);
    }
}
