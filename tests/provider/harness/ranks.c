#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

#include "scenario.h"

struct seat {
    _Atomic pid_t pid;
    atomic_bool doomed, ended, vote;
    atomic_uint barriers, turns;
    char name[NAME_SIZE];
};

int rank = -1, ranks;
static struct seat *seats;

// The one place where a rank gets namespaces or an environment of its own.
static void place_rank(const struct scenario *scenario) {
    if (scenario->placement == OWN_HOSTS)
        enter_host(rank / MAX(1, scenario->ranks_per_host));
    if (scenario->placement == RDMA_DEVICES)
        use_own_device();
    if (scenario->placement == STANDIN)
        enter_standin_host();
    if (scenario->lossy)
        lose_arrivals(LOSS_PERCENT);
    if (scenario->unprivileged)
        become_ordinary_user();
    // A change of user would clear this.
    OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    if (scenario->place)
        scenario->place();
}

static _Noreturn void become_rank(const struct scenario *scenario, int number) {
    rank = number;
    seats[rank].pid = getpid();
    place_rank(scenario);
    barrier(NULL);
    scenario->run();
    exit(EXIT_SUCCESS);
}

static int rank_of(pid_t pid) {
    for (int other = 0; other < ranks; other++)
        if (seats[other].pid == pid)
            return other;
    fail("process %d is not a rank", pid);
}

// Returns at the first failure; the remaining ranks die with this process.
static int supervise(void) {
    for (int running = ranks; running > 0;) {
        int status;
        int other = rank_of(waitpid(-1, &status, 0));
        if (WIFEXITED(status) && WEXITSTATUS(status) != EXIT_SUCCESS)
            return WEXITSTATUS(status);
        if (WIFSIGNALED(status) && !(WTERMSIG(status) == SIGKILL && seats[other].doomed)) {
            fprintf(stderr, "FAILED: rank %d ended by signal: %s\n", other, strsignal(WTERMSIG(status)));
            return EXIT_FAILURE;
        }
        seats[other].ended = true;
        running--;
    }
    return EXIT_SUCCESS;
}

int run_ranks(const struct scenario *scenario) {
    ranks = scenario->ranks;
    CHECK(ranks > 0 && ranks <= MAX_RANKS);
    seats = mmap(NULL, MAX_RANKS * sizeof *seats, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(seats != MAP_FAILED);
    for (int number = 0; number < ranks; number++) {
        pid_t pid = fork();
        CHECK(pid >= 0);
        if (pid == 0)
            become_rank(scenario, number);
    }
    return supervise();
}

void barrier(struct node *node) {
    unsigned round = ++seats[rank].barriers;
    for (int other = 0; other < ranks; other++)
        WHILE_WAITING (seats[other].barriers < round && !seats[other].ended)
            progress(node);
}

bool all_agree(struct node *node, bool vote) {
    seats[rank].vote = vote;
    barrier(node);
    for (int other = 0; other < ranks; other++)
        vote &= seats[other].vote;
    barrier(node);
    return vote;
}

void give_turn(int other) {
    seats[other].turns++;
}

void await_turn(struct node *node) {
    WHILE_WAITING (seats[rank].turns == 0)
        progress(node);
    seats[rank].turns--;
}

char *name_slot(int slot) {
    CHECK(slot < MAX_RANKS);
    return seats[slot].name;
}

pid_t pid_of(int other) {
    return seats[other].pid;
}

void await_stop(struct node *node, int other) {
    WHILE_WAITING (!is_stopped(pid_of(other)))
        progress(node);
}

void await_end(struct node *node, int other) {
    WHILE_WAITING (!seats[other].ended)
        progress(node);
}

void stop_rank(int other) {
    OK(kill(pid_of(other), SIGSTOP));
    if (other != rank)
        await_stop(NULL, other);
}

void resume_rank(int other) {
    OK(kill(pid_of(other), SIGCONT));
}

void kill_rank(int other) {
    seats[other].doomed = true;
    OK(kill(pid_of(other), SIGKILL));
    await_end(NULL, other);
}

void die_after(double seconds) {
    CHECK(seconds < 1);
    seats[rank].doomed = true;
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    // A delay of zero would disarm the timer.
    struct itimerspec delay = {.it_value.tv_nsec = 1 + (long)(seconds * 1e9)};
    OK(timer_create(CLOCK_MONOTONIC, &event, &timer));
    OK(timer_settime(timer, 0, &delay, NULL));
}
