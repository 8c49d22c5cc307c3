#include "probe.h"

#include "support.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <stdint.h>

/* Taking the median leaves out a batch that was interrupted, or whose line lies in an unusually distant
 * cache. */
enum { BATCHES = 9, HOPS = 400, LINE_PAIR = 128 };

struct line {
    alignas(LINE_PAIR) _Atomic uint64_t hops;
};

struct probe {
    /* Each batch has a line for each rank to write. */
    struct line (*lines)[2];
    uint64_t hops;
};

struct probe *probe_create(const struct pair *pair) {
    struct probe *probe = allocate(sizeof *probe);
    probe->lines = pair_share(pair, BATCHES * sizeof *probe->lines);
    return probe;
}

static double time_batch(struct line lines[2], uint64_t first, enum rank rank) {
    double start = seconds_now();
    for (uint64_t hop = first; hop < first + HOPS; hop++) {
        enum rank writer = hop % 2 ? FOLLOWER : LEADER;
        if (writer == rank)
            atomic_store_explicit(&lines[writer].hops, hop + 1, memory_order_release);
        else
            while (atomic_load_explicit(&lines[writer].hops, memory_order_acquire) <= hop) {
            }
    }
    return (seconds_now() - start) / HOPS;
}

double probe_take(struct probe *probe, const struct pair *pair) {
    if (pair->members > 2)
        return 0;
    double times[BATCHES];
    pair_barrier(pair);
    for (int batch = 0; batch < BATCHES; batch++, probe->hops += HOPS)
        times[batch] = time_batch(probe->lines[batch], probe->hops, pair->rank);
    return median(times, BATCHES);
}
