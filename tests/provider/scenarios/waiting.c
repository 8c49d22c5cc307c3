// Blocking calls: they sleep, time out and wake.
#include <pthread.h>
#include <signal.h>

#include "../harness/scenario.h"

enum { IDLE_MS = 2000, FOREVER = -1 };

static void check_sleeps(struct node *node, bool on_counter) {
    struct fi_cq_tagged_entry entry;
    double started = now(), used = processor_seconds();
    if (on_counter)
        CHECK_EQ(fi_cntr_wait(node->counters[RECEIVES], UINT32_MAX, IDLE_MS), -FI_ETIMEDOUT);
    else
        CHECK_EQ(fi_cq_sread(node->cq, &entry, 1, NULL, IDLE_MS), -FI_EAGAIN);
    double elapsed = now() - started;
    used = processor_seconds() - used;
    note("%.4f s of processor time in %.3f s", used, elapsed);
    CHECK(elapsed >= (IDLE_MS - 1) / 1000.0);
    CHECK(used < 0.01 * elapsed);
}

// Each has a live peer and a posted receive, as a waiting MPI rank does. The helper thread counts too.
SCENARIO(idle_waits_use_under_one_percent, .ranks = 6, .needs_real_speed = true) {
    const enum fi_wait_obj objects[] = {FI_WAIT_UNSPEC, FI_WAIT_FD, FI_WAIT_YIELD};
    struct node *node = JOIN(.wait_obj = objects[rank / 2], .counters = true);
    converse(node, rank ^ 1);
    struct transfer *in = POST(node, RECEIVE, .peer = rank ^ 1, .size = TINY);
    check_sleeps(node, rank % 2);
    barrier(node);
    RUN(node, SEND, .peer = rank ^ 1, .size = TINY);
    finish(node, in);
    node_leave(node);
}

// The pauses range from nothing to well past the time it takes to fall asleep. Both sides sleep.
SCENARIO(no_wake_up_is_lost, .ranks = 2) {
    struct node *node = JOIN(.wait_obj = FI_WAIT_UNSPEC, .counters = true);
    uint64_t received = 0;
    for (int round = 0; round < 1500; round++) {
        size_t size = protocol_sizes[random_below(PROTOCOLS)];
        uint64_t level = random_below(2) ? FI_DELIVERY_COMPLETE : 0;
        double pause = round == 0 ? 0.2 : 1e-6 * (double)random_below(1 << round % 13);
        note("round %d", round);
        if (round % 2 == rank) {
            for (double end = now() + pause; now() < end;)
                continue;
            RUN(node, SEND, .peer = 1 - rank, .seed = round, .size = size, .flags = level);
            continue;
        }
        struct transfer *in = POST(node, RECEIVE, .peer = 1 - rank, .seed = round, .size = size);
        if (++received % 2)
            OK(fi_cntr_wait(node->counters[RECEIVES], received, FOREVER));
        finish(node, in);
    }
    node_leave(node);
}

SCENARIO(a_sleeping_target_serves_rma, .ranks = 2) {
    struct node *node = JOIN(.wait_obj = FI_WAIT_UNSPEC);
    struct region region = region_open(node, 4 * MIB, FI_REMOTE_READ | FI_REMOTE_WRITE, 0);
    barrier(node);
    for (enum verb verb = WRITE; rank == 0 && verb <= READ; verb++) {
        sleep_for(0.1);
        RUN(node, verb, .peer = 1, .size = 4 * MIB, .flags = FI_DELIVERY_COMPLETE);
    }
    catch_up(node, 0, 1);
    region_close(region);
    node_leave(node);
}

static void *sleep_until_signalled(void *argument) {
    struct node *node = argument;
    struct fi_cq_tagged_entry entry;
    CHECK_EQ(fi_cq_sread(node->cq, &entry, 1, NULL, FOREVER), -FI_EAGAIN);
    return NULL;
}

// The first signal probably comes before the sleep, and the second after it has begun.
SCENARIO(signal_wakes_a_reader, .ranks = 1, .path = "none") {
    struct node *node = JOIN(.wait_obj = FI_WAIT_UNSPEC, .threading = FI_THREAD_SAFE);
    for (int round = 0; round < 2; round++) {
        pthread_t sleeper;
        OK(pthread_create(&sleeper, NULL, sleep_until_signalled, node));
        if (round > 0) {
            sleep_for(0.1);
            CHECK_EQ(pthread_tryjoin_np(sleeper, NULL), EBUSY);
        }
        OK(fi_cq_signal(node->cq));
        OK(pthread_join(sleeper, NULL));
    }
    node_leave(node);
}

// A reader that starts after the signal would wait for the next, so all get ample time to fall asleep.
SCENARIO(signal_wakes_every_reader, .ranks = 1, .path = "none") {
    struct node *node = JOIN(.wait_obj = FI_WAIT_UNSPEC, .threading = FI_THREAD_SAFE);
    pthread_t sleepers[3];
    for (size_t i = 0; i < COUNT(sleepers); i++)
        OK(pthread_create(&sleepers[i], NULL, sleep_until_signalled, node));
    sleep_for(2);
    OK(fi_cq_signal(node->cq));
    for (size_t i = 0; i < COUNT(sleepers); i++)
        OK(pthread_join(sleepers[i], NULL));
    node_leave(node);
}

static void ignore_signal(int number) {
    (void)number;
}

SCENARIO(a_unix_signal_ends_a_read, .ranks = 1, .path = "none") {
    struct node *node = JOIN(.wait_obj = FI_WAIT_UNSPEC);
    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore_signal}, NULL));
    pthread_t sleeper;
    OK(pthread_create(&sleeper, NULL, sleep_until_signalled, node));
    WHILE_WAITING (pthread_tryjoin_np(sleeper, NULL) == EBUSY)
        pthread_kill(sleeper, SIGUSR1);
    node_leave(node);
}

static void *collect_asleep(void *argument) {
    struct node *node = argument;
    struct fi_cq_tagged_entry entry;
    CHECK_EQ(fi_cq_sread(node->cq, &entry, 1, NULL, FOREVER), 1);
    return NULL;
}

// No frame comes back: only the peer's consuming the message can wake the sleeper.
SCENARIO(a_sleeper_hears_of_another_threads_delivery, .ranks = 2) {
    struct node *node = JOIN(.wait_obj = FI_WAIT_UNSPEC, .threading = FI_THREAD_SAFE);
    for (int round = 0; round < 5; round++) {
        converse(node, 1 - rank);
        if (rank == 1) {
            RUN(node, RECEIVE, .peer = 0, .size = TINY);
            barrier(node);
            continue;
        }
        pthread_t sleeper;
        OK(pthread_create(&sleeper, NULL, collect_asleep, node));
        sleep_for(0.02);
        struct transfer *out = send_to_be_delivered(node, 1, TINY);
        OK(pthread_join(sleeper, NULL));
        release(out);
        barrier(node);
    }
    node_leave(node);
}

static void *receive_asleep(void *argument) {
    struct node *node = argument;
    RUN(node, RECEIVE, .peer = rank, .size = SMALL);
    return NULL;
}

static void *wait_for_count(void *counter) {
    OK(fi_cntr_wait(counter, 1, FOREVER));
    return NULL;
}

// A sleeper must hold no lock, and must hear of work that another thread finishes.
SCENARIO(another_thread_wakes_a_sleeper, .ranks = 1, .path = "self") {
    struct node *node = JOIN(.wait_obj = FI_WAIT_UNSPEC, .threading = FI_THREAD_SAFE, .counters = true);
    pthread_t reader, counter;
    OK(pthread_create(&reader, NULL, receive_asleep, node));
    OK(pthread_create(&counter, NULL, wait_for_count, node->counters[READS]));
    sleep_for(0.1);
    RUN(node, SEND, .form = INJECT, .peer = rank, .size = SMALL);
    OK(pthread_join(reader, NULL));
    OK(fi_cntr_add(node->counters[READS], 1));
    OK(pthread_join(counter, NULL));
    node_leave(node);
}

SCENARIO(a_peers_death_wakes_a_sleeper, .ranks = 2, .warns = PEER_DIED) {
    struct node *node = JOIN(.wait_obj = FI_WAIT_UNSPEC);
    converse(node, 1 - rank);
    prepare_for_a_death(node);
    barrier(node);
    if (rank == 1) {
        die_after(0.2);
        pause();
    }
    finish_with_lost_peer(node, POST(node, RECEIVE, .peer = 1), FI_ECONNRESET);
    node_close(node);
}
