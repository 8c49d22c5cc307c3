#include "traffic.h"

#include "payload.h"
#include "support.h"

enum { CACHE_LINE = 64 };

/* The step is coprime with the count, so every size has its turn, with long and short ones interleaved. */
enum { MIXED_SIZES = 16, MIXED_STEP = 7 };

enum tag_kind { TAG_DATA, TAG_SIGNAL, TAG_PARKED_RECEIVE, TAG_PARKED_MESSAGE };

/* A provider that takes no entry for this long has run out of room. */
static const double parking_timeout_seconds = 0.5;

/* From its low end, a tag holds the ignorable byte, a sequence number and the kind. */
static uint64_t make_tag(enum tag_kind kind, uint32_t sequence) {
    return (uint64_t)kind << TAG_KIND_SHIFT | (uint64_t)sequence << 8;
}

static size_t stride_for(const struct options *options) {
    return options->size ? (options->size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE : CACHE_LINE;
}

struct traffic traffic_create(struct backend *backend, const struct pair *pair, const struct plan *plan) {
    size_t most = 0;
    for (const struct options *each = plan->measurements; each < plan->measurements + plan->count; each++) {
        size_t slots = each->operation == ALLTOALL ? pair->members : each->window;
        slots += each->measurement == FIRST_USE ? FRESH_BUFFERS : 0;
        size_t bytes = 2 * slots * stride_for(each);
        most = bytes > most ? bytes : most;
    }
    return (struct traffic){.backend = backend, .pair = pair, .memory = allocate(most), .memory_bytes = most};
}

/* The generation is not reset, so that what an earlier measurement left in a buffer passes no check. */
void traffic_adapt(struct traffic *traffic, const struct options *options) {
    traffic->options = options;
    traffic->stride = stride_for(options);
    traffic->size = options->size;
    traffic->sender = options->operation == READ ? FOLLOWER : LEADER;
    traffic->size_step = options->measurement == MIXED ? MIXED_STEP : 0;
    traffic->messages = 0;
    backend_adapt(traffic->backend, options);
}

static bool is_round_trip(const struct traffic *traffic) {
    return traffic->options->operation == ROUND_TRIP;
}

static bool goes_both_ways(const struct traffic *traffic) {
    return is_round_trip(traffic) || traffic->options->both_ways;
}

static bool sends(const struct traffic *traffic) {
    return goes_both_ways(traffic) || traffic->pair->rank == traffic->sender;
}

static bool receives(const struct traffic *traffic) {
    return goes_both_ways(traffic) || traffic->pair->rank != traffic->sender;
}

static size_t size_of(const struct traffic *traffic, size_t slot) {
    return traffic->size >> (slot * traffic->size_step % MIXED_SIZES);
}

uint64_t traffic_messages_per_window(const struct traffic *traffic) {
    return (goes_both_ways(traffic) ? 2 : 1) * traffic->options->window;
}

double traffic_mean_size(const struct traffic *traffic) {
    size_t bytes = 0;
    for (size_t slot = 0; slot < traffic->options->window; slot++)
        bytes += size_of(traffic, slot);
    return (double)bytes / (double)traffic->options->window;
}

char *traffic_outgoing(const struct traffic *traffic, size_t slot) {
    return traffic->memory + slot * traffic->stride;
}

char *traffic_incoming(const struct traffic *traffic, size_t slot) {
    return traffic_outgoing(traffic, traffic->options->window + slot);
}

static uint64_t seed(const struct traffic *traffic, size_t slot, bool from_leader) {
    return (traffic->generation * MAX_WINDOW + slot) * 2 + from_leader;
}

static void write_slot(const struct traffic *traffic, size_t slot) {
    payload_write(traffic_outgoing(traffic, slot), size_of(traffic, slot),
                  seed(traffic, slot, traffic->pair->rank == LEADER));
}

void traffic_renew(struct traffic *traffic) {
    if (traffic->options->unchecked)
        return;
    traffic->generation++;
    for (size_t slot = 0; sends(traffic) && slot < traffic->options->window; slot++)
        write_slot(traffic, slot);
}

void traffic_check(const struct traffic *traffic) {
    if (traffic->options->unchecked)
        return;
    bool from_leader = traffic->pair->rank != LEADER;
    for (size_t slot = 0; receives(traffic) && slot < traffic->options->window; slot++)
        payload_check(traffic_incoming(traffic, slot), size_of(traffic, slot),
                      seed(traffic, slot, from_leader));
}

/* Matching gives each message a new tag, so that a hash table is not measured on one hot bucket. */
static uint32_t tag_step(const struct traffic *traffic) {
    return traffic->options->measurement == MATCHING;
}

static inline void send_window(struct traffic *traffic) {
    struct backend *backend = traffic->backend;
    const size_t window = traffic->options->window;
    const bool touch = traffic->options->touch;
    const uint32_t step = tag_step(traffic);
    for (size_t slot = 0; slot < window; slot++, traffic->tag_sequence += step) {
        if (touch)
            write_slot(traffic, slot);
        backend_send(backend, traffic_outgoing(traffic, slot), size_of(traffic, slot),
                     make_tag(TAG_DATA, traffic->tag_sequence));
    }
}

static inline void post_window(struct traffic *traffic) {
    struct backend *backend = traffic->backend;
    const size_t window = traffic->options->window;
    const uint32_t step = tag_step(traffic);
    for (size_t slot = 0; slot < window; slot++, traffic->tag_sequence += step)
        backend_receive(backend, traffic_incoming(traffic, slot), size_of(traffic, slot),
                        make_tag(TAG_DATA, traffic->tag_sequence));
}

static inline void await_window(const struct traffic *traffic) {
    backend_wait(traffic->backend);
    if (traffic->options->touch)
        traffic_check(traffic);
}

static inline void receive_window(struct traffic *traffic) {
    post_window(traffic);
    await_window(traffic);
}

void traffic_send_signal(const struct traffic *traffic) {
    backend_send(traffic->backend, traffic->memory, 0, make_tag(TAG_SIGNAL, 0));
}

void traffic_await_signal(const struct traffic *traffic) {
    backend_receive(traffic->backend, traffic->memory, 0, make_tag(TAG_SIGNAL, 0));
    backend_wait(traffic->backend);
}

/* As with MPI_Send then MPI_Recv, a receive is posted while the message just sent is on its way. */
static inline void ping(struct traffic *traffic) {
    send_window(traffic);
    receive_window(traffic);
}

static inline void pong(struct traffic *traffic) {
    receive_window(traffic);
    send_window(traffic);
    backend_wait(traffic->backend);
}

/* Under --unexpected a signal follows the window. Sends are ordered, so by the time it has been
 * received the whole window is in the unexpected queue. */
static inline void produce(struct traffic *traffic) {
    send_window(traffic);
    if (traffic->options->unexpected)
        traffic_send_signal(traffic);
    traffic_await_signal(traffic);
}

static inline void consume(struct traffic *traffic) {
    if (traffic->options->unexpected)
        traffic_await_signal(traffic);
    receive_window(traffic);
    traffic_send_signal(traffic);
}

/* Each side's window also tells the other that the one before has arrived. */
static inline void swap(struct traffic *traffic) {
    post_window(traffic);
    send_window(traffic);
    await_window(traffic);
}

static inline void repeat(struct traffic *traffic, uint64_t count, void (*step)(struct traffic *)) {
    const bool touch = traffic->options->touch;
    for (; count > 0; count--) {
        traffic->generation += touch;
        step(traffic);
    }
}

/* This is flattened, so that the only calls left in a loop are the provider's. */
__attribute__((flatten)) void traffic_run(struct traffic *traffic, uint64_t count) {
    bool first = traffic->pair->rank == traffic->sender;
    if (is_round_trip(traffic) && first)
        repeat(traffic, count, ping);
    else if (is_round_trip(traffic))
        repeat(traffic, count, pong);
    else if (traffic->options->both_ways)
        repeat(traffic, count, swap);
    else if (first)
        repeat(traffic, count, produce);
    else
        repeat(traffic, count, consume);
    traffic->messages += count * traffic_messages_per_window(traffic);
}

const struct workload message_workload = {traffic_renew, traffic_run, traffic_check};

static bool park(struct backend *backend, bool (*park_one)(struct backend *, uint64_t), enum tag_kind kind,
                 size_t count) {
    for (uint32_t index = 0; index < count; index++) {
        double deadline = seconds_now() + parking_timeout_seconds;
        while (!park_one(backend, make_tag(kind, index)))
            if (seconds_now() > deadline)
                return false;
    }
    return true;
}

bool traffic_park(struct traffic *traffic) {
    size_t posted = receives(traffic) ? traffic->options->posted : 0;
    size_t unexpected = sends(traffic) ? traffic->options->unexpected : 0;
    bool fitted = park(traffic->backend, backend_park_message, TAG_PARKED_MESSAGE, unexpected) &&
                  park(traffic->backend, backend_park_receive, TAG_PARKED_RECEIVE, posted);
    return pair_exchange_number(traffic->pair, fitted) != 0 && fitted;
}

void traffic_unpark(const struct traffic *traffic) {
    for (uint32_t index = 0; receives(traffic) && index < traffic->options->unexpected; index++) {
        backend_receive(traffic->backend, traffic->memory, 0, make_tag(TAG_PARKED_MESSAGE, index));
        backend_wait(traffic->backend);
    }
}
