// Which receive gets which message.
#include "../harness/scenario.h"

SCENARIO(directed_receives_pick_their_sender, .ranks = 3) {
    struct node *node = JOIN(.with_caps = FI_SOURCE);
    for (size_t i = 0; i < 2 * PROTOCOLS; i++) {
        struct op op = {.untagged = i % 2, .size = protocol_sizes[i / 2], .seed = rank};
        struct transfer *out = rank == 0 ? NULL : post(node, op);
        catch_up(node, 1, 0);
        catch_up(node, 2, 0);
        op.verb = RECEIVE;
        for (op.peer = 2; rank == 0 && op.peer > 0; op.peer--) {
            op.seed = op.peer;
            finish(node, post(node, op));
        }
        if (out)
            finish(node, out);
    }
    node_leave(node);
}

SCENARIO(the_source_is_ignored_without_directed_receive, .ranks = 2) {
    struct node *node = JOIN(.without_caps = FI_DIRECTED_RECV);
    RUN(node, rank == 0 ? SEND : RECEIVE, .peer = 1, .size = SMALL);
    node_leave(node);
}

SCENARIO(tagged_and_untagged_never_meet, .ranks = 2) {
    struct node *node = JOIN();
    for (int untagged = 0; untagged <= 1; untagged++) {
        struct op wanted = {.untagged = untagged, .peer = 1 - rank, .size = TINY, .seed = 1};
        struct op decoy = {.untagged = !untagged, .peer = 1 - rank, .size = TINY, .seed = 2};
        wanted.verb = decoy.verb = rank == 0 ? SEND : RECEIVE;
        wanted.ignore = decoy.ignore = UINT64_MAX;
        finish(node, post(node, rank == 0 ? decoy : wanted));
        finish(node, post(node, rank == 0 ? wanted : decoy));
    }
    node_leave(node);
}

SCENARIO(all_64_tag_bits_count, .ranks = 2) {
    struct node *node = JOIN();
    for (int i = 0; i < 64; i++) {
        uint64_t bit = 1ULL << (rank == 0 ? i : 63 - i);
        RUN(node, rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .tag = bit, .ignore = ~bit, .size = TINY);
    }
    node_leave(node);
}

// Every rank runs this model on the same random draws. The senders learn from it what to send, and
// rank 0 what each receive must get.
enum { STEPS = 1500, LONGEST_BURST = 12, TAG_BITS = 4, SENDERS = 2 };

struct item {
    struct op op;
    struct transfer *transfer;
};

struct queue {
    struct item items[STEPS * LONGEST_BURST];
    size_t count;
};

static struct queue posted, unexpected, matched;

static struct item take(struct queue *queue, size_t index) {
    struct item item = queue->items[index];
    memmove(&queue->items[index], &queue->items[index + 1], (--queue->count - index) * sizeof item);
    return item;
}

static bool accepts(struct op receive, struct op message) {
    return (receive.any_source || receive.peer == message.peer) &&
           ((receive.tag ^ message.tag) & ~receive.ignore) == 0;
}

static void pair_up(struct item receive, struct item message) {
    if (rank == 0) {
        struct op *expected = &receive.transfer->op;
        expected->slack += (ptrdiff_t)expected->size - (ptrdiff_t)message.op.size;
        expected->size = message.op.size;
        expected->peer = message.op.peer;
        expected->tag = message.op.tag;
        expected->seed = message.op.seed;
    }
    struct item mine = rank == 0 ? receive : message;
    if (mine.transfer)
        matched.items[matched.count++] = mine;
}

// MPI's rule: a newcomer takes the oldest partner that suits it, or else joins the end of its own queue.
static void arrive(struct item item) {
    bool receiving = item.op.verb == RECEIVE;
    struct queue *partners = receiving ? &unexpected : &posted, *own = receiving ? &posted : &unexpected;
    for (size_t i = 0; i < partners->count; i++) {
        struct item receive = receiving ? item : partners->items[i];
        struct item message = receiving ? partners->items[i] : item;
        if (accepts(receive.op, message.op)) {
            take(partners, i);
            pair_up(receive, message);
            return;
        }
    }
    own->items[own->count++] = item;
}

// The bits are spread over the word, as an MPI's communicator and tag are.
static uint64_t random_tag_bits(void) {
    uint64_t bits = random_below(1 << TAG_BITS);
    return (bits & 3) | (bits >> 2) << 40;
}

static size_t random_size(void) {
    size_t limit = protocol_sizes[random_below(PROTOCOLS)];
    return random_below(limit == LARGE ? 100 * KIB : 2 * limit);
}

static void send_one(struct node *node, int sender) {
    static uint64_t messages;
    struct op op = {SEND, .tag = random_tag_bits(), .seed = ++messages};
    op.size = random_size();
    struct item item = {op, rank == sender ? post(node, op) : NULL};
    item.op.peer = sender;
    arrive(item);
}

static void receive_one(struct node *node, struct op op) {
    arrive((struct item){op, rank == 0 ? post(node, op) : NULL});
}

static struct op random_receive(void) {
    struct op op = {RECEIVE, .tag = random_tag_bits()};
    op.ignore = random_below(2) ? random_tag_bits() : 0;
    op.peer = 1 + random_below(SENDERS);
    op.any_source = random_below(3) == 0;
    op.size = random_below(8) ? 100 * KIB : random_size();
    return op;
}

static void finish_matched(struct node *node) {
    while (matched.count > 0)
        finish(node, take(&matched, 0).transfer);
}

static void follow_the_model(uint64_t caps) {
    struct node *node = JOIN(.with_caps = caps);
    for (int step = 0; step < STEPS; step++) {
        note("step %d", step);
        // The odds swing, so that each queue in turn grows long.
        bool sending = random_below(10) < (step / 100 % 2 ? 7U : 3U);
        int sender = 1 + (int)random_below(SENDERS);
        for (size_t burst = 1 + random_below(LONGEST_BURST); burst > 0; burst--)
            if (sending)
                send_one(node, sender);
            else
                receive_one(node, random_receive());
        // Nothing orders the messages of different senders, so one burst arrives before the next leaves.
        if (sending)
            catch_up(node, sender, 0);
        finish_matched(node);
        barrier(node);
    }
    while (unexpected.count > 0)
        receive_one(node, (struct op){RECEIVE, .any_source = true, .ignore = UINT64_MAX, .size = 100 * KIB});
    finish_matched(node);
    for (size_t i = 0; rank == 0 && i < posted.count; i++) {
        OK(fi_cancel(&node->ep->fid, posted.items[i].transfer));
        finish_with_error(node, posted.items[i].transfer, FI_ECANCELED);
    }
    node_leave(node);
}

SCENARIO(random_traffic_follows_the_model, .needs_real_speed = true, .ranks = 1 + SENDERS, .lossy = true) {
    follow_the_model(0);
}

SCENARIO(random_traffic_tells_its_sources, .needs_real_speed = true, .ranks = 1 + SENDERS) {
    follow_the_model(FI_SOURCE);
}
