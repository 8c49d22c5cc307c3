/* The pair is two children of the program, joined by a socket that works across network namespaces. */
#define _GNU_SOURCE
#include "pair.h"

#include "process.h"
#include "support.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* Exits at the first failure. The survivor would spin for ever, but gets its parent-death signal. */
static _Noreturn void supervise(void) {
    for (int status; wait(&status) > 0;) {
        if (WIFSIGNALED(status))
            quit(STATUS_FAILED, "a process died: %s", strsignal(WTERMSIG(status)));
        if (WEXITSTATUS(status) != 0)
            exit(WEXITSTATUS(status));
    }
    exit(0);
}

/* The caller stays behind, and exits when both have. */
struct pair pair_start(const struct plan *plan) {
    int sockets[2];
    require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0, "socketpair");
    if (plan->cpus[FOLLOWER] == ANY_CPU && process_allowed_cpu(FOLLOWER) == ANY_CPU)
        quit(STATUS_UNSUPPORTED, "needs two CPUs");

    for (enum rank rank = LEADER; rank <= FOLLOWER; rank++) {
        if (!process_fork())
            continue;
        if (plan->namespaces[rank])
            process_enter_network(plan->namespaces[rank]);
        process_pin(plan->cpus[rank] == ANY_CPU ? process_allowed_cpu((int)rank) : plan->cpus[rank]);
        return (struct pair){.rank = rank, .member = rank, .members = 2, .socket = sockets[rank]};
    }
    supervise();
}

void pair_finish(void) {}

void pair_exchange(const struct pair *pair, const void *mine, void *theirs, size_t bytes) {
    require(send(pair->socket, mine, bytes, 0) == (ssize_t)bytes, "send to the other process");
    /* Spinning keeps the wake-up of a sleeping core out of the batch that follows. */
    while (recv(pair->socket, theirs, bytes, MSG_DONTWAIT) < 0) {
        require(errno == EAGAIN, "recv from the other process");
        if (pair->idle)
            pair->idle(pair->idle_context);
    }
}
