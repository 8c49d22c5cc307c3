// Datagram endpoints, flags and options that must not be dropped, and what libfabric 1.20 and 2.0 have added.
#include "../harness/scenario.h"

// The installed headers may be older than these.
#define TAGGED_DIRECTED_RECV (1ULL << 45)
#define TAGGED_MULTI_RECV (1ULL << 46)
#define EXACT_DIRECTED_RECV (1ULL << 48)
#define AV_USER_ID (1ULL << 41)
enum { OPT_MAX_MSG_SIZE = 12, OPT_INJECT_MSG_SIZE = 16, SET_USER_ID_ENTRY = 10 };

// Returns false, having shown that `caps` are refused, if the core is older than 2.0.
static bool has_new_core(uint64_t caps) {
    if (fi_version() >= FI_VERSION(2, 0))
        return true;
    struct fi_info *hints = hints_for((struct options){.with_caps = caps}), *info;
    CHECK_EQ(fi_getinfo(API_VERSION, NULL, NULL, 0, hints, &info), -FI_ENODATA);
    fi_freeinfo(hints);
    meet_and_converse((struct options){0});
    return false;
}

SCENARIO(datagram_endpoints_converse, .ranks = 2) {
    struct node *node = join_and_greet((struct options){.type = FI_EP_DGRAM});
    CHECK_EQ(node->info->ep_attr->type, FI_EP_DGRAM);
    node_leave(node);
}

// A program repeats a datagram that it takes to be lost, and nobody may ever receive the copy.
SCENARIO(a_datagram_completes_without_a_receive, .ranks = 2) {
    struct node *node = join_and_greet((struct options){.type = FI_EP_DGRAM});
    struct op op = {SEND, .peer = 1 - rank, .size = node->info->ep_attr->max_msg_size};
    finish(node, post(node, op));
    barrier(node);
    op.verb = RECEIVE;
    finish(node, post(node, op));
    node_leave(node);
}

// The receiver keeps the oldest that fit its limit, and has room again once it has taken those.
static void overrun_a_receiver(size_t size) {
    enum { LIMIT = 1 << 20, OVERHEAD = 128, MARK = 1 << 20 };
    const int kept = (int)(LIMIT / (size + OVERHEAD)), sent = 4 * kept;
    struct node *node = join_and_greet((struct options){.type = FI_EP_DGRAM});
    for (int round = 0; round < 2; round++) {
        struct transfer *mark = rank == 1 ? POST(node, RECEIVE, .peer = 0, .tag = MARK) : NULL;
        barrier(node);
        if (rank == 0) {
            for (int i = 0; i < sent; i++)
                RUN(node, SEND, .peer = 1, .seed = round * sent + i, .size = size);
            RUN(node, SEND, .peer = 1, .tag = MARK);
            continue;
        }
        finish(node, mark);
        for (int i = 0; i < kept; i++)
            RUN(node, RECEIVE, .peer = 0, .seed = round * sent + i, .size = size);
        finish_with_error(node, POST(node, RECEIVE, .peer = 0, .flags = FI_PEEK), FI_ENOMSG);
    }
    node_leave(node);
}

#define DROPPING .ranks = 2, .setting = "FI_RSFAB_UNEXPECTED_LIMIT=1M", .warns = "datagrams without a receive"

SCENARIO(short_datagrams_past_the_budget_are_dropped, DROPPING) {
    overrun_a_receiver(1000);
}

SCENARIO(long_datagrams_past_the_budget_are_dropped, DROPPING) {
    overrun_a_receiver(64 << 10);
}

// These go by rendezvous, so each holds only an envelope.
SCENARIO(a_dropped_offer_completes_its_send, .ranks = 2, .setting = "FI_RSFAB_UNEXPECTED_LIMIT=100",
         .warns = "datagrams without a receive") {
    struct node *node = JOIN(.type = FI_EP_DGRAM);
    for (int i = 0; rank == 0 && i < 3; i++)
        RUN(node, SEND, .peer = 1, .size = 1 << 20);
    barrier(node);
    finish_with_error(node, POST(node, RECEIVE, .peer = 1 - rank, .flags = FI_PEEK), FI_ENOMSG);
    node_leave(node);
}

// A receive that names this rank itself takes the other's message only if it is not directed.
static void check_directed(struct node *node, bool untagged, bool is_directed) {
    struct op op = {RECEIVE, .untagged = untagged, .peer = rank, .size = TINY};
    struct transfer *from_itself = post(node, op);
    barrier(node);
    RUN(node, SEND, .untagged = untagged, .peer = 1 - rank, .size = TINY);
    if (!is_directed) {
        finish(node, from_itself);
        return;
    }
    op.peer = 1 - rank;
    finish(node, post(node, op));
    OK(fi_cancel(&node->ep->fid, from_itself));
    finish_with_error(node, from_itself, FI_ECANCELED);
}

static void check_which_are_directed(uint64_t caps, bool are_untagged_directed) {
    struct node *node =
        JOIN(.api_version = FI_VERSION(2, 0), .with_caps = caps, .without_caps = FI_DIRECTED_RECV);
    check_directed(node, false, true);
    check_directed(node, true, are_untagged_directed);
    node_leave(node);
}

SCENARIO(receives_are_directed_as_asked, .ranks = 2) {
    if (!has_new_core(TAGGED_DIRECTED_RECV))
        return;
    check_which_are_directed(TAGGED_DIRECTED_RECV, false);
    check_which_are_directed(TAGGED_DIRECTED_RECV | EXACT_DIRECTED_RECV, false);
    check_which_are_directed(EXACT_DIRECTED_RECV, true);
}

static ssize_t post_tagged_buffer(struct node *node, struct iovec buffer, uint64_t tag) {
    struct fi_msg_tagged message = {
        .msg_iov = &buffer, .iov_count = 1, .addr = FI_ADDR_UNSPEC, .tag = tag, .context = node};
    return fi_trecvmsg(node->ep, &message, FI_MULTI_RECV);
}

SCENARIO(a_tagged_buffer_takes_many_messages, .ranks = 2) {
    if (!has_new_core(TAGGED_MULTI_RECV))
        return;
    struct node *node = JOIN(.api_version = FI_VERSION(2, 0), .with_caps = TAGGED_MULTI_RECV);
    size_t total = 0;
    for (size_t i = 0; i < PROTOCOLS; i++)
        total += protocol_sizes[i];
    char *buffer = allocate(1, total), *next = buffer;
    if (rank == 0)
        OK(post_tagged_buffer(node, (struct iovec){buffer, total}, 1));
    for (size_t i = 0; i < PROTOCOLS; i++) {
        struct op op = {SEND, .tag = 1, .seed = i, .size = protocol_sizes[i]};
        if (rank == 1) {
            RUN(node, SEND, .tag = 2, .size = TINY);
            finish(node, post(node, op));
            continue;
        }
        struct entry entry = next_entry(node);
        CHECK_EQ(entry.cq.flags, FI_TAGGED | FI_RECV | (i == PROTOCOLS - 1 ? FI_MULTI_RECV : 0));
        CHECK(entry.cq.op_context == node && entry.cq.buf == next && entry.cq.len == op.size);
        pattern_check(next, op.size, payload_seed(op), 0);
        next += op.size;
    }
    for (size_t i = 0; rank == 0 && i < PROTOCOLS; i++)
        RUN(node, RECEIVE, .peer = 1, .tag = 2, .size = TINY);
    free(buffer);
    node_leave(node);
}

static fi_addr_t source_shown(struct node *node, fi_addr_t other) {
    struct transfer *receive = POST(node, RECEIVE, .any_source = true, .size = TINY);
    barrier(node);
    RUN(node, SEND, .peer = other, .size = TINY);
    const struct entry *entry = await(node, receive);
    OK(entry->cq.err);
    fi_addr_t source = entry->source;
    release(receive);
    return source;
}

SCENARIO(an_insertion_can_give_a_user_id, .ranks = 2) {
    struct node *node = OPEN(.with_caps = FI_SOURCE);
    publish_name(node, rank);
    barrier(NULL);
    fi_addr_t other = 1234;
    CHECK_EQ(fi_av_insert(node->av, name_slot(1 - rank), 1, &other, AV_USER_ID, NULL), 1);
    CHECK_EQ(other, 0);
    CHECK_EQ(source_shown(node, other), 1234);
    OK(fi_av_remove(node->av, &other, 1, 0));
    CHECK_EQ(source_shown(node, insert_name(node, 1 - rank)), 0);
    node_leave(node);
}

SCENARIO(user_ids_can_be_set_later, .ranks = 2, .may_warn = "not in the address vector") {
    struct node *node = JOIN(.with_caps = FI_SOURCE | FI_SOURCE_ERR, .av_flags = AV_USER_ID);
    int (*set_user_id)(struct fid_av *, fi_addr_t, fi_addr_t, uint64_t);
    CHECK(node->av->ops->size > SET_USER_ID_ENTRY * sizeof set_user_id);
    memcpy((void *)&set_user_id, (char *)node->av->ops + SET_USER_ID_ENTRY * sizeof set_user_id,
           sizeof set_user_id);
    CHECK_EQ(source_shown(node, 1 - rank), FI_ADDR_NOTAVAIL);
    OK(set_user_id(node->av, 1 - rank, 77, 0));
    CHECK_EQ(source_shown(node, 1 - rank), 77);
    CHECK_EQ(set_user_id(node->av, 5, 77, 0), -FI_EINVAL);
    node_leave(node);
}

SCENARIO(flags_that_cannot_be_honoured_are_refused, .ranks = 2, .may_warn = "rsfab does not support") {
    struct node *node = join_and_greet((struct options){.with_caps = FI_ATOMIC});
    const struct op refused[] = {
        {SEND, .flags = FI_COMMIT_COMPLETE},           {SEND, .untagged = true, .flags = FI_MULTICAST},
        {WRITE, .flags = FI_COMMIT_COMPLETE},          {RECEIVE, .flags = FI_MULTI_RECV},
        {RECEIVE, .untagged = true, .flags = FI_PEEK},
    };
    for (size_t i = 0; i < COUNT(refused); i++) {
        note("operation %zu", i);
        struct op op = refused[i];
        op.peer = 1 - rank;
        // At this size the buffer is in one piece, which the fast path would take.
        op.size = 9;
        struct transfer *transfer = prepare(op);
        CHECK_EQ(submit(node, transfer), -FI_EBADFLAGS);
        release(transfer);
    }
    uint64_t one = 1;
    struct fi_msg_atomic atomic = {.msg_iov = &(struct fi_ioc){&one, 1},
                                   .iov_count = 1,
                                   .addr = 1 - rank,
                                   .rma_iov = &(struct fi_rma_ioc){.count = 1},
                                   .rma_iov_count = 1,
                                   .datatype = FI_UINT64,
                                   .op = FI_SUM};
    CHECK_EQ(fi_atomicmsg(node->ep, &atomic, FI_COMMIT_COMPLETE), -FI_EBADFLAGS);
    CHECK_EQ(fi_control(&node->ep->fid, FI_SETOPSFLAG, &(uint64_t){FI_TRANSMIT | FI_COMMIT_COMPLETE}),
             -FI_EBADFLAGS);
    converse(node, 1 - rank);
    node_leave(node);
}

static size_t option_of(struct node *node, int name) {
    size_t value;
    OK(fi_getopt(&node->ep->fid, FI_OPT_ENDPOINT, name, &value, &(size_t){sizeof value}));
    return value;
}

SCENARIO(a_limit_reads_back_as_it_was_set, .ranks = 1, .path = "none") {
    struct node *node = OPEN();
    OK(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, OPT_MAX_MSG_SIZE, &(size_t){MIB}, sizeof(size_t)));
    CHECK_EQ(option_of(node, OPT_MAX_MSG_SIZE), MIB);
    CHECK_EQ(option_of(node, OPT_INJECT_MSG_SIZE), INJECT_SIZE);
    node_close(node);
}
