#include <sys/param.h>

#include "scenario.h"

#define AROUND(size) (size) - 1, (size), (size) + 1

// Tags that scenarios leave alone.
static const uint64_t CATCH_UP_TAG = 0xcac0ULL << 48, CONVERSE_TAG = 0xc0e0ULL << 48;

const size_t protocol_sizes[PROTOCOLS] = {TINY, SMALL, MEDIUM, LARGE};
const size_t edge_sizes[] = {AROUND(1),        AROUND(8),         AROUND(40),       AROUND(64),
                             AROUND(4 * KIB),  AROUND(8 * KIB),   AROUND(16 * KIB), AROUND(32 * KIB),
                             AROUND(64 * KIB), AROUND(256 * KIB), MIB + 3};
const size_t edge_size_count = COUNT(edge_sizes);

uint64_t payload_seed(struct op op) {
    return mix(op.tag) + op.seed;
}

uint64_t remote_data(struct op op) {
    return ~mix(payload_seed(op));
}

static bool is_outgoing(struct op op) {
    return op.verb == SEND || op.verb == WRITE;
}

static bool is_injected(struct op op) {
    return op.form == INJECT || op.flags & FI_INJECT;
}

bool fits_its_form(struct op op) {
    return !is_injected(op) || op.size <= INJECT_SIZE;
}

struct transfer *prepare(struct op op) {
    if (op.flags & ~FI_REMOTE_CQ_DATA)
        op.form = MESSAGE;
    struct transfer *transfer = allocate(1, sizeof *transfer);
    transfer->op = op;
    size_t pieces = op.form == VECTOR ? MAX_PIECES : op.form == MESSAGE ? 1 + op.size % 3 : 1;
    transfer->buffer = buffer_new_in(op.memory, op.size + op.slack, pieces);
    if (is_outgoing(op))
        buffer_fill(&transfer->buffer, payload_seed(op));
    return transfer;
}

void start(struct node *node, struct transfer *transfer) {
    bool injected = is_injected(transfer->op);
    ssize_t result;
    WHILE_WAITING ((result = submit(node, transfer)) == -FI_EAGAIN && injected)
        progress(node);
    OK(result);
    if (injected)
        buffer_blank(&transfer->buffer);
}

struct transfer *post(struct node *node, struct op op) {
    struct transfer *transfer = prepare(op);
    start(node, transfer);
    return transfer;
}

static void hand_over(struct node *node, const struct entry *entry) {
    struct transfer *transfer = entry->cq.op_context;
    if (transfer) {
        CHECK(!transfer->done);
        transfer->entry = *entry;
        transfer->done = true;
    } else if (entry->cq.err) {
        fail("error %d without a context: %s", entry->cq.err, entry->explanation);
    } else {
        node->anonymous++;
    }
}

bool collect(struct node *node) {
    struct entry entry;
    bool found = poll_entry(node, &entry);
    if (found)
        hand_over(node, &entry);
    return found;
}

bool stays_pending(struct node *node, const struct transfer *transfer) {
    progress_for(node, 0.05);
    while (collect(node))
        continue;
    return !transfer->done;
}

const struct entry *await(struct node *node, const struct transfer *transfer) {
    // Another thread may take the entry, so a poller must keep looking at the transfer.
    if (node->options.wait_obj == FI_WAIT_NONE)
        WHILE_WAITING (!transfer->done)
            while (!transfer->done && collect(node))
                continue;
    while (!transfer->done) {
        struct entry entry = next_entry(node);
        hand_over(node, &entry);
    }
    return &transfer->entry;
}

void release(struct transfer *transfer) {
    buffer_free(&transfer->buffer);
    free(transfer);
}

static uint64_t expected_flags(struct op op) {
    uint64_t kind = op.untagged ? FI_MSG : FI_TAGGED;
    switch (op.verb) {
    case SEND:
        return kind | FI_SEND;
    case RECEIVE:
        return kind | FI_RECV | (op.flags & FI_REMOTE_CQ_DATA);
    default:
        return FI_RMA | (op.verb == WRITE ? FI_WRITE : FI_READ);
    }
}

static void check_error(const struct entry *entry, int error) {
    if (entry->cq.err != error)
        fail("completed with error %d (%s), expected %d (%s): %s", entry->cq.err, fi_strerror(entry->cq.err),
             error, fi_strerror(error), entry->explanation);
}

static void check_received(const struct node *node, const struct transfer *transfer) {
    const struct entry *entry = &transfer->entry;
    struct op op = transfer->op;
    size_t stored = op.size + MIN(op.slack, 0);
    CHECK_EQ(entry->cq.len, stored);
    CHECK_EQ(entry->cq.olen, op.size - stored);
    if (!op.untagged)
        CHECK_EQ(entry->cq.tag, op.tag);
    if (op.flags & FI_REMOTE_CQ_DATA)
        CHECK_EQ(entry->cq.data, remote_data(op));
    if (!entry->cq.err && node->info->caps & FI_SOURCE)
        CHECK_EQ(entry->source, op.peer);
    buffer_check(&transfer->buffer, payload_seed(op), stored);
}

void finish(struct node *node, struct transfer *transfer) {
    struct op op = transfer->op;
    if (op.form != INJECT) {
        const struct entry *entry = await(node, transfer);
        check_error(entry, op.slack < 0 ? FI_ETRUNC : 0);
        // libfabric leaves open whether these echo the caller's request.
        uint64_t optional = FI_COMPLETION | FI_CLAIM | (is_outgoing(op) ? FI_REMOTE_CQ_DATA : 0);
        CHECK_EQ(entry->cq.flags & ~optional, expected_flags(op));
        if (op.verb == RECEIVE)
            check_received(node, transfer);
        else if (!(op.flags & FI_INJECT))
            buffer_check(&transfer->buffer, payload_seed(op), op.size);
    }
    release(transfer);
}

void finish_with_error(struct node *node, struct transfer *transfer, int error) {
    check_error(await(node, transfer), error);
    uint64_t kind = expected_flags(transfer->op) & ~FI_REMOTE_CQ_DATA;
    CHECK_EQ(transfer->entry.cq.flags & kind, kind);
    release(transfer);
}

struct transfer *new_call(void) {
    return prepare((struct op){0});
}

void finish_call(struct node *node, struct transfer *call, uint64_t flags, int error) {
    check_error(await(node, call), error);
    CHECK_EQ(call->entry.cq.flags, flags);
    release(call);
}

void finish_with_lost_peer(struct node *node, struct transfer *transfer, int error) {
    const struct entry *entry = await(node, transfer);
    check_error(entry, error);
    char process[32];
    snprintf(process, sizeof process, "(pid %d on ", pid_of((int)transfer->op.peer));
    check_contains(entry->explanation, "peer ");
    check_contains(entry->explanation, process);
    if (error == FI_ECONNRESET)
        check_contains(entry->explanation, "died");
    finish_with_error(node, transfer, error);
}

void catch_up(struct node *node, int from, int to) {
    if (rank == from)
        RUN(node, SEND, .peer = to, .tag = CATCH_UP_TAG, .flags = FI_COMPLETION);
    if (rank == to)
        RUN(node, RECEIVE, .peer = from, .tag = CATCH_UP_TAG, .flags = FI_COMPLETION);
}

void exchange(struct node *node, struct op send, struct op receive, enum timing timing) {
    int from = (int)receive.peer, to = (int)send.peer;
    send.verb = SEND;
    receive.verb = RECEIVE;
    struct transfer *in = NULL, *out = NULL;
    if (timing == POSTED_FIRST) {
        if (rank == to)
            in = post(node, receive);
        barrier(node);
    }
    if (rank == from)
        out = post(node, send);
    if (timing == SENT_FIRST) {
        catch_up(node, from, to);
        if (rank == to)
            in = post(node, receive);
    }
    if (in)
        finish(node, in);
    if (out)
        finish(node, out);
}

void converse(struct node *node, fi_addr_t other) {
    for (size_t i = 0; i < PROTOCOLS; i++) {
        struct op op = {.peer = other, .tag = CONVERSE_TAG + i, .size = protocol_sizes[i]};
        struct transfer *out = post(node, op);
        op.verb = RECEIVE;
        finish(node, post(node, op));
        finish(node, out);
    }
}

struct node *join_and_greet(struct options options) {
    struct node *node = node_join(options);
    converse(node, 1 - rank);
    barrier(node);
    return node;
}

void meet_and_converse(struct options options) {
    struct node *node = node_join(options);
    converse(node, 1 - rank);
    node_leave(node);
}

struct transfer *send_to_be_delivered(struct node *node, fi_addr_t other, size_t size) {
    return POST(node, SEND, .peer = other, .size = size, .flags = FI_DELIVERY_COMPLETE);
}

int register_on_gpu(struct node *node, struct iovec bytes, uint64_t access, uint64_t key,
                    struct fid_mr **mr) {
    struct fi_mr_attr attributes = {.mr_iov = &bytes,
                                    .iov_count = 1,
                                    .access = access,
                                    .requested_key = key,
                                    .iface = FI_HMEM_CUDA,
                                    .device.cuda = own_gpu()};
    return fi_mr_regattr(node->domain, &attributes, 0, mr);
}

struct region region_open_in(enum memory memory, struct node *node, size_t size, uint64_t access,
                             uint64_t key) {
    struct region region = {.buffer = buffer_new_in(memory, size, 1)};
    region.bytes = region.buffer.pieces[0].iov_base;
    OK(memory == HOST ? fi_mr_reg(node->domain, region.bytes, size, access, 0, key, 0, &region.mr, NULL)
                      : register_on_gpu(node, region.buffer.pieces[0], access, key, &region.mr));
    return region;
}

struct region region_open(struct node *node, size_t size, uint64_t access, uint64_t key) {
    return region_open_in(HOST, node, size, access, key);
}

void region_close(struct region region) {
    OK(fi_close(&region.mr->fid));
    buffer_free(&region.buffer);
}
