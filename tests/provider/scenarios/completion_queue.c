// Completion queues: formats, growth, error entries and selective completion.
#include "../harness/scenario.h"

static const struct {
    enum fi_cq_format format;
    size_t size;
} FORMATS[] = {{FI_CQ_FORMAT_CONTEXT, sizeof(struct fi_cq_entry)},
               {FI_CQ_FORMAT_MSG, sizeof(struct fi_cq_msg_entry)},
               {FI_CQ_FORMAT_DATA, sizeof(struct fi_cq_data_entry)},
               {FI_CQ_FORMAT_TAGGED, sizeof(struct fi_cq_tagged_entry)}};

enum { BATCH = 5 };

static struct op numbered_message(enum verb verb, size_t i) {
    return (struct op){verb, .peer = 1 - rank, .tag = 100 + i, .size = 1 + i, .flags = FI_REMOTE_CQ_DATA};
}

// The array has one spare entry, which a wrong stride would overwrite.
static void read_batch(struct node *node, size_t entry_size) {
    struct transfer *in[BATCH];
    for (size_t i = 0; i < BATCH; i++)
        in[i] = post(node, numbered_message(RECEIVE, i));
    char *entries = allocate(BATCH + 1, entry_size);
    pattern_fill(entries + BATCH * entry_size, entry_size, 0, 0);
    size_t taken = 0;
    WHILE_WAITING (taken < BATCH) {
        ssize_t count = fi_cq_read(node->cq, entries + taken * entry_size, BATCH + 1 - taken);
        CHECK(count > 0 || count == -FI_EAGAIN);
        taken += count > 0 ? count : 0;
    }
    pattern_check(entries + BATCH * entry_size, entry_size, 0, 0);
    for (size_t i = 0; i < BATCH; i++) {
        struct op op = in[i]->op;
        struct fi_cq_tagged_entry expected = {
            in[i], FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, op.size, NULL, remote_data(op), op.tag};
        struct fi_cq_tagged_entry actual = expected;
        memcpy(&actual, entries + i * entry_size, entry_size);
        // Only a multi-receive has to report its buffer.
        actual.buf = NULL;
        OK(memcmp(&actual, &expected, sizeof actual));
        buffer_check(&in[i]->buffer, payload_seed(op), op.size);
        release(in[i]);
    }
    free(entries);
}

SCENARIO(every_format, .ranks = 2) {
    for (size_t f = 0; f < COUNT(FORMATS); f++) {
        note("format %d", FORMATS[f].format);
        struct node *node = JOIN(.cq_format = rank == 1 ? FORMATS[f].format : FI_CQ_FORMAT_TAGGED);
        if (rank == 1)
            read_batch(node, FORMATS[f].size);
        for (size_t i = 0; rank == 0 && i < BATCH; i++)
            finish(node, post(node, numbered_message(SEND, i)));
        node_leave(node);
    }
}

SCENARIO(grows_and_keeps_order, .ranks = 2) {
    enum { MESSAGES = 20000 };
    static struct transfer *transfers[MESSAGES];
    struct node *node = JOIN(.cq_size = 4);
    for (size_t i = 0; i < MESSAGES; i++)
        transfers[i] = POST(node, rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .seed = i, .size = TINY);
    // The last receive is complete once its bytes are in place, and until then nothing is read.
    if (rank == 1) {
        uint64_t last;
        pattern_fill(&last, TINY, payload_seed(transfers[MESSAGES - 1]->op), 0);
        WHILE_WAITING (memcmp(transfers[MESSAGES - 1]->buffer.pieces[0].iov_base, &last, TINY) != 0)
            progress(node);
    }
    barrier(node);
    for (size_t i = 0; i < MESSAGES; i++) {
        await(node, transfers[i]);
        CHECK(rank == 0 || i + 1 == MESSAGES || !transfers[i + 1]->done);
        finish(node, transfers[i]);
    }
    node_leave(node);
}

SCENARIO(an_error_blocks_reads_until_it_is_taken, .ranks = 1, .path = "none") {
    struct node *node = JOIN();
    struct fi_cq_tagged_entry success;
    // Newer cores have a longer entry, whose tail must not be written for this API version.
    struct {
        struct fi_cq_err_entry entry;
        uint64_t tail;
    } error = {.tail = 0x5afe};
    CHECK_EQ(fi_cq_read(node->cq, &success, 1), -FI_EAGAIN);
    CHECK_EQ(fi_cq_readerr(node->cq, &error.entry, 0), -FI_EAGAIN);

    struct transfer *in = POST(node, RECEIVE, .any_source = true, .size = TINY);
    OK(fi_cancel(&node->ep->fid, in));
    for (int i = 0; i < 2; i++)
        CHECK_EQ(fi_cq_read(node->cq, &success, 1), -FI_EAVAIL);
    CHECK_EQ(fi_cq_readerr(node->cq, &error.entry, 0), 1);
    CHECK(error.entry.op_context == in);
    CHECK_EQ(error.entry.err, FI_ECANCELED);
    CHECK_EQ(error.tail, 0x5afe);
    CHECK_EQ(fi_cq_read(node->cq, &success, 1), -FI_EAGAIN);
    release(in);
    node_leave(node);
}

// Programs read these two with an entry that they never cleared, as fabtests does.
SCENARIO(a_cancel_and_an_empty_peek_write_no_error_data, .ranks = 1, .path = "none") {
    struct node *node = JOIN();
    for (int is_peek = 0; is_peek < 2; is_peek++) {
        struct transfer *in = POST(node, RECEIVE, .any_source = true, .flags = is_peek ? FI_PEEK : 0);
        if (!is_peek)
            OK(fi_cancel(&node->ep->fid, in));
        void *unmapped = (void *)8;
        struct fi_cq_err_entry error = {.err_data = unmapped, .err_data_size = 64};
        CHECK_EQ(fi_cq_readerr(node->cq, &error, 0), 1);
        CHECK_EQ(error.err, is_peek ? FI_ENOMSG : FI_ECANCELED);
        CHECK(error.err_data == unmapped && error.err_data_size == 0);
        check_contains(fi_cq_strerror(node->cq, error.prov_errno, error.err_data, NULL, 0),
                       strerror(error.err));
        release(in);
    }
    node_leave(node);
}

// MPICH offers 64 bytes.
SCENARIO(error_data_fits_the_callers_buffer, .ranks = 2, .warns = PEER_DIED) {
    struct node *node = JOIN();
    converse(node, 1 - rank);
    prepare_for_a_death(node);
    if (rank == 1) {
        give_turn(0);
        pause();
    }
    await_turn(node);
    kill_rank(1);
    for (size_t room = 1; room <= 64; room *= 8) {
        struct transfer *in = POST(node, RECEIVE, .peer = 1);
        struct buffer data = buffer_new(room, 1);
        struct fi_cq_err_entry error = {.err_data = data.pieces[0].iov_base, .err_data_size = room};
        WHILE_WAITING (fi_cq_read(node->cq, &error, 1) != -FI_EAVAIL)
            continue;
        CHECK_EQ(fi_cq_readerr(node->cq, &error, 0), 1);
        CHECK_EQ(error.err, FI_ECONNRESET);
        CHECK(error.err_data == data.pieces[0].iov_base && error.err_data_size <= room);
        char text[256];
        fi_cq_strerror(node->cq, error.prov_errno, error.err_data, text, sizeof text);
        if (room == 64)
            check_contains(text, "peer ");
        buffer_free(&data);
        release(in);
    }
    node_close(node);
}

SCENARIO(each_direction_has_its_own_queue, .ranks = 2) {
    struct node *node = JOIN(), sending = *node, receiving = *node;
    struct fi_cq_attr attributes = {.format = FI_CQ_FORMAT_TAGGED};
    OK(fi_cq_open(node->domain, &attributes, &receiving.cq, NULL));
    OK(fi_endpoint(node->domain, node->info, &sending.ep, NULL));
    receiving.ep = sending.ep;
    OK(fi_ep_bind(sending.ep, &node->av->fid, 0));
    OK(fi_ep_bind(sending.ep, &sending.cq->fid, FI_TRANSMIT));
    OK(fi_ep_bind(sending.ep, &receiving.cq->fid, FI_RECV));
    OK(fi_enable(sending.ep));
    publish_name(&sending, rank);
    barrier(NULL);
    fi_addr_t other = insert_name(node, 1 - rank);

    struct transfer *out = POST(&sending, SEND, .peer = other, .size = LARGE);
    struct transfer *in = POST(&receiving, RECEIVE, .peer = other, .size = LARGE);
    finish(&sending, out);
    CHECK(stays_pending(&sending, in));
    finish(&receiving, in);
    barrier(node);
    OK(fi_close(&sending.ep->fid));
    OK(fi_close(&receiving.cq->fid));
    node_close(node);
}

// Calls without a flags argument take `op_flags`; the others take only their own.
static void check_selection(uint64_t selective, uint64_t op_flags) {
    const struct op calls[] = {
        {.form = PLAIN}, {.form = VECTOR}, {.form = MESSAGE}, {.flags = FI_COMPLETION}};
    struct node *node =
        JOIN(.selective = selective, .tx_op_flags = op_flags, .rx_op_flags = op_flags, .counters = true);
    bool chosen = selective & (rank == 0 ? FI_TRANSMIT : FI_RECV);
    for (size_t i = 0; i < COUNT(calls) * PROTOCOLS; i++) {
        note("selective %#lx, op_flags %#lx, case %zu", selective, op_flags, i);
        struct op op = calls[i / PROTOCOLS];
        op.verb = rank == 0 ? SEND : RECEIVE;
        op.peer = 1 - rank;
        op.tag = i;
        op.size = protocol_sizes[i % PROTOCOLS];
        struct transfer *transfer = post(node, op);
        OK(fi_cntr_wait(node->counters[rank == 0 ? SENDS : RECEIVES], i + 1, -1));
        if (!chosen || op.flags || (op.form != MESSAGE && op_flags)) {
            finish(node, transfer);
        } else {
            CHECK(!collect(node));
            buffer_check(&transfer->buffer, payload_seed(op), op.size);
            release(transfer);
        }
    }
    node_leave(node);
}

SCENARIO(selective_completion, .ranks = 2) {
    check_selection(FI_TRANSMIT | FI_RECV, 0);
    check_selection(FI_TRANSMIT | FI_RECV, FI_COMPLETION);
    check_selection(FI_TRANSMIT, 0);
    check_selection(FI_RECV, 0);
}

SCENARIO(errors_are_reported_even_when_unselected, .ranks = 2) {
    struct node *node = JOIN(.selective = FI_TRANSMIT | FI_RECV);
    exchange(node, (struct op){.peer = 1, .size = SMALL, .flags = FI_COMPLETION},
             (struct op){.peer = 0, .size = SMALL, .slack = -1}, POSTED_FIRST);
    finish_with_error(node, POST(node, READ, .peer = 1 - rank, .size = TINY, .key = 1), FI_ENOKEY);
    node_leave(node);
}
