// Waiting in the application's own loop, on sets, and not at all.
#include <poll.h>
#include <sys/epoll.h>

#include "../harness/scenario.h"

// The limit is long enough that a lost wake-up cannot pass for a slow machine.
enum { KEY = 9, SLEEP_LIMIT_MS = 20000, BOTH_WAYS = FI_REMOTE_READ | FI_REMOTE_WRITE };

static int epoll_on(struct fid *fid, uint32_t mode) {
    int descriptor, loop = epoll_create1(0);
    OK(fi_control(fid, FI_GETWAIT, &descriptor));
    OK(epoll_ctl(loop, EPOLL_CTL_ADD, descriptor, &(struct epoll_event){.events = EPOLLIN | mode}));
    return loop;
}

static void sleep_if_allowed(struct node *node, struct fid *fid, int loop) {
    struct epoll_event event;
    int result = fi_trywait(node->fabric, &fid, 1);
    if (result == 0)
        CHECK_EQ(epoll_wait(loop, &event, 1, SLEEP_LIMIT_MS), 1);
    else
        CHECK_EQ(result, -FI_EAGAIN);
}

// With nothing under way, a loop must come to rest instead of spinning.
static void check_comes_to_rest(struct node *node, struct fid *fid, int loop) {
    struct epoll_event event;
    WHILE_WAITING (fi_trywait(node->fabric, &fid, 1) != 0 || epoll_wait(loop, &event, 1, 20) != 0)
        progress(node);
}

// The pauses range from nothing to well past the time it takes to fall asleep. One side's loop is
// edge-triggered.
SCENARIO(epoll_loses_no_wake_up, .ranks = 2) {
    struct node *node = JOIN(.wait_obj = FI_WAIT_FD, .counters = true);
    struct fid_cntr *counter = node->counters[RECEIVES];
    struct fid *queue = &node->cq->fid;
    int on_queue = epoll_on(queue, rank ? EPOLLET : 0),
        on_counter = epoll_on(&counter->fid, rank ? EPOLLET : 0);
    uint64_t received = 0;
    for (int round = 0; round < 200; round++) {
        struct op op = {round % 2 == rank ? SEND : RECEIVE, .peer = 1 - rank, .seed = round,
                        .size = protocol_sizes[random_below(PROTOCOLS)]};
        double pause = 1e-6 * (double)random_below(1 << round % 13);
        note("round %d", round);
        for (double end = now() + pause; op.verb == SEND && now() < end;)
            continue;
        struct transfer *transfer = post(node, op);
        if (op.verb == RECEIVE && ++received % 2)
            WHILE_WAITING (fi_cntr_read(counter) < received)
                sleep_if_allowed(node, &counter->fid, on_counter);
        WHILE_WAITING (!collect(node))
            sleep_if_allowed(node, queue, on_queue);
        finish(node, transfer);
    }
    check_comes_to_rest(node, queue, on_queue);
    check_comes_to_rest(node, &counter->fid, on_counter);

    // An entry that is there already forbids sleep, however often that is asked.
    struct transfer *in = POST(node, RECEIVE, .peer = 1 - rank);
    OK(fi_cancel(&node->ep->fid, in));
    for (int i = 0; i < 2; i++)
        CHECK_EQ(fi_trywait(node->fabric, &queue, 1), -FI_EAGAIN);
    finish_with_error(node, in, FI_ECANCELED);
    OK(close(on_queue));
    OK(close(on_counter));
    node_leave(node);
}

// Rank 0 waits for a queue, a counter and an event queue at once: in fi_wait(), and then on the set's
// descriptor.
SCENARIO(a_wait_set_wakes_for_each_member, .ranks = 2, .placement = ONE_HOST) {
    struct node *node = OPEN_BARE(.with_caps = FI_RMA_EVENT);
    struct fid_wait *set;
    struct fid_cntr *written;
    OK(fi_wait_open(node->fabric, &(struct fi_wait_attr){.wait_obj = FI_WAIT_FD}, &set));
    OK(fi_close(&node->cq->fid));
    OK(fi_cq_open(
        node->domain,
        &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_SET, .wait_set = set},
        &node->cq, NULL));
    OK(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_SET, .wait_set = set}, &written,
                    NULL));
    struct fid_eq *eq;
    OK(fi_eq_open(node->fabric,
                  &(struct fi_eq_attr){.flags = FI_WRITE, .wait_obj = FI_WAIT_SET, .wait_set = set}, &eq,
                  NULL));
    node_add_endpoint(node);
    OK(fi_ep_bind(node->ep, &written->fid, FI_REMOTE_WRITE));
    OK(fi_enable(node->ep));
    struct region region = region_open(node, LARGE, BOTH_WAYS, KEY);
    node_meet(node);
    int loop = epoll_on(&set->fid, 0);
    CHECK_EQ(fi_wait(set, 10), -FI_ETIMEDOUT);

    for (uint64_t round = 0; round < 4; round++) {
        struct op op = {round % 2 ? WRITE : SEND, .seed = round, .size = LARGE, .key = KEY};
        note("round %d", (int)round);
        barrier(node);
        if (rank == 1) {
            sleep_for(0.02);
            finish(node, post(node, op));
            continue;
        }
        struct transfer *in =
            op.verb == SEND ? POST(node, RECEIVE, .peer = 1, .seed = round, .size = LARGE) : NULL;
        WHILE_WAITING (in ? !collect(node) : fi_cntr_read(written) <= round / 2)
            if (round < 2)
                OK(fi_wait(set, SLEEP_LIMIT_MS));
            else
                sleep_if_allowed(node, &set->fid, loop);
        if (in)
            finish(node, in);
        else
            buffer_check(&region.buffer, payload_seed(op), LARGE);
    }
    barrier(node);
    check_comes_to_rest(node, &set->fid, loop);
    struct fi_eq_entry event = {0};
    CHECK_EQ(fi_eq_write(eq, FI_NOTIFY, &event, sizeof event, 0), sizeof event);
    CHECK_EQ(epoll_wait(loop, &(struct epoll_event){0}, 1, SLEEP_LIMIT_MS), 1);
    OK(fi_wait(set, 0));

    barrier(node);
    CHECK_EQ(fi_close(&set->fid), -FI_EBUSY);
    OK(close(loop));
    region_close(region);
    OK(fi_close(&node->ep->fid));
    node->ep = NULL;
    OK(fi_close(&eq->fid));
    OK(fi_close(&written->fid));
    OK(fi_close(&node->cq->fid));
    OK(fi_close(&set->fid));
    OK(fi_cq_open(node->domain, &(struct fi_cq_attr){0}, &node->cq, NULL));
    node_close(node);
}

// The calls to fi_poll() are the receiver's only progress.
SCENARIO(a_poll_set_names_the_members_with_news, .ranks = 2, .placement = ONE_HOST) {
    struct node *node = JOIN(.counters = true);
    struct fid *members[] = {&node->cq->fid, &node->counters[RECEIVES]->fid, &node->counters[READS]->fid};
    struct fid_poll *set;
    void *ready[COUNT(members)];
    OK(fi_poll_open(node->domain, &(struct fi_poll_attr){0}, &set));
    for (size_t i = 0; i < COUNT(members); i++) {
        members[i]->context = members[i];
        OK(fi_poll_add(set, members[i], 0));
    }
    CHECK_EQ(fi_poll(set, ready, COUNT(ready)), 0);
    struct transfer *transfer = POST(node, rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .size = LARGE);
    if (rank == 1) {
        // There is room for only one of the two.
        WHILE_WAITING (fi_poll(set, ready, 1) == 0)
            continue;
        CHECK(ready[0] == members[0]);
        CHECK_EQ(fi_poll(set, ready, COUNT(ready)), 2);
        CHECK(ready[0] == members[0] && ready[1] == members[1]);
        // A queue has news until it is read, and a counter only once.
        CHECK_EQ(fi_poll(set, ready, COUNT(ready)), 1);
        OK(fi_poll_del(set, members[0], 0));
        CHECK_EQ(fi_poll(set, ready, COUNT(ready)), 0);
        OK(fi_poll_add(set, members[0], 0));
    }
    finish(node, transfer);
    CHECK_EQ(fi_poll(set, ready, COUNT(ready)), 0);
    CHECK_EQ(fi_close(&set->fid), -FI_EBUSY);
    for (size_t i = 0; i < COUNT(members); i++)
        OK(fi_poll_del(set, members[i], 0));
    OK(fi_close(&set->fid));
    node_leave(node);
}

// While it awaits a turn without a node, a rank makes no call at all.
SCENARIO(automatic_progress_serves_a_target_that_computes, .ranks = 2) {
    struct node *node = JOIN(.with_caps = FI_ATOMIC | FI_TRIGGER, .progress = FI_PROGRESS_AUTO);
    CHECK_EQ(node->info->domain_attr->data_progress, FI_PROGRESS_AUTO);
    struct region region = region_open(node, LARGE, BOTH_WAYS, KEY);
    struct fid_cntr *gate = counter_open(node);
    barrier(NULL);
    if (rank == 0) {
        for (size_t i = 0; i < PROTOCOLS; i++) {
            RUN(node, WRITE, .peer = 1, .seed = i, .size = protocol_sizes[i], .key = KEY,
                .flags = FI_DELIVERY_COMPLETE);
            RUN(node, READ, .peer = 1, .seed = i, .size = protocol_sizes[i], .key = KEY);
        }
        uint64_t old;
        struct transfer *call = new_call();
        OK(fi_fetch_atomic(node->ep, NULL, 1, NULL, &old, NULL, 1, 0, KEY, FI_UINT64, FI_ATOMIC_READ, call));
        finish_call(node, call, FI_ATOMIC | FI_READ, 0);
        pattern_check(&old, sizeof old, payload_seed((struct op){.seed = PROTOCOLS - 1}), 0);
        give_turn(1);
        RUN(node, RECEIVE, .peer = 1, .size = LARGE);
        give_turn(1);
    } else {
        struct transfer *out = prepare((struct op){SEND, .size = LARGE, .flags = FI_TRIGGER});
        out->triggered = (struct fi_triggered_context2){.event_type = FI_TRIGGER_THRESHOLD,
                                                        .trigger.threshold = {gate, 1}};
        start(node, out);
        await_turn(NULL);
        buffer_check(&region.buffer, payload_seed((struct op){.seed = PROTOCOLS - 1}), LARGE);
        // By now the provider's thread sleeps, and nothing but the change of the counter can wake it.
        sleep_for(0.05);
        OK(fi_cntr_add(gate, 1));
        await_turn(NULL);
        finish(node, out);
    }
    barrier(node);
    OK(fi_close(&gate->fid));
    region_close(region);
    node_leave(node);
}

SCENARIO(a_member_gives_the_descriptor_list_of_its_set, .ranks = 1, .path = "none") {
    struct node *node = OPEN_BARE();
    struct fid_wait *set;
    struct fid_cntr *counter;
    OK(fi_wait_open(node->fabric, &(struct fi_wait_attr){.wait_obj = FI_WAIT_POLLFD}, &set));
    OK(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_SET, .wait_set = set}, &counter,
                    NULL));
    struct fid *both[] = {&set->fid, &counter->fid};
    for (size_t i = 0; i < COUNT(both); i++) {
        enum fi_wait_obj kind;
        struct pollfd descriptor = {.fd = -1};
        struct fi_wait_pollfd list = {.fd = &descriptor};
        OK(fi_control(both[i], FI_GETWAITOBJ, &kind));
        CHECK_EQ(kind, FI_WAIT_POLLFD);
        CHECK_EQ(fi_control(both[i], FI_GETWAIT, &list), -FI_ETOOSMALL);
        CHECK_EQ(list.nfds, 1);
        OK(fi_control(both[i], FI_GETWAIT, &list));
        WHILE_WAITING (fi_trywait(node->fabric, &both[i], 1) != 0)
            continue;
        CHECK_EQ(poll(&descriptor, 1, 0), 0);
        OK(fi_cntr_add(counter, 1));
        CHECK_EQ(poll(&descriptor, 1, 0), 1);
    }
    OK(fi_close(&counter->fid));
    OK(fi_close(&set->fid));
    node_close(node);
}
