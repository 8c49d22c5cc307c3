#include "timing.h"

#include "access.h"
#include "collective.h"
#include "support.h"

/* The warm-up lasts this share of the time asked for. */
static const double warm_up_share = 0.2;

/* More batches would let the pauses between them show, and fewer would end far from the time asked for. */
static const double batches_per_phase = 8;

static const struct workload *const workloads[] = {[MESSAGES] = &message_workload,
                                                   [RMA] = &rma_workload,
                                                   [ATOMICS] = &atomic_workload,
                                                   [COLLECTIVES] = &collective_workload};

/* Runs batches until `seconds` have passed inside them, and returns the time they took. The leader sizes
 * each from the one before, in `*pace` iterations a second. */
static double run_phase(struct traffic *traffic, double seconds, double *pace) {
    double spent = 0;
    const struct workload *workload = workloads[options_family(traffic->options)];
    workload->renew(traffic);
    for (;;) {
        double wanted = spent < seconds ? 1 + *pace * seconds / batches_per_phase : 0;
        double leaders = pair_exchange_number(traffic->pair, wanted);
        uint64_t count = (uint64_t)(traffic->pair->rank == LEADER ? wanted : leaders);
        if (count == 0)
            break;
        double start = seconds_now();
        workload->run(traffic, count);
        double took = seconds_now() - start;
        spent += took;
        *pace = (double)count / took;
    }
    workload->check(traffic);
    return spent;
}

struct timing time_messages(struct traffic *traffic, struct probe *probe, double seconds) {
    double pace = 0;
    /* First contact may take longer than the whole warm-up, so it gets a phase of its own. */
    run_phase(traffic, 1e-9, &pace);
    run_phase(traffic, seconds * warm_up_share, &pace);
    uint64_t before = traffic->messages;
    struct timing timing = {.probe_before = probe_take(probe, traffic->pair)};
    double spent = run_phase(traffic, seconds, &pace);
    timing.probe_after = probe_take(probe, traffic->pair);
    timing.seconds_per_message = spent / (double)(traffic->messages - before);
    return timing;
}
