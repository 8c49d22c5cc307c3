// Buffers that take many untagged messages.
#include "../harness/scenario.h"

enum { MESSAGES = 60, MAX_BUFFERS = MESSAGES + 1 };

struct pool {
    struct transfer *buffers[MAX_BUFFERS];
    bool released[MAX_BUFFERS];
    size_t count;
};

// Where a message must land, if each follows the last with no gap.
struct place {
    size_t buffer, offset, size;
    bool seen;
};

static struct transfer *post_buffer(struct node *node, size_t size) {
    struct transfer *transfer = prepare((struct op){RECEIVE, .untagged = true, .size = size});
    struct fi_msg message = {transfer->buffer.pieces, NULL, 1, FI_ADDR_UNSPEC, transfer, 0};
    OK(fi_recvmsg(node->ep, &message, FI_MULTI_RECV | FI_COMPLETION));
    return transfer;
}

static void set_minimum(struct node *node, size_t minimum) {
    OK(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, sizeof minimum));
}

static struct op message_of(size_t number, size_t size) {
    return (struct op){SEND,           .untagged = true, .peer = 1,
                       .seed = number, .size = size,     .flags = FI_REMOTE_CQ_DATA};
}

// Long messages may complete after later short ones, so the CQ data says which one this is.
static void check_message(const struct entry *entry, struct place *places, const struct pool *pool) {
    size_t i = 0;
    while (i < MESSAGES && remote_data(message_of(i, 0)) != entry->cq.data)
        i++;
    CHECK(i < MESSAGES && !places[i].seen);
    places[i].seen = true;
    const struct transfer *buffer = pool->buffers[places[i].buffer];
    CHECK(entry->cq.op_context == buffer && !pool->released[places[i].buffer]);
    CHECK(entry->cq.buf == (char *)buffer->buffer.pieces[0].iov_base + places[i].offset);
    CHECK_EQ(entry->cq.len, places[i].size);
    pattern_check(entry->cq.buf, places[i].size, payload_seed(message_of(i, 0)), 0);
}

static void drain(struct node *node, struct place *places, struct pool *pool, size_t full_buffers) {
    for (size_t messages = 0, releases = 0; messages < MESSAGES || releases < full_buffers;) {
        struct entry entry = next_entry(node);
        OK(entry.cq.err);
        CHECK(entry.cq.flags & (FI_RECV | FI_MULTI_RECV));
        if (entry.cq.flags & FI_RECV) {
            check_message(&entry, places, pool);
            messages++;
        }
        for (size_t b = 0; b < pool->count; b++)
            if (entry.cq.flags & FI_MULTI_RECV && entry.cq.op_context == pool->buffers[b]) {
                CHECK(b < full_buffers && !pool->released[b]);
                pool->released[b] = true;
                releases++;
            }
    }
}

static void stream(size_t largest, enum timing timing) {
    note("messages of up to %zu bytes, timing %d", largest, timing);
    struct node *node = JOIN();
    set_minimum(node, largest);
    size_t capacity = 4 * largest, buffer = 0, used = 0;
    struct place places[MESSAGES];
    for (size_t i = 0; i < MESSAGES; i++) {
        places[i] = (struct place){buffer, used, random_below(1 + (i % 2 ? largest : TINY)), false};
        used += places[i].size;
        if (capacity - used < largest) {
            buffer++;
            used = 0;
        }
    }

    if (rank == 0) {
        struct transfer *out[MESSAGES];
        await_turn(node);
        for (size_t i = 0; i < MESSAGES; i++)
            out[i] = post(node, message_of(i, places[i].size));
        if (timing == SENT_FIRST)
            catch_up(node, 0, 1);
        for (size_t i = 0; i < MESSAGES; i++)
            finish(node, out[i]);
    } else {
        if (timing == SENT_FIRST) {
            give_turn(0);
            catch_up(node, 0, 1);
        }
        struct pool pool = {0};
        while (pool.count <= buffer)
            pool.buffers[pool.count++] = post_buffer(node, capacity);
        if (timing == POSTED_FIRST)
            give_turn(0);
        drain(node, places, &pool, buffer);
        // The last buffer still has room, and MPICH cancels such buffers at the end.
        OK(fi_cancel(&node->ep->fid, pool.buffers[buffer]));
        blank_check((char *)pool.buffers[buffer]->buffer.pieces[0].iov_base + used, capacity - used);
        finish_with_error(node, pool.buffers[buffer], FI_ECANCELED);
        while (buffer > 0)
            release(pool.buffers[--buffer]);
    }
    node_leave(node);
}

SCENARIO(posted_buffers_fill_in_order, .ranks = 2) {
    for (size_t i = 0; i < PROTOCOLS; i++)
        stream(protocol_sizes[i], POSTED_FIRST);
}

SCENARIO(queued_messages_fill_new_buffers, .ranks = 2) {
    for (size_t i = 0; i < PROTOCOLS; i++)
        stream(protocol_sizes[i], SENT_FIRST);
}

SCENARIO(release_is_reported_under_selective_completion, .ranks = 2) {
    struct node *node = JOIN(.selective = FI_RECV, .rx_op_flags = FI_MULTI_RECV);
    set_minimum(node, SMALL);
    if (rank == 0) {
        for (size_t i = 0; i < 3; i++)
            finish(node, post(node, message_of(i, SMALL)));
    } else {
        struct transfer *in = POST(node, RECEIVE, .untagged = true, .peer = 0, .size = 3 * SMALL + 1);
        const struct entry *entry = await(node, in);
        OK(entry->cq.err);
        CHECK(entry->cq.flags & FI_MULTI_RECV);
        for (size_t i = 0; i < 3; i++)
            pattern_check((char *)in->buffer.pieces[0].iov_base + i * SMALL, SMALL,
                          payload_seed(message_of(i, 0)), 0);
        release(in);
    }
    node_leave(node);
}

SCENARIO(an_oversized_message_is_truncated_and_releases_the_buffer, .ranks = 2) {
    struct node *node = JOIN();
    set_minimum(node, 1);
    for (size_t i = 0; i < PROTOCOLS; i++) {
        struct op message = message_of(i, protocol_sizes[i]);
        if (rank == 0) {
            finish(node, post(node, message));
            continue;
        }
        struct transfer *in = post_buffer(node, message.size - 5);
        struct entry entry = next_entry(node);
        CHECK_EQ(entry.cq.err, FI_ETRUNC);
        CHECK_EQ(entry.cq.len, message.size - 5);
        CHECK_EQ(entry.cq.olen, 5);
        if (!(entry.cq.flags & FI_MULTI_RECV))
            entry = next_entry(node);
        CHECK(entry.cq.op_context == in && entry.cq.flags & FI_MULTI_RECV);
        buffer_check(&in->buffer, payload_seed(message), message.size - 5);
        release(in);
    }
    node_leave(node);
}
