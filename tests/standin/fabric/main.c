// Runs a command with stand-in adapters on the pretend hosts. scripts/standin starts this.
#include <getopt.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/pidfd.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fabric.h"

static _Noreturn void show_usage(void) {
    fputs("usage: scripts/two-hosts scripts/standin [OPTION...] COMMAND...\n"
          "  --profile NAME  mlx5, roce, irdma, bnxt_re, hfi1 or efa (mlx5)\n"
          "  --adapters N    how many each host has, up to 10 (1)\n"
          "  --modelled      charge modelled times, and move no payload of RDMA\n",
          stderr);
    exit(2);
}

// Returns how many adapters each host gets.
static int read_options(int argc, char **argv) {
    static const struct option options[] = {{"profile", required_argument, NULL, 'p'},
                                            {"adapters", required_argument, NULL, 'a'},
                                            {"modelled", no_argument, NULL, 'm'},
                                            {0}};
    int adapters = 1;
    strcpy(world->profile, "mlx5");
    for (int option; (option = getopt_long(argc, argv, "+", options, NULL)) != -1;) {
        if (option == 'p')
            snprintf(world->profile, sizeof world->profile, "%s", optarg);
        else if (option == 'a')
            adapters = atoi(optarg);
        else if (option == 'm')
            world->is_modelled = true;
        else
            show_usage();
    }
    if (optind == argc || adapters < 1 || adapters > STANDIN_ADAPTERS)
        show_usage();
    return adapters;
}

// Yama lets the fabric at the memory of its descendants.
static pid_t start(char **command) {
    pid_t child = fork();
    MUST(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execvp(command[0], command);
        give_up("cannot run %s: %m", command[0]);
    }
    return child;
}

// The fabric holds a few descriptors for each open device of each process.
static void allow_many_descriptors(void) {
    struct rlimit limit;
    MUST(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = limit.rlim_max;
    MUST(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

int main(int argc, char **argv) {
    int hosts = count_hosts();
    if (hosts == 0)
        show_usage();
    create_world();
    world->host_count = hosts;
    world->fabric_pid = getpid();
    world->mrs = allocate_shared(MAX_MRS * sizeof(struct mr));
    static const struct standin_adapter usual[STANDIN_ADAPTERS];
    standin_set_adapters(STANDIN_EVERY, usual, read_options(argc, argv));

    int listener = listen_for_calls();
    MUST(listener >= 0);
    pid_t command = start(argv + optind);
    allow_many_descriptors();
    serve(listener, pidfd_open(command, 0));

    int status;
    MUST(waitpid(command, &status, 0) == command);
    if (world->complaints > 0)
        give_up("%u rules were broken; the last: %s", world->complaints, world->last_complaint);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
