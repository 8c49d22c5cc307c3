// The provider leaves its process and its host as it found them.
#include <fcntl.h>
#include <glob.h>
#include <malloc.h>
#include <sched.h>
#include <signal.h>

#include "../harness/scenario.h"

static size_t mappings_of(const char *name) {
    return count_lines("/proc/self/maps", name);
}

struct dispositions {
    void (*handlers[32])(int);
    unsigned long long blocked;
};

static struct dispositions read_dispositions(void) {
    struct dispositions found = {.blocked = proc_number("/proc/thread-self/status", "SigBlk", 16)};
    for (int signal = 1; signal < (int)COUNT(found.handlers); signal++) {
        struct sigaction action;
        OK(sigaction(signal, NULL, &action));
        found.handlers[signal] = action.sa_handler;
    }
    return found;
}

static void check_dispositions(struct dispositions before) {
    struct dispositions after = read_dispositions();
    CHECK_EQ(after.blocked, before.blocked);
    for (size_t signal = 1; signal < COUNT(after.handlers); signal++) {
        note("signal %zu", signal);
        CHECK(after.handlers[signal] == before.handlers[signal]);
    }
}

// A thread that left a signal unblocked could be handed one that the application waits for. Faults go to
// the thread that caused them, and blocking one would only bypass the application's handler.
static void check_helper_thread(const struct node *node) {
    const unsigned long long blockable = 0x7fffffffULL & ~(1ULL << (SIGKILL - 1) | 1ULL << (SIGSTOP - 1));
    const unsigned long long faults = 1ULL << (SIGSEGV - 1) | 1ULL << (SIGBUS - 1) | 1ULL << (SIGFPE - 1) |
                                      1ULL << (SIGILL - 1) | 1ULL << (SIGTRAP - 1) | 1ULL << (SIGSYS - 1);
    // On verbs the registration cache has a thread too. A further one registers for membarrier, and then
    // ends.
    size_t most = counters_of(node, FI_RSFAB_PATH_VERBS).sent_messages > 0 ? 3 : 2;
    WHILE_WAITING (count_paths("/proc/self/task/*") > most)
        continue;
    glob_t threads;
    OK(glob("/proc/self/task/*/status", 0, NULL, &threads));
    CHECK(threads.gl_pathc <= most);
    int helpers = 0;
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        bool is_helper = count_lines(threads.gl_pathv[i], "Name:\trsfab\n");
        if (is_helper || count_lines(threads.gl_pathv[i], "Name:\trsfab-monitor\n"))
            CHECK_EQ(proc_number(threads.gl_pathv[i], "SigBlk", 16) & blockable, blockable & ~faults);
        helpers += is_helper;
    }
    CHECK_EQ(helpers, 1);
    globfree(&threads);
}

SCENARIO(signals_are_left_alone, .ranks = 2) {
    struct dispositions before = read_dispositions();
    struct node *node = JOIN(), *second = OPEN();
    converse(node, 1 - rank);
    check_dispositions(before);
    check_helper_thread(node);
    node_close(second);
    node_leave(node);
    check_dispositions(before);
}

// The first endpoint may leave the helper thread's own things; later ones must leave nothing.
SCENARIO(closing_returns_descriptors_and_mappings, .ranks = 2) {
    size_t descriptors = 0, mappings = 0;
    for (int round = 0; round < 10; round++) {
        struct node *node = JOIN();
        converse(node, 1 - rank);
        node_leave(node);
        WHILE_WAITING (mappings_of("rsfab-ring") + mappings_of("rsfab-pool") > 0)
            continue;
        if (round == 0) {
            descriptors = open_descriptors();
            mappings = mappings_of("/memfd:");
        }
        WHILE_WAITING (open_descriptors() > descriptors || mappings_of("/memfd:") > mappings)
            continue;
    }
}

// The plugin may itself be in one of these folders, so it is reached through a descriptor.
static void start_on_an_empty_host(void) {
    enter_namespaces(CLONE_NEWNS | CLONE_NEWIPC);
    const char *plugin_dir = getenv("FI_PROVIDER_PATH");
    CHECK(plugin_dir);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", open(plugin_dir, O_PATH | O_CLOEXEC));
    OK(setenv("FI_PROVIDER_PATH", path, 1));
    const char *folders[] = {"/dev/shm", "/tmp", "/var/tmp", "/run"};
    for (size_t i = 0; i < COUNT(folders); i++)
        cover_with_tmpfs(folders[i]);
    OK(chdir("/tmp"));
    OK(setenv("HOME", "/tmp", 1));
    OK(unsetenv("TMPDIR"));
}

SCENARIO(a_killed_job_leaves_nothing_behind, .ranks = 3, .placement = ONE_HOST, .path = "none",
         .prepare = start_on_an_empty_host) {
    size_t sockets = count_lines("/proc/net/unix", " @");
    barrier(NULL);
    if (rank < 2) {
        struct node *node = OPEN();
        publish_name(node, rank);
        give_turn(1 - rank);
        await_turn(node);
        converse(node, insert_name(node, 1 - rank));
        give_turn(2);
        for (;;)
            progress_for(node, 1);
    }
    await_turn(NULL);
    await_turn(NULL);
    CHECK(count_lines("/proc/net/unix", " @") > sockets);
    kill_rank(0);
    kill_rank(1);
    CHECK_EQ(count_paths("{/dev/shm,/tmp,/var/tmp,/run}/{*,.[!.]*}"), 0);
    CHECK_EQ(count_lines("/proc/sysvipc/shm", ""), 1);
    WHILE_WAITING (count_lines("/proc/net/unix", " @") > sockets)
        continue;
}

static void shrink_dev_shm(void) {
    enter_namespaces(CLONE_NEWNS);
    cover_with_tmpfs("/dev/shm");
}

SCENARIO(a_small_dev_shm_is_enough, .ranks = 8, .placement = ONE_HOST, .prepare = shrink_dev_shm) {
    struct node *node = JOIN();
    for (int distance = 1; distance < ranks; distance++)
        converse(node, rank ^ distance);
    RUN(node, rank % 2 ? SEND : RECEIVE, .peer = rank ^ 1, .size = 8 * MIB);
    node_leave(node);
}

SCENARIO(pid_namespaces_do_not_matter, .ranks = 3, .place = enter_pid_namespace, .may_warn = PEER_DIED) {
    struct node *node = JOIN();
    for (int other = 0; other < ranks; other++)
        if (other != rank)
            converse(node, other);
    prepare_for_a_death(node);
    barrier(node);
    if (rank == 2)
        _exit(EXIT_SUCCESS);
    finish_with_error(node, POST(node, RECEIVE, .peer = 2), FI_ECONNRESET);
    converse(node, 1 - rank);
    node_leave(node);
}

// Pages of libraries are left out, since how many the kernel maps depends on what its page cache holds.
SCENARIO(one_active_peer_costs_under_three_mebibytes, .needs_real_speed = true, .ranks = 2) {
    load_provider();
    size_t before = resident_data_bytes();
    struct node *node = JOIN();
    for (int round = 0; round < 100; round++)
        converse(node, 1 - rank);
    malloc_trim(0);
    size_t added = resident_data_bytes() - before;
    note("%zu KiB added", added / KIB);
    CHECK(added < 3 * MIB);
    node_leave(node);
}
