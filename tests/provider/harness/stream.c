#include <pthread.h>

#include "scenario.h"

enum { WINDOW = 32, USUAL_GAP = 10, SECONDS_TO_SHIFT = 10 };
// A message with this bit in its tag is followed by one window less one of others. So the receiver learns of
// the end before it has posted a receive too many.
enum { ENDING = 1 };
static const uint64_t STREAM_TAG = 0x57e0ULL << 48;

// One rank's side of one direction.
struct flow {
    enum verb verb;
    struct transfer *window[WINDOW];
    uint64_t posted, finished, end;
    double progressed;
};

static atomic_size_t streamed;
static atomic_bool events_are_over;

static void *run_events(void *stream) {
    enter_host(0);
    ((const struct stream *)stream)->events();
    events_are_over = true;
    return NULL;
}

static size_t size_of(uint64_t number, enum direction direction) {
    const size_t sizes[] = {TINY, SMALL, MEDIUM, 100 * KIB, direction == ONE_WAY ? 200 * KIB : LARGE};
    return sizes[mix(number) % COUNT(sizes)];
}

static bool is_ending(const struct flow *flow) {
    return flow->end != UINT64_MAX;
}

static void fill_window(struct node *node, struct flow *flow, enum direction direction, bool must_end) {
    for (; flow->posted < flow->end && flow->posted < flow->finished + WINDOW; flow->posted++) {
        struct op op = {flow->verb, .peer = 1 - rank, .tag = STREAM_TAG, .seed = flow->posted,
                        .size = size_of(flow->posted, direction)};
        if (flow->verb == SEND)
            op.flags = FI_TRANSMIT_COMPLETE;
        else
            op.ignore = ENDING;
        if (must_end && !is_ending(flow)) {
            op.tag |= ENDING;
            flow->end = flow->posted + WINDOW;
        }
        flow->window[flow->posted % WINDOW] = post(node, op);
    }
}

static void finish_oldest(struct node *node, struct flow *flow) {
    struct transfer *transfer = flow->window[flow->finished % WINDOW];
    if (flow->verb == SEND) {
        streamed += transfer->op.size;
    } else if (transfer->entry.cq.tag & ENDING) {
        transfer->op.tag |= ENDING;
        flow->end = flow->finished + WINDOW;
    }
    finish(node, transfer);
    flow->finished++;
    flow->progressed = now();
}

static void drain_window(struct node *node, struct flow *flow, double longest_gap) {
    while (flow->finished < flow->posted && flow->window[flow->finished % WINDOW]->done)
        finish_oldest(node, flow);
    if (flow->finished < flow->end && now() - flow->progressed > longest_gap)
        fail("no %s has completed for %.1f s, after %" PRIu64 " that did",
             flow->verb == SEND ? "send" : "receive", longest_gap, flow->finished);
}

void run_stream(struct node *node, struct stream stream) {
    double longest_gap = stream.longest_gap > 0 ? stream.longest_gap : USUAL_GAP;
    bool is_both = stream.direction == TWO_WAY;
    barrier(node);
    struct flow out = {SEND, .end = is_both || rank == 0 ? UINT64_MAX : 0, .progressed = now()},
                in = {RECEIVE, .end = is_both || rank == 1 ? UINT64_MAX : 0, .progressed = now()};
    pthread_t thread = {0};
    events_are_over = false;
    if (rank == 0)
        OK(pthread_create(&thread, NULL, run_events, &stream));
    WHILE_WAITING (out.finished < out.end || in.finished < in.end) {
        fill_window(node, &in, stream.direction, false);
        fill_window(node, &out, stream.direction, rank == 0 ? events_are_over : is_ending(&in));
        while (collect(node))
            continue;
        drain_window(node, &in, longest_gap);
        drain_window(node, &out, longest_gap);
    }
    if (rank == 0)
        OK(pthread_join(thread, NULL));
}

void join_and_stream(struct stream stream) {
    struct node *node = JOIN();
    run_stream(node, stream);
    node_leave(node);
}

// The stream's own thread fails if this takes too long.
void await_streamed(size_t bytes) {
    for (size_t wanted = streamed + bytes; streamed < wanted;)
        sleep_for(0.002);
}

double share_of(const char *interface, const char *other, size_t bytes) {
    size_t ours = bytes_sent_on(interface), theirs = bytes_sent_on(other);
    await_streamed(bytes);
    ours = bytes_sent_on(interface) - ours;
    theirs = bytes_sent_on(other) - theirs;
    return (double)ours / (double)(ours + theirs);
}

void await_share(const char *interface, const char *other, double least) {
    double started = now();
    for (double share; !((share = share_of(interface, other, 8 * MIB)) >= least);)
        if (now() - started > SECONDS_TO_SHIFT)
            fail("%s still carries only %.0f%% of the stream", interface, 100 * share);
}
