#define _GNU_SOURCE
#include "pair.h"

#include "support.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static int allowed_cpu(int index) {
    cpu_set_t allowed;
    require(sched_getaffinity(0, sizeof allowed, &allowed) == 0, "sched_getaffinity");
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && index-- == 0)
            return cpu;
    quit(STATUS_UNSUPPORTED, "needs two CPUs");
}

static void enter_network(const char *name) {
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "/run/netns/%s", name);
    int file = open(path, O_RDONLY);
    require(file >= 0 && setns(file, CLONE_NEWNET) == 0 && close(file) == 0, path);
}

/* Puts a new process where it runs, before it opens anything. The pair's socket works across namespaces. */
static void settle(int cpu, const char *network) {
    if (network)
        enter_network(network);
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(cpu, &only);
    require(sched_setaffinity(0, sizeof only, &only) == 0, "sched_setaffinity");
}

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

struct pair pair_start(const struct options *options) {
    int sockets[2];
    require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0, "socketpair");
    int chosen[2];
    for (int rank = LEADER; rank <= FOLLOWER; rank++)
        chosen[rank] = options->cpus[rank] == ANY_CPU ? allowed_cpu(rank) : options->cpus[rank];

    pid_t supervisor = getpid();
    for (enum rank rank = LEADER; rank <= FOLLOWER; rank++) {
        pid_t child = fork();
        require(child >= 0, "fork");
        if (child == 0) {
            /* Not SIGKILL: some providers remove their files in a signal handler. */
            require(prctl(PR_SET_PDEATHSIG, SIGTERM) == 0, "prctl");
            if (getppid() != supervisor)
                exit(STATUS_FAILED);
            settle(chosen[rank], options->namespaces[rank]);
            return (struct pair){.rank = rank, .socket = sockets[rank]};
        }
    }
    supervise();
}

void pair_exchange(const struct pair *pair, const void *mine, void *theirs, size_t bytes) {
    require(send(pair->socket, mine, bytes, 0) == (ssize_t)bytes, "send to the other process");
    /* Spinning keeps the wake-up of a sleeping core out of the batch that follows. */
    while (recv(pair->socket, theirs, bytes, MSG_DONTWAIT) < 0) {
        require(errno == EAGAIN, "recv from the other process");
        if (pair->idle)
            pair->idle(pair->idle_context);
    }
}

double pair_exchange_number(const struct pair *pair, double mine) {
    double theirs = 0;
    pair_exchange(pair, &mine, &theirs, sizeof mine);
    return theirs;
}

void pair_barrier(const struct pair *pair) {
    pair_exchange_number(pair, 0);
}
