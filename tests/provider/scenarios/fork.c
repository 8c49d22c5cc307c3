// Children of a process that has an endpoint open.
#include <fcntl.h>

#include "../harness/scenario.h"

// Rank 0 forks with transfers in flight both ways, and they must still finish.
static void fork_amid_traffic(void (*child_work)(void)) {
    struct node *node = JOIN();
    for (int round = 0; round < 10; round++) {
        struct transfer *out = POST(node, SEND, .peer = 1 - rank, .seed = round, .size = 4 * MIB);
        struct transfer *in = POST(node, RECEIVE, .peer = 1 - rank, .seed = round, .size = 4 * MIB);
        if (rank == 0) {
            progress(node);
            pid_t child = fork();
            if (child == 0) {
                child_work();
                // Not _exit: the libraries' destructors must be harmless too.
                exit(EXIT_SUCCESS);
            }
            await_child(child);
        }
        finish(node, in);
        finish(node, out);
        converse(node, 1 - rank);
    }
    node_leave(node);
}

static void do_nothing(void) {}

SCENARIO(child_exits, .ranks = 2) {
    fork_amid_traffic(do_nothing);
}

static void close_inherited_descriptors(void) {
    OK(close_range(STDERR_FILENO + 1, ~0U, 0));
}

static void run_another_program(void) {
    enum { DESCRIPTORS_TO_TRY = 256 };
    for (int descriptor = STDERR_FILENO + 1; descriptor < DESCRIPTORS_TO_TRY; descriptor++) {
        note("descriptor %d", descriptor);
        int flags = fcntl(descriptor, F_GETFD);
        CHECK(flags < 0 || flags & FD_CLOEXEC);
    }
    OK(execlp("true", "true", NULL));
}

SCENARIO(child_execs_and_inherits_no_descriptor, .ranks = 2, .prepare = close_inherited_descriptors) {
    fork_amid_traffic(run_another_program);
}

// The child talks to its own parent, and to the parent's peer.
SCENARIO(child_opens_its_own_endpoint, .ranks = 2, .placement = ONE_HOST) {
    const int child_slot = ranks;
    struct node *node = JOIN();
    converse(node, 1 - rank);
    pid_t child = rank == 0 ? fork() : -1;
    if (child == 0) {
        struct node *own = OPEN();
        publish_name(own, child_slot);
        for (int other = 0; other < ranks; other++) {
            give_turn(other);
            converse(own, insert_name(own, other));
        }
        node_close(own);
        exit(EXIT_SUCCESS);
    }
    await_turn(node);
    converse(node, insert_name(node, child_slot));
    if (rank == 0)
        await_child(child);
    converse(node, 1 - rank);
    node_leave(node);
}

// The child holds copies of all its parent's sockets until the survivor has seen the death.
SCENARIO(child_does_not_hide_its_parents_death, .ranks = 2, .placement = ONE_HOST, .may_warn = PEER_DIED) {
    struct node *node = JOIN();
    converse(node, 1 - rank);
    barrier(node);
    if (rank == 1) {
        if (fork() == 0) {
            await_turn(NULL);
            _exit(EXIT_SUCCESS);
        }
        kill_rank(rank);
    }
    await_end(node, 1);
    double started = now();
    finish_with_lost_peer(node, POST(node, RECEIVE, .peer = 1), FI_ECONNRESET);
    CHECK(now() - started < 10);
    give_turn(1);
    node_close(node);
}
