#include "alltoall.h"

#include "../payload.h"
#include "../support.h"

struct partner {
    struct transfer outgoing;
    struct transfer incoming;
};

static uint64_t seed(uint64_t round, size_t from, size_t to) {
    return (round * MAX_MEMBERS + from) * MAX_MEMBERS + to;
}

/* Each member starts with its neighbour, so that they do not all send to the same one at once. */
static struct partner *make_partners(const struct member *member) {
    const size_t members = member->crowd->members;
    const size_t size = member->crowd->settings.size;
    struct partner *partners = allocate(members * sizeof *partners);
    char *memory = allocate(2 * members * size);
    for (size_t step = 1; step < members; step++, memory += 2 * size) {
        const size_t peer = (member->number + step) % members;
        partners[step - 1] = (struct partner){{.buffer = memory, .size = size, .peer = peer},
                                              {.buffer = memory + size, .size = size, .peer = peer}};
    }
    return partners;
}

static void run_round(struct member *member, struct partner *partners, uint64_t round) {
    const struct partner *end = partners + member->crowd->members - 1;
    for (struct partner *each = partners; each < end; each++)
        member_receive(member, &each->incoming);
    for (struct partner *each = partners; each < end; each++) {
        struct transfer *outgoing = &each->outgoing;
        payload_write(outgoing->buffer, outgoing->size, seed(round, member->number, outgoing->peer));
        member_send(member, outgoing);
    }
    for (const struct partner *each = partners; each < end; each++) {
        const struct transfer *incoming = &each->incoming;
        member_finish(member, &each->outgoing);
        member_finish(member, incoming);
        payload_check(incoming->buffer, incoming->size, seed(round, incoming->peer, member->number));
    }
    member->crowd->messages += member->crowd->members - member->crowd->settings.ranks_per_host;
}

static void lead(struct member *member, void *shared) {
    struct alltoall *alltoall = shared;
    struct partner *partners = make_partners(member);
    /* The first round makes the contacts, and is never timed. */
    uint64_t round = 1;
    do
        run_round(member, partners, round++);
    while (member->crowd->phase < TIMED);
    const double start = seconds_now();
    for (; !alltoall->last_round; round++, alltoall->timed_rounds++) {
        if (member->crowd->phase == ENDING)
            alltoall->last_round = round;
        run_round(member, partners, round);
    }
    alltoall->seconds = seconds_now() - start;
}

static void follow(struct member *member, void *shared) {
    const struct alltoall *alltoall = shared;
    struct partner *partners = make_partners(member);
    uint64_t round = 0;
    do
        run_round(member, partners, ++round);
    while (round != alltoall->last_round);
}

struct alltoall *alltoall_start(struct crowd *crowd) {
    struct alltoall *alltoall = allocate_shared(sizeof *alltoall);
    for (size_t number = 0; number < crowd->members; number++)
        crowd_add(crowd, number, number / crowd->settings.ranks_per_host, number % 2, number ? follow : lead,
                  alltoall);
    return alltoall;
}
