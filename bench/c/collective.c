#include "collective.h"

#include "payload.h"
#include "support.h"

#include <string.h>

static uint64_t seed(const struct traffic *traffic, size_t from, size_t to) {
    size_t members = traffic->pair->members;
    return (traffic->generation * members + from) * members + to;
}

/* A member gives one part to a sum, and one to each member in an exchange. */
static size_t parts(const struct traffic *traffic) {
    return traffic->options->operation == ALLTOALL ? traffic->pair->members : 1;
}

static char *result(const struct traffic *traffic) {
    return traffic->memory + parts(traffic) * traffic->stride;
}

static void renew(struct traffic *traffic) {
    traffic->generation++;
    for (size_t to = 0; to < parts(traffic); to++)
        payload_write(traffic->memory + to * traffic->size, traffic->size,
                      seed(traffic, traffic->pair->member, to));
}

static void check_sums(const struct traffic *traffic) {
    for (size_t index = 0; index < traffic->size / sizeof(uint64_t); index++) {
        uint64_t rest;
        memcpy(&rest, result(traffic) + index * sizeof rest, sizeof rest);
        for (size_t from = 0; from < traffic->pair->members; from++)
            rest -= payload_word(seed(traffic, from, 0), index);
        if (rest != 0)
            quit(STATUS_FAILED, "an allreduce of %zu bytes gave the wrong sum at word %zu", traffic->size,
                 index);
    }
}

static void check_parts(const struct traffic *traffic) {
    for (size_t from = 0; from < traffic->pair->members; from++)
        payload_check(result(traffic) + from * traffic->size, traffic->size,
                      seed(traffic, from, traffic->pair->member));
}

static void check(const struct traffic *traffic) {
    if (traffic->options->operation == ALLREDUCE)
        check_sums(traffic);
    else if (traffic->options->operation == ALLTOALL)
        check_parts(traffic);
}

static void run(struct traffic *traffic, uint64_t count) {
    const enum operation operation = traffic->options->operation;
    char *into = result(traffic);
    for (uint64_t done = 0; done < count; done++)
        backend_collective(traffic->backend, operation, traffic->memory, into, traffic->size);
    traffic->messages += count;
}

const struct workload collective_workload = {renew, run, check};
