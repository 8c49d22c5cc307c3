// Counters that the application sets back and uses again.
#include "../harness/scenario.h"

// It completes as it is posted, so no poll follows the count.
static void send_to_self(struct node *node) {
    release(POST(node, SEND, .form = INJECT, .size = TINY));
}

SCENARIO(the_same_count_again_is_news, .ranks = 1, .path = "self") {
    enum { ROUNDS = 4 };
    struct node *node = OPEN_BARE(.with_caps = FI_TRIGGER);
    struct fid_wait *waits;
    struct fid_poll *polls;
    struct fid_cntr *counter, *gate = counter_open(node);
    OK(fi_wait_open(node->fabric, &(struct fi_wait_attr){.wait_obj = FI_WAIT_FD}, &waits));
    OK(fi_poll_open(node->domain, &(struct fi_poll_attr){0}, &polls));
    struct fi_cntr_attr attributes = {.wait_obj = FI_WAIT_SET, .wait_set = waits};
    OK(fi_cntr_open(node->domain, &attributes, &counter, &attributes));
    OK(fi_poll_add(polls, &counter->fid, 0));
    node_add_endpoint(node);
    OK(fi_ep_bind(node->ep, &counter->fid, FI_SEND));
    OK(fi_enable(node->ep));
    node_meet(node);

    struct fi_deferred_work reset = {
        .triggering_cntr = gate, .op_type = FI_OP_CNTR_SET, .op.cntr = &(struct fi_op_cntr){counter, 0}};
    void *context = NULL;
    for (int round = 0; round < ROUNDS; round++) {
        note("round %d", round);
        send_to_self(node);
        CHECK_EQ(fi_poll(polls, &context, 1), 1);
        CHECK(context == &attributes);
        OK(fi_wait(waits, 0));
        CHECK_EQ(fi_cntr_read(counter), 1);
        CHECK_EQ(fi_poll(polls, &context, 1), 0);
        CHECK_EQ(fi_wait(waits, 0), -FI_ETIMEDOUT);
        OK(round % 2 ? fi_control(&node->domain->fid, FI_QUEUE_WORK, &reset) : fi_cntr_set(counter, 0));
    }
    // Otherwise a loop that clears its counter before each wait would never sleep.
    OK(fi_wait(waits, 0));
    OK(fi_cntr_set(counter, 0));
    CHECK_EQ(fi_wait(waits, 0), -FI_ETIMEDOUT);

    OK(fi_close(&node->ep->fid));
    node->ep = NULL;
    OK(fi_poll_del(polls, &counter->fid, 0));
    struct fid *all[] = {&polls->fid, &counter->fid, &gate->fid, &waits->fid};
    for (size_t i = 0; i < COUNT(all); i++)
        OK(fi_close(all[i]));
    node_close(node);
}

SCENARIO(work_that_was_due_still_runs, .ranks = 1, .path = "self") {
    struct node *node = JOIN(.with_caps = FI_TRIGGER, .counters = true);
    struct fid_cntr *sends = node->counters[SENDS], *total = counter_open(node);
    struct fi_deferred_work add = {.threshold = 1,
                                   .triggering_cntr = sends,
                                   .op_type = FI_OP_CNTR_ADD,
                                   .op.cntr = &(struct fi_op_cntr){total, 1}},
                            reset = add;
    reset.op_type = FI_OP_CNTR_SET;
    reset.op.cntr = &(struct fi_op_cntr){sends, 0};

    OK(fi_control(&node->domain->fid, FI_QUEUE_WORK, &add));
    send_to_self(node);
    OK(fi_cntr_set(sends, 0));
    CHECK_EQ(fi_cntr_read(total), 1);

    OK(fi_control(&node->domain->fid, FI_QUEUE_WORK, &reset));
    OK(fi_control(&node->domain->fid, FI_QUEUE_WORK, &add));
    OK(fi_cntr_add(sends, 1));
    CHECK_EQ(fi_cntr_read(total), 2);
    CHECK_EQ(fi_cntr_read(sends), 0);
    OK(fi_close(&total->fid));
    node_leave(node);
}
