// The helper thread on hosts and in programs that get in its way.
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "../harness/scenario.h"

// Rank 1 takes a long message while it does not poll, and then a short one while it sleeps on a descriptor.
static void rely_on_the_helper(struct node *node) {
    if (rank == 0) {
        await_turn(node);
        RUN(node, SEND, .peer = 1, .size = LARGE, .flags = FI_DELIVERY_COMPLETE);
        give_turn(1);
        sleep_for(0.01);
        RUN(node, SEND, .peer = 1, .size = TINY);
        return;
    }
    struct transfer *in = POST(node, RECEIVE, .peer = 0, .size = LARGE);
    give_turn(0);
    await_turn(NULL);
    finish(node, in);
    in = POST(node, RECEIVE, .peer = 0, .size = TINY);
    struct pollfd ready = {.events = POLLIN};
    OK(fi_control(&node->cq->fid, FI_GETWAIT, &ready.fd));
    struct fid *queue = &node->cq->fid;
    while (!collect(node))
        if (fi_trywait(node->fabric, &queue, 1) == 0)
            CHECK_EQ(poll(&ready, 1, 20000), 1);
    finish(node, in);
}

// A forked child must still be told apart from its parent.
static void check_child_is_refused(struct node *node) {
    pid_t child = fork();
    if (child == 0) {
        capture_stderr();
        exit(fi_tinject(node->ep, "", 1, 1 - rank, 0) == -FI_EOPBADSTATE ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    await_child(child);
}

static void work_without(long call, bool from_the_start) {
    struct options options = {.wait_obj = FI_WAIT_FD};
    // The core is not under test, and has needs of its own as it starts.
    load_provider();
    if (from_the_start)
        deny_system_call(call, EPERM);
    struct node *node = node_join(options);
    rely_on_the_helper(node);
    // The lock relies on membarrier only once the thread that registers for it has ended.
    WHILE_WAITING (count_paths("/proc/self/task/*") > 2)
        continue;
    sleep_for(0.15);
    if (!from_the_start)
        deny_system_call(call, EPERM);
    barrier(node);
    rely_on_the_helper(node);
    check_child_is_refused(node);
    node_leave(node);
    node = node_join(options);
    rely_on_the_helper(node);
    node_leave(node);
}

#define WITHOUT(call)                                                                                        \
    SCENARIO(without_##call, .ranks = 2, .needs_real_speed = true) {                                         \
        work_without(SYS_##call, rank == 1);                                                                 \
    }                                                                                                        \
    SCENARIO(losing_##call, .ranks = 2, .needs_real_speed = true) {                                          \
        work_without(SYS_##call, rank == 0);                                                                 \
    }

WITHOUT(epoll_create1)
WITHOUT(epoll_ctl)
WITHOUT(epoll_pwait)
WITHOUT(eventfd2)
WITHOUT(getrandom)
WITHOUT(madvise)
WITHOUT(membarrier)
WITHOUT(timerfd_create)
WITHOUT(timerfd_settime)
WITHOUT(uname)

// Another test may need the same core, so these are greedy.
static void become_real_time(void) {
    cpu_set_t allowed, own;
    OK(sched_getaffinity(0, sizeof allowed, &allowed));
    if (CPU_COUNT(&allowed) < 2)
        skip("two processors");
    CPU_ZERO(&own);
    for (int processor = 0; CPU_COUNT(&own) == 0; processor++)
        if (CPU_ISSET(processor, &allowed))
            CPU_SET(processor, &own);
    OK(sched_setaffinity(0, sizeof own, &own));
    // The kernel ends a test that fails by spinning, which could otherwise starve its watchdog.
    OK(setrlimit(RLIMIT_RTTIME, &(struct rlimit){.rlim_cur = 5000000, .rlim_max = 5000000}));
    if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 1}) != 0)
        skip("permission for SCHED_FIFO");
}

// The harness's own waits would give the core away.
static void spin_for(struct node *node, struct transfer *transfer) {
    for (double start = now(); !transfer->done; collect(node))
        CHECK(now() - start < 4);
    finish(node, transfer);
}

static void reach_a_real_time_poller(enum fi_threading threading) {
    if (rank == 1)
        become_real_time();
    struct node *node = JOIN(.threading = threading);
    if (rank == 1) {
        // A receive that named its source would make the first contact itself.
        struct transfer *in = POST(node, RECEIVE, .any_source = true, .size = LARGE);
        give_turn(0);
        spin_for(node, in);
    } else {
        await_turn(node);
        sleep_for(0.2);
        RUN(node, SEND, .peer = 1, .size = LARGE);
    }
    node_leave(node);
}

SCENARIO(starved_by_a_real_time_poller, .ranks = 2, .greedy = true, .needs_real_speed = true) {
    reach_a_real_time_poller(FI_THREAD_DOMAIN);
}

SCENARIO(starved_by_a_thread_safe_real_time_poller, .ranks = 2, .greedy = true, .needs_real_speed = true) {
    reach_a_real_time_poller(FI_THREAD_SAFE);
}

static char *guarded;
static volatile sig_atomic_t faults;

static void unprotect(int signal) {
    (void)signal;
    faults++;
    // NOLINTNEXTLINE(bugprone-signal-handler,cert-sig30-c): it is a plain system call on Linux.
    if (mprotect(guarded, LARGE, PROT_READ | PROT_WRITE) != 0)
        abort();
}

// Garbage collectors and checkpointers find the pages that have changed this way.
SCENARIO(writes_to_a_buffer_that_a_handler_unprotects, .ranks = 2) {
    struct node *node = JOIN();
    for (size_t i = 0; i < PROTOCOLS; i++) {
        struct op op = {SEND, .peer = 1, .seed = i, .size = protocol_sizes[i], .flags = FI_DELIVERY_COMPLETE};
        if (rank == 0) {
            await_turn(node);
            finish(node, post(node, op));
            give_turn(1);
            continue;
        }
        guarded = mmap(NULL, LARGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(guarded != MAP_FAILED);
        OK(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = unprotect}, NULL));
        OK(fi_trecv(node->ep, guarded, LARGE, NULL, 0, 0, 0, guarded));
        give_turn(0);
        await_turn(NULL);
        CHECK_EQ(faults, i + 1);
        OK(next_entry(node).cq.err);
        pattern_check(guarded, op.size, payload_seed(op), 0);
        OK(munmap(guarded, LARGE));
    }
    node_leave(node);
}
