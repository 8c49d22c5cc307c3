#define _GNU_SOURCE
#include "crowd.h"

#include "../process.h"
#include "../support.h"

#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* A sleeper wakes this often, to see whether the phase has changed. */
enum { NAP_MILLISECONDS = 10 };

static void nap(void) {
    usleep(NAP_MILLISECONDS * 1000);
}

struct crowd *crowd_create(const struct settings *settings, size_t members) {
    struct crowd *crowd = allocate_shared(sizeof *crowd);
    crowd->settings = *settings;
    crowd->members = members;
    return crowd;
}

bool crowd_fork(const struct crowd *crowd, size_t host, size_t cpu) {
    if (!process_fork())
        return false;
    char name[] = "host-a";
    name[sizeof name - 2] = (char)('a' + host);
    process_enter_network(name);
    process_pin(crowd->settings.cpus[cpu]);
    return true;
}

/* Another member may need this one's progress to get there. */
static void meet(struct member *member, bool makes_progress) {
    struct crowd *crowd = member->crowd;
    member->meetings++;
    crowd->arrivals++;
    while (crowd->arrivals < member->meetings * crowd->members)
        if (makes_progress)
            member_progress(member);
        else
            nap();
}

static void join(struct member *member) {
    struct crowd *crowd = member->crowd;
    const enum family family = crowd->settings.waiting == SLEEP ? AWAITED_MESSAGES : MESSAGES;
    member->info = endpoint_find(MESSAGES);
    if (member->info->domain_attr->mr_mode & FI_MR_LOCAL)
        quit(STATUS_UNSUPPORTED, "the provider needs its buffers registered");
    member->endpoint = endpoint_open(member->info, family, NULL, 0);
    crowd->names[member->number] = member->endpoint.name;
    if (member->number == 0)
        (void)snprintf(crowd->description, sizeof crowd->description, "provider=%s libfabric=%u.%u",
                       member->info->fabric_attr->prov_name, FI_MAJOR(fi_version()), FI_MINOR(fi_version()));
    meet(member, false);
    for (size_t number = 0; number < crowd->members; number++)
        if (endpoint_insert(&member->endpoint, &crowd->names[number]) != number)
            quit(STATUS_FAILED, "the address vector is not a table");
    meet(member, false);
}

/* None closes until all have stopped polling, and none exits until all have closed. */
static void leave(struct member *member) {
    meet(member, true);
    meet(member, false);
    endpoint_close(&member->endpoint);
    fi_freeinfo(member->info);
    meet(member, false);
}

void crowd_add(struct crowd *crowd, size_t number, size_t host, size_t cpu, role *play, void *shared) {
    if (!crowd_fork(crowd, host, cpu))
        return;
    struct member member = {.crowd = crowd, .number = number};
    join(&member);
    play(&member, shared);
    leave(&member);
    exit(0);
}

/* Naps, and returns whether any child is left. At a failure the others get their parent-death signal. */
static bool supervise(void) {
    nap();
    int status = 0;
    pid_t child;
    while ((child = waitpid(-1, &status, WNOHANG)) > 0) {
        if (WIFSIGNALED(status))
            quit(STATUS_FAILED, "a process died: %s", strsignal(WTERMSIG(status)));
        if (WEXITSTATUS(status) != 0)
            exit(WEXITSTATUS(status));
    }
    return child == 0;
}

void crowd_await_start(const struct crowd *crowd) {
    enum { MEETINGS_TO_JOIN = 2 };
    while (crowd->arrivals < MEETINGS_TO_JOIN * crowd->members)
        supervise();
}

void crowd_spend(struct crowd *crowd, enum phase phase, double seconds) {
    crowd->phase = phase;
    for (double end = seconds_now() + seconds; seconds_now() < end;)
        supervise();
}

void crowd_end(struct crowd *crowd) {
    crowd->phase = ENDING;
    while (supervise()) {
    }
}

void crowd_await_phase(const struct crowd *crowd, enum phase phase) {
    while (crowd->phase < phase)
        nap();
}

void crowd_report(const struct crowd *crowd, const char *figure, double value, const char *unit) {
    printf("figure=%s value=%.5g unit=%s messages=%ju %s\n", figure, value, unit, (uintmax_t)crowd->messages,
           crowd->description);
    require(fflush(stdout) == 0, "writing the result");
}

static size_t take_completions(const struct member *member, int milliseconds) {
    struct fi_cq_tagged_entry entries[COMPLETIONS_PER_READ];
    const size_t count = endpoint_read(&member->endpoint, entries, milliseconds);
    for (size_t index = 0; index < count; index++)
        ((struct transfer *)entries[index].op_context)->is_pending = false;
    return count;
}

void member_progress(struct member *member) {
    const enum waiting waiting = member->crowd->settings.waiting;
    if (take_completions(member, waiting == SLEEP ? NAP_MILLISECONDS : 0) == 0 && waiting == YIELD)
        sched_yield();
}

/* No completion need announce that a busy provider has room again, so this never sleeps until one. */
static bool accepted(const struct member *member, ssize_t result, const char *call) {
    if (result != -FI_EAGAIN)
        require_fabric(result, call);
    else if (take_completions(member, 0) == 0 && member->crowd->settings.waiting != SPIN)
        sched_yield();
    return result == 0;
}

void member_send(struct member *member, struct transfer *transfer) {
    transfer->is_pending = true;
    while (!accepted(member,
                     fi_tsend(member->endpoint.ep, transfer->buffer, transfer->size, NULL, transfer->peer,
                              transfer->tag, &transfer->context),
                     "fi_tsend")) {
    }
}

void member_receive(struct member *member, struct transfer *transfer) {
    transfer->is_pending = true;
    while (!accepted(member,
                     fi_trecv(member->endpoint.ep, transfer->buffer, transfer->size, NULL, transfer->peer,
                              transfer->tag, 0, &transfer->context),
                     "fi_trecv")) {
    }
}

void member_finish(struct member *member, const struct transfer *transfer) {
    while (transfer->is_pending)
        member_progress(member);
}
