// Endpoints of one domain that have queues of their own, so that threads can drive them side by side.
#include <pthread.h>
#include <sched.h>

#include "../harness/scenario.h"

enum { MEMBERS = 4, ROUNDS = 40, KEY = 3, LATE_KEY = 4 };

// A further endpoint on the node's domain and address vector, with a queue of its own.
static struct node *open_apart(const struct node *node) {
    struct node apart = *node;
    struct fi_cq_attr attributes = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = node->options.wait_obj};
    OK(fi_cq_open(node->domain, &attributes, &apart.cq, NULL));
    return sibling_open(&apart);
}

// Member i of rank r gets the address ranks * i + r. The first has been inserted before the others existed.
static void join_members(struct node *first, struct node *members[MEMBERS]) {
    members[0] = first;
    for (int i = 1; i < MEMBERS; i++) {
        members[i] = open_apart(first);
        publish_name(members[i], ranks * i + rank);
    }
    barrier(NULL);
    for (int slot = ranks; slot < ranks * MEMBERS; slot++)
        CHECK_EQ(insert_name(first, slot), slot);
}

static void leave_members(struct node *members[MEMBERS]) {
    barrier(members[0]);
    for (int i = 1; i < MEMBERS; i++) {
        struct fid_cq *queue = members[i]->cq;
        sibling_close(members[i]);
        OK(fi_close(&queue->fid));
    }
    node_close(members[0]);
}

static fi_addr_t counterpart(int member) {
    return ranks * member + 1 - rank;
}

struct worker {
    pthread_t thread;
    struct node *node;
    int member;
};

// All add to one narrow number and to one that no instruction can update, each through an endpoint of its
// own.
static void *work(void *argument) {
    const struct worker *worker = argument;
    struct node *node = worker->node;
    fi_addr_t other = counterpart(worker->member);
    for (int round = 0; round < ROUNDS; round++) {
        converse(node, other);
        struct transfer *narrow = new_call(), *wide = new_call();
        const uint64_t one = 1;
        const double ones[2] = {1, 1};
        OK(fi_atomic(node->ep, &one, 1, NULL, other, 0, KEY, FI_UINT64, FI_SUM, narrow));
        OK(fi_atomic(node->ep, ones, 1, NULL, other, 16, KEY, FI_DOUBLE_COMPLEX, FI_SUM, wide));
        finish_call(node, narrow, FI_ATOMIC | FI_WRITE, 0);
        finish_call(node, wide, FI_ATOMIC | FI_WRITE, 0);
    }
    return NULL;
}

// Chapel does this. It breaks the promise of FI_THREAD_DOMAIN, which other providers do not rely on.
static void drive_one_from_each_thread(struct options options) {
    options.with_caps = FI_ATOMIC;
    struct node *first = node_join(options), *members[MEMBERS];
    struct {
        uint64_t narrow, unused;
        double wide[2];
    } sums = {0};
    struct fid_mr *region;
    OK(fi_mr_reg(first->domain, &sums, sizeof sums, FI_REMOTE_WRITE, 0, KEY, 0, &region, NULL));
    join_members(first, members);
    struct worker workers[MEMBERS];
    for (int i = 0; i < MEMBERS; i++) {
        workers[i] = (struct worker){.node = members[i], .member = i};
        OK(pthread_create(&workers[i].thread, NULL, work, &workers[i]));
    }
    for (int i = 0; i < MEMBERS; i++)
        OK(pthread_join(workers[i].thread, NULL));
    barrier(first);
    OK(fi_close(&region->fid));
    CHECK_EQ(sums.narrow, MEMBERS * ROUNDS);
    CHECK(sums.wide[0] == MEMBERS * ROUNDS && sums.wide[1] == MEMBERS * ROUNDS);
    for (int kind = SENDS; options.counters && kind <= RECEIVES; kind++)
        CHECK_EQ(fi_cntr_read(first->counters[kind]), MEMBERS * ROUNDS * PROTOCOLS);
    leave_members(members);
}

SCENARIO(each_thread_may_drive_its_own_in_a_thread_domain, .ranks = 2, .needs_real_speed = true) {
    drive_one_from_each_thread((struct options){.threading = FI_THREAD_DOMAIN});
}

SCENARIO(sleeping_threads_may_share_their_counters, .ranks = 2, .needs_real_speed = true) {
    drive_one_from_each_thread((struct options){.wait_obj = FI_WAIT_UNSPEC, .counters = true});
}

// With a range of ports, all stay under one lock.
SCENARIO(threads_may_also_meet_at_one_lock, .ranks = 2, .needs_real_speed = true,
         .setting = "FI_RSFAB_PORTS=7100-7101") {
    drive_one_from_each_thread((struct options){.threading = FI_THREAD_DOMAIN});
}

SCENARIO(there_is_a_transport_for_each_core_at_most, .ranks = 2) {
    cpu_set_t cores;
    OK(sched_getaffinity(0, sizeof cores, &cores));
    struct node *members[MEMBERS];
    join_members(JOIN(), members);
    // The names of a transport's endpoints differ only in their ids, which end here.
    enum { AFTER_ID = 12 };
    int transports = 0;
    for (int i = 0; i < MEMBERS; i++) {
        bool is_new = true;
        for (int earlier = 0; earlier < i; earlier++)
            is_new &= memcmp(name_slot(ranks * i + rank) + AFTER_ID,
                             name_slot(ranks * earlier + rank) + AFTER_ID, NAME_SIZE - AFTER_ID) != 0;
        transports += is_new;
        converse(members[i], counterpart(i));
    }
    // A control group may allow fewer cores than the affinity does.
    CHECK(transports <= CPU_COUNT(&cores));
    if (transports == 1 && CPU_COUNT(&cores) > 1 && count_lines("/sys/fs/cgroup/cpu.max", "max") > 0)
        fail("all endpoints share one transport");
    leave_members(members);
}

// The region is registered after the members have been opened, and rank 0 polls only its first queue.
SCENARIO(a_region_opens_and_closes_for_all, .ranks = 2) {
    struct node *members[MEMBERS];
    join_members(JOIN(), members);
    struct region region = region_open(members[0], SMALL, FI_REMOTE_WRITE | FI_REMOTE_READ, LATE_KEY);
    for (int i = 0; i < MEMBERS; i++)
        converse(members[i], counterpart(i));
    barrier(members[0]);
    for (int i = 0; rank == 1 && i < MEMBERS; i++) {
        RUN(members[i], WRITE, .peer = counterpart(i), .seed = i, .size = SMALL, .key = LATE_KEY);
        RUN(members[i], READ, .peer = counterpart(i), .seed = i, .size = SMALL, .key = LATE_KEY);
    }
    barrier(members[0]);
    region_close(region);
    barrier(members[0]);
    for (int i = 0; rank == 1 && i < MEMBERS; i++)
        finish_with_error(members[i],
                          POST(members[i], WRITE, .peer = counterpart(i), .size = TINY, .key = LATE_KEY),
                          FI_ENOKEY);
    leave_members(members);
}

// Its sends report to the second member's queue, and its receives to the first's.
SCENARIO(an_endpoint_may_join_the_queues_of_two_others, .ranks = 2) {
    struct node *members[MEMBERS];
    join_members(JOIN(.wait_obj = FI_WAIT_UNSPEC), members);
    struct node sending = *members[1], receiving = *members[0];
    OK(fi_endpoint(sending.domain, sending.info, &sending.ep, NULL));
    OK(fi_ep_bind(sending.ep, &sending.av->fid, 0));
    OK(fi_ep_bind(sending.ep, &sending.cq->fid, FI_TRANSMIT));
    OK(fi_ep_bind(sending.ep, &receiving.cq->fid, FI_RECV));
    OK(fi_enable(sending.ep));
    receiving.ep = sending.ep;
    publish_name(&sending, ranks * MEMBERS + rank);
    barrier(NULL);
    fi_addr_t other = insert_name(&sending, ranks * MEMBERS + 1 - rank);
    for (size_t i = 0; i < PROTOCOLS; i++) {
        struct transfer *sent = POST(&sending, SEND, .peer = other, .size = protocol_sizes[i]);
        RUN(&receiving, RECEIVE, .peer = other, .size = protocol_sizes[i]);
        finish(&sending, sent);
        converse(members[0], counterpart(0));
    }
    barrier(members[0]);
    OK(fi_close(&sending.ep->fid));
    leave_members(members);
}

// Every read finds work at the first endpoint, and must still take in what has come for the second.
SCENARIO(a_busy_endpoint_starves_no_other_of_its_queue, .ranks = 1, .path = "self,shm") {
    struct node *busy = JOIN(), quiet = *busy;
    struct fid_cq *apart;
    OK(fi_cq_open(busy->domain, &(struct fi_cq_attr){0}, &apart, NULL));
    OK(fi_endpoint(quiet.domain, quiet.info, &quiet.ep, NULL));
    OK(fi_ep_bind(quiet.ep, &quiet.av->fid, 0));
    OK(fi_ep_bind(quiet.ep, &apart->fid, FI_TRANSMIT));
    OK(fi_ep_bind(quiet.ep, &busy->cq->fid, FI_RECV));
    OK(fi_enable(quiet.ep));
    publish_name(&quiet, 1);
    fi_addr_t other = insert_name(busy, 1);
    for (int round = 0; round < 5; round++) {
        struct transfer *awaited = POST(&quiet, RECEIVE, .size = TINY);
        RUN(busy, SEND, .form = INJECT, .peer = other, .size = TINY);
        // The first round makes contact.
        for (int turn = 0; round > 0 && turn < 20; turn++) {
            struct transfer *own = POST(busy, RECEIVE, .size = TINY);
            RUN(busy, SEND, .form = INJECT, .size = TINY);
            finish(busy, own);
        }
        CHECK(round == 0 || awaited->done);
        finish(&quiet, awaited);
    }
    OK(fi_close(&quiet.ep->fid));
    OK(fi_close(&apart->fid));
    node_close(busy);
}
