// Sends and receives in every form and size, between two ranks and from a rank to itself.
#include "../harness/scenario.h"

static const struct op SEND_CALLS[] = {
    {.form = PLAIN},   {.form = PLAIN, .flags = FI_REMOTE_CQ_DATA},   {.form = VECTOR},
    {.form = MESSAGE}, {.form = MESSAGE, .flags = FI_REMOTE_CQ_DATA}, {.flags = FI_INJECT | FI_COMPLETION},
    {.form = INJECT},  {.form = INJECT, .flags = FI_REMOTE_CQ_DATA},  {.flags = FI_MORE}};

// From the first rank to the last, which may be the same.
static void deliver(struct node *node, struct op send, enum form form, ptrdiff_t slack, enum timing timing) {
    static uint64_t messages;
    send.peer = ranks - 1;
    send.tag = mix(messages++);
    note("%zu bytes, send form %d with flags %#lx, receive form %d with slack %td, timing %d", send.size,
         send.form, send.flags, form, slack, timing);
    struct op receive = {.form = form,
                         .untagged = send.untagged,
                         .tag = send.tag,
                         .size = send.size,
                         .flags = send.flags & FI_REMOTE_CQ_DATA,
                         .any_source = random_below(2),
                         .slack = slack};
    exchange(node, send, receive, timing);
}

static void every_form(bool untagged, uint64_t caps) {
    struct node *node = JOIN(.with_caps = caps);
    for (size_t i = 0; i < COUNT(SEND_CALLS) * edge_size_count; i++) {
        struct op send = SEND_CALLS[i / edge_size_count];
        send.untagged = untagged;
        send.size = edge_sizes[i % edge_size_count];
        if (!fits_its_form(send))
            continue;
        for (enum form form = PLAIN; form <= MESSAGE; form++)
            for (enum timing timing = POSTED_FIRST; timing <= SENT_FIRST; timing++)
                deliver(node, send, form, (ptrdiff_t)random_below(2) * 100, timing);
    }
    node_leave(node);
}

SCENARIO(tagged_forms, .ranks = 2, .lossy = true) {
    every_form(false, 0);
}

SCENARIO(untagged_forms, .ranks = 2) {
    every_form(true, 0);
}

SCENARIO(every_form_tells_its_source, .ranks = 2) {
    every_form(false, FI_SOURCE);
}

SCENARIO(tagged_forms_to_self, .ranks = 1, .path = "self") {
    every_form(false, 0);
}

SCENARIO(untagged_forms_to_self, .ranks = 1, .path = "self") {
    every_form(true, FI_SOURCE);
}

// Headers move each step a little way from its round number.
SCENARIO(every_size_near_a_step, .ranks = 2) {
    enum { REACH = 130 };
    const size_t steps[] = {REACH, 8 * KIB, 16 * KIB, 24 * KIB, 32 * KIB, 64 * KIB};
    struct node *node = JOIN();
    for (size_t i = 0; i < COUNT(steps); i++)
        for (size_t size = steps[i] - REACH; size <= steps[i] + REACH; size++) {
            struct op send = {.size = size, .flags = random_below(2) ? FI_REMOTE_CQ_DATA : 0};
            enum form form = random_below(INJECT);
            deliver(node, send, form, 0, random_below(2));
        }
    node_leave(node);
}

// The sender succeeds, and later messages are unharmed.
static void truncate_every_size(void) {
    struct node *node = JOIN();
    for (size_t i = 1; i < edge_size_count; i++) {
        ptrdiff_t size = (ptrdiff_t)edge_sizes[i];
        const ptrdiff_t dropped[] = {1, (size + 1) / 2, size};
        for (size_t d = 0; d < COUNT(dropped); d++)
            for (enum timing timing = POSTED_FIRST; timing <= SENT_FIRST; timing++) {
                struct op send = {.size = size, .untagged = random_below(2), .flags = FI_REMOTE_CQ_DATA};
                deliver(node, send, random_below(INJECT), -dropped[d], timing);
            }
        deliver(node, (struct op){.size = size}, PLAIN, 0, POSTED_FIRST);
    }
    node_leave(node);
}

SCENARIO(truncation, .ranks = 2, .lossy = true) {
    truncate_every_size();
}

SCENARIO(truncation_to_self, .ranks = 1, .path = "self") {
    truncate_every_size();
}

// Open MPI acknowledges a synchronous send like this.
SCENARIO(null_buffers_and_contexts, .ranks = 2) {
    struct node *node = JOIN();
    struct fi_msg_tagged nothing = {.addr = 1 - rank, .tag = 1};
    OK(fi_tsendmsg(node->ep, &nothing, 0));
    OK(fi_tsend(node->ep, NULL, 0, NULL, 1 - rank, 1, NULL));
    OK(fi_tinject(node->ep, NULL, 0, 1 - rank, 1));
    OK(fi_trecvmsg(node->ep, &nothing, 0));
    OK(fi_trecv(node->ep, NULL, 0, NULL, 1 - rank, 1, 0, NULL));
    OK(fi_trecvv(node->ep, NULL, NULL, 0, 1 - rank, 1, 0, NULL));
    WHILE_WAITING (node->anonymous < 5)
        collect(node);
    node->anonymous -= 5;
    node_leave(node);
}

enum { CROWD = 6 };

SCENARIO(all_to_all, .ranks = CROWD, .lossy = true) {
    struct node *node = JOIN();
    struct transfer *transfers[2 * CROWD * PROTOCOLS];
    size_t count = 0;
    for (enum verb verb = SEND; verb <= RECEIVE; verb++)
        for (int other = 0; other < ranks; other++)
            for (size_t i = 0; other != rank && i < PROTOCOLS; i++) {
                uint64_t pair = verb == SEND ? rank * ranks + other : other * ranks + rank;
                transfers[count++] = POST(node, verb, .peer = other, .seed = pair, .size = protocol_sizes[i]);
            }
    for (size_t i = 0; i < count; i++)
        finish(node, transfers[i]);
    node_leave(node);
}

// The driver knows these counts, and compares them with the stats lines.
SCENARIO(known_traffic, .ranks = 2, .path = "any") {
    struct node *node = JOIN();
    for (size_t size = 1; size <= 1000000; size *= 10)
        deliver(node, (struct op){.size = size}, PLAIN, 0, POSTED_FIRST);
    exchange(node, (struct op){.peer = 1, .size = 42}, (struct op){.peer = 1, .size = 42}, POSTED_FIRST);
    node_leave(node);
}
