// Looking at messages and withdrawing receives: peek, claim, discard and cancel.
#include "../harness/scenario.h"

// The message under test, as the receiver sees it.
static struct op message_of(size_t size, uint64_t seed) {
    return (struct op){RECEIVE,      .peer = 0,    .tag = 0x77,
                       .seed = seed, .size = size, .flags = FI_REMOTE_CQ_DATA};
}

// Rank 0 sends two messages with one tag, and rank 1 calls `inspect` once both are queued.
static void with_two_queued(void (*inspect)(struct node *, struct op first, struct op second)) {
    struct node *node = JOIN(.with_caps = FI_SOURCE);
    for (size_t i = 0; i < PROTOCOLS; i++) {
        note("%zu bytes", protocol_sizes[i]);
        struct op messages[] = {message_of(protocol_sizes[i], 1), message_of(protocol_sizes[i] + 1, 2)};
        struct transfer *out[COUNT(messages)] = {0};
        for (size_t m = 0; rank == 0 && m < COUNT(messages); m++) {
            messages[m].verb = SEND;
            messages[m].peer = 1;
            out[m] = post(node, messages[m]);
        }
        catch_up(node, 0, 1);
        if (rank == 1)
            inspect(node, messages[0], messages[1]);
        for (size_t m = 0; m < COUNT(messages) && out[m]; m++)
            finish(node, out[m]);
        barrier(node);
    }
    node_leave(node);
}

// A call with no buffer, whose context is `transfer`.
static const struct entry *ask(struct node *node, struct transfer *transfer, uint64_t flags) {
    struct op op = transfer->op;
    struct fi_msg_tagged query = {.addr = op.any_source ? FI_ADDR_UNSPEC : op.peer,
                                  .tag = op.tag ^ op.ignore,
                                  .ignore = op.ignore,
                                  .context = transfer};
    OK(fi_trecvmsg(node->ep, &query, flags | FI_COMPLETION));
    const struct entry *entry = await(node, transfer);
    transfer->done = false;
    return entry;
}

static struct transfer *peek_hit(struct node *node, struct op op, uint64_t flags) {
    struct transfer *transfer = prepare(op);
    const struct entry *entry = ask(node, transfer, FI_PEEK | flags);
    const uint64_t expected = FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA;
    OK(entry->cq.err);
    CHECK_EQ(entry->cq.flags & expected, expected);
    CHECK_EQ(entry->cq.len, op.size);
    CHECK_EQ(entry->cq.tag, op.tag);
    CHECK_EQ(entry->cq.data, remote_data(op));
    CHECK_EQ(entry->source, op.peer);
    return transfer;
}

static void peek_miss(struct node *node, struct op op, uint64_t flags) {
    struct transfer *transfer = prepare(op);
    CHECK_EQ(ask(node, transfer, FI_PEEK | flags)->cq.err, FI_ENOMSG);
    release(transfer);
}

// MPIs pass no true source or tag here: the context alone names the message.
static void receive_claimed(struct node *node, struct transfer *transfer) {
    struct fi_msg_tagged claim = {.msg_iov = transfer->buffer.pieces,
                                  .iov_count = transfer->buffer.count,
                                  .addr = 1,
                                  .context = transfer};
    OK(fi_trecvmsg(node->ep, &claim, FI_CLAIM | FI_COMPLETION));
    finish(node, transfer);
}

static void peek(struct node *node, struct op first, struct op second) {
    struct op wildcard = first, other_tag = first, other_source = first;
    wildcard.any_source = true;
    wildcard.ignore = 0xff;
    other_tag.tag++;
    other_source.peer = 1;
    release(peek_hit(node, first, 0));
    release(peek_hit(node, wildcard, 0));
    peek_miss(node, other_tag, 0);
    peek_miss(node, other_source, FI_CLAIM);
    finish(node, post(node, first));
    release(peek_hit(node, second, 0));
    finish(node, post(node, second));
    peek_miss(node, wildcard, 0);
}

SCENARIO(peek_leaves_the_message, .ranks = 2) {
    with_two_queued(peek);
}

static void claim(struct node *node, struct op first, struct op second) {
    struct transfer *claimed = peek_hit(node, first, FI_CLAIM);
    finish(node, post(node, second));
    peek_miss(node, first, 0);
    receive_claimed(node, claimed);
}

SCENARIO(claim_hides_the_message, .ranks = 2) {
    with_two_queued(claim);
}

static void claim_both(struct node *node, struct op first, struct op second) {
    first.slack = -3;
    second.form = VECTOR;
    struct transfer *older = peek_hit(node, first, FI_CLAIM), *newer = peek_hit(node, second, FI_CLAIM);
    receive_claimed(node, newer);
    receive_claimed(node, older);
}

SCENARIO(claims_complete_in_any_order_and_can_truncate, .ranks = 2) {
    with_two_queued(claim_both);
}

static void discard(struct node *node, struct op first, struct op second) {
    release(peek_hit(node, first, FI_DISCARD));
    struct transfer *claimed = peek_hit(node, second, FI_CLAIM);
    OK(ask(node, claimed, FI_CLAIM | FI_DISCARD)->cq.err);
    release(claimed);
    peek_miss(node, first, 0);
}

SCENARIO(discard_drops_the_message_and_frees_the_sender, .ranks = 2) {
    with_two_queued(discard);
}

SCENARIO(cancel_withdraws_only_its_own_receive, .ranks = 2) {
    struct node *node = JOIN();
    const struct op kinds[] = {{0}, {.any_source = true}, {.ignore = 0xf}, {.untagged = true}};
    for (size_t k = 0; k < COUNT(kinds); k++)
        for (size_t cancelled = 0; cancelled < 3; cancelled++) {
            note("kind %zu, receive %zu", k, cancelled);
            struct op op = kinds[k];
            op.verb = rank == 0 ? SEND : RECEIVE;
            op.peer = 1 - rank;
            op.size = SMALL;
            struct transfer *in[3] = {0};
            for (op.seed = 0; rank == 1 && op.seed < COUNT(in); op.seed++)
                in[op.seed] = post(node, op);
            if (rank == 1) {
                OK(fi_cancel(&node->ep->fid, in[cancelled]));
                buffer_check(&in[cancelled]->buffer, 0, 0);
                finish_with_error(node, in[cancelled], FI_ECANCELED);
            }
            barrier(node);
            for (op.seed = 0; op.seed < COUNT(in); op.seed++)
                if (op.seed != cancelled)
                    finish(node, rank == 0 ? post(node, op) : in[op.seed]);
        }
    node_leave(node);
}

static void cancel_late(struct node *node, struct op first, struct op second) {
    struct transfer *matched = post(node, first), *completed = post(node, second);
    fi_cancel(&node->ep->fid, matched);
    await(node, completed);
    fi_cancel(&node->ep->fid, completed);
    finish(node, matched);
    finish(node, completed);
}

SCENARIO(cancel_after_the_match_changes_nothing, .ranks = 2) {
    with_two_queued(cancel_late);
}
