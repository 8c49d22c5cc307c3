#define _GNU_SOURCE
#include "process.h"

#include "options.h"
#include "support.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

static cpu_set_t before_pinning;

bool process_fork(void) {
    pid_t parent = getpid();
    pid_t child = fork();
    require(child >= 0, "fork");
    if (child > 0)
        return false;
    /* SIGKILL would not do, because some providers remove their files in a signal handler. */
    require(prctl(PR_SET_PDEATHSIG, SIGTERM) == 0, "prctl");
    if (getppid() != parent)
        exit(STATUS_FAILED);
    return true;
}

void process_enter_network(const char *name) {
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "/run/netns/%s", name);
    int file = open(path, O_RDONLY);
    require(file >= 0 && setns(file, CLONE_NEWNET) == 0 && close(file) == 0, path);
}

int process_allowed_cpu(int index) {
    cpu_set_t allowed;
    require(sched_getaffinity(0, sizeof allowed, &allowed) == 0, "sched_getaffinity");
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && index-- == 0)
            return cpu;
    return ANY_CPU;
}

void process_pin(int cpu) {
    require(sched_getaffinity(0, sizeof before_pinning, &before_pinning) == 0, "sched_getaffinity");
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(cpu, &only);
    require(sched_setaffinity(0, sizeof only, &only) == 0, "sched_setaffinity");
}

void process_unpin(void) {
    require(sched_setaffinity(0, sizeof before_pinning, &before_pinning) == 0, "sched_setaffinity");
}
