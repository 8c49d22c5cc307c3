// Several threads at once.
#include <pthread.h>

#include "../harness/scenario.h"

enum { THREADS = 4, ROUNDS = 150, WINDOW = 8 };

struct worker {
    pthread_t thread;
    struct node *node;
    uint64_t number;
};

static void run_workers(struct node *node, void *(*work)(void *)) {
    struct worker workers[THREADS];
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (struct worker){.node = node, .number = i};
        OK(pthread_create(&workers[i].thread, NULL, work, &workers[i]));
    }
    for (int i = 0; i < THREADS; i++)
        OK(pthread_join(workers[i].thread, NULL));
}

// Each worker has one tag, so its messages must keep their order. Any thread may take its completions.
static void exchange_windows(struct node *node, uint64_t tag, int rounds) {
    for (int round = 0; round < rounds; round++) {
        struct transfer *transfers[2 * WINDOW];
        for (size_t i = 0; i < COUNT(transfers); i++) {
            uint64_t seed = (uint64_t)round * WINDOW + i / 2;
            size_t size = protocol_sizes[mix(seed) % PROTOCOLS];
            transfers[i] =
                POST(node, i % 2 ? SEND : RECEIVE, .peer = 1 - rank, .tag = tag, .seed = seed, .size = size);
        }
        for (size_t i = 0; i < COUNT(transfers); i++)
            finish(node, transfers[i]);
    }
}

static void *exchange_messages(void *argument) {
    struct worker *worker = argument;
    exchange_windows(worker->node, worker->number, ROUNDS);
    return NULL;
}

SCENARIO(share_an_endpoint_and_its_queue, .ranks = 2, .needs_real_speed = true) {
    struct node *node = JOIN(.threading = FI_THREAD_SAFE, .cq_size = 4, .counters = true);
    run_workers(node, exchange_messages);
    CHECK_EQ(fi_cntr_read(node->counters[SENDS]), THREADS * ROUNDS * WINDOW);
    CHECK_EQ(fi_cntr_read(node->counters[RECEIVES]), THREADS * ROUNDS * WINDOW);
    node_leave(node);
}

static atomic_bool traffic_is_over;

static void *wait_on_set(void *set) {
    while (!traffic_is_over)
        fi_wait(set, 0);
    return NULL;
}

// A wait set belongs to the fabric, so FI_THREAD_DOMAIN does not keep its thread apart from the domain's.
SCENARIO(a_wait_set_may_overlap_a_thread_domain, .ranks = 2, .needs_real_speed = true) {
    struct node *node = JOIN();
    struct fid_wait *set;
    struct fid_cntr *member;
    pthread_t waiter = 0;
    OK(fi_wait_open(node->fabric, &(struct fi_wait_attr){.wait_obj = FI_WAIT_FD}, &set));
    OK(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_SET, .wait_set = set}, &member,
                    NULL));
    if (rank == 0)
        OK(pthread_create(&waiter, NULL, wait_on_set, set));
    exchange_windows(node, 0, ROUNDS);
    traffic_is_over = true;
    if (rank == 0)
        OK(pthread_join(waiter, NULL));
    OK(fi_close(&member->fid));
    OK(fi_close(&set->fid));
    node_leave(node);
}

static atomic_int control_rounds;

static void *make_control_calls(void *argument) {
    struct node *node = argument;
    for (; !traffic_is_over; control_rounds++) {
        struct region region = region_open(node, SMALL, FI_REMOTE_WRITE, control_rounds);
        struct node *sibling = sibling_open(node);
        publish_name(sibling, ranks + rank);
        fi_addr_t address = insert_name(node, ranks + rank);
        CHECK_EQ(address, ranks);
        struct fid_cq *cq;
        OK(fi_cq_open(node->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_MSG}, &cq, NULL));
        OK(fi_close(&cq->fid));
        OK(fi_av_remove(node->av, &address, 1, 0));
        sibling_close(sibling);
        region_close(region);
        sleep_for(100e-6);
    }
    return NULL;
}

// The application serialises only its data calls; control calls are thread safe at every level.
SCENARIO(control_calls_beside_a_thread_domain, .ranks = 2, .heavy = true, .needs_real_speed = true) {
    struct node *node = JOIN(.threading = FI_THREAD_DOMAIN);
    pthread_t controller;
    OK(pthread_create(&controller, NULL, make_control_calls, node));
    WHILE_WAITING (control_rounds == 0)
        progress(node);
    exchange_windows(node, 0, THREADS * ROUNDS);
    traffic_is_over = true;
    OK(pthread_join(controller, NULL));
    node_leave(node);
}

static void *take_turns(void *argument) {
    static pthread_mutex_t domain = PTHREAD_MUTEX_INITIALIZER;
    struct worker *worker = argument;
    for (int round = 0; round < ROUNDS / 5; round++) {
        OK(pthread_mutex_lock(&domain));
        exchange_windows(worker->node, 0, 1);
        OK(pthread_mutex_unlock(&domain));
    }
    return NULL;
}

// FI_THREAD_DOMAIN promises one thread at a time, not always the same one.
SCENARIO(a_thread_domain_can_change_hands, .ranks = 2) {
    struct node *node = JOIN(.threading = FI_THREAD_DOMAIN);
    run_workers(node, take_turns);
    node_leave(node);
}
