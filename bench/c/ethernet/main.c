/* Measures a libfabric provider on networks that are slow, distant or crowded. Each figure is a line of
 * key=value fields. */
#include "../support.h"
#include "alltoall.h"
#include "ping_pong.h"
#include "port.h"
#include "streams.h"
#include "tcp_flow.h"

/* The warm-up lasts this share of the time asked for, which leaves slow start out of the figures. */
static const double warm_up_share = 0.5;
static const double quiet_share = 0.25;

static void warm_up(struct crowd *crowd) {
    crowd_await_start(crowd);
    crowd_spend(crowd, WARMING, crowd->settings.seconds * warm_up_share);
}

/* Runs the timed phase, and returns the MB/s that arrived during it. */
static double time_streams(struct crowd *crowd, const struct streams *streams) {
    const uint64_t before = streams->received_bytes;
    const double start = seconds_now();
    crowd_spend(crowd, TIMED, crowd->settings.seconds);
    return (double)(streams->received_bytes - before) * 1e-6 / (seconds_now() - start);
}

static void measure_stream(const struct settings *settings) {
    struct crowd *crowd = crowd_create(settings, 2);
    const struct streams *streams = streams_start(crowd, 1);
    warm_up(crowd);
    const double goodput = time_streams(crowd, streams);
    crowd_end(crowd);
    crowd_report(crowd, "goodput", goodput, "MB/s");
}

static void measure_incast(const struct settings *settings) {
    const size_t senders = settings->hosts - 2;
    /* Without a limited port, this fails before any time is spent. */
    port_read();
    struct crowd *crowd = crowd_create(settings, senders + 3);
    const struct streams *streams = streams_start(crowd, senders);
    struct ping_pong *ping_pong = ping_pong_start(crowd);
    crowd_await_start(crowd);
    crowd_spend(crowd, QUIET, settings->seconds * quiet_share);
    warm_up(crowd);
    const struct port_counts before = port_read();
    const double goodput = time_streams(crowd, streams);
    const struct port_counts after = port_read();
    crowd_end(crowd);

    const double dropped = after.dropped - before.dropped;
    const struct round_trips quiet = ping_pong_summary(ping_pong, QUIET);
    const struct round_trips loaded = ping_pong_summary(ping_pong, TIMED);
    crowd_report(crowd, "goodput", goodput, "MB/s");
    crowd_report(crowd, "dropped", 100 * dropped / (dropped + after.sent - before.sent), "%");
    crowd_report(crowd, "mean", loaded.mean * 1e6, "us");
    crowd_report(crowd, "p99", loaded.percentile_99 * 1e6, "us");
    crowd_report(crowd, "quiet-mean", quiet.mean * 1e6, "us");
    crowd_report(crowd, "quiet-p99", quiet.percentile_99 * 1e6, "us");
}

static void measure_sharing(const struct settings *settings) {
    struct crowd *crowd = crowd_create(settings, 2);
    const struct streams *streams = streams_start(crowd, 1);
    const struct tcp_flow *flow = tcp_flow_start(crowd);
    warm_up(crowd);
    const uint64_t before = flow->received_bytes;
    const double start = seconds_now();
    const double ours = time_streams(crowd, streams);
    const double theirs = (double)(flow->received_bytes - before) * 1e-6 / (seconds_now() - start);
    crowd_end(crowd);
    crowd_report(crowd, "share", 100 * ours / (ours + theirs), "%");
    crowd_report(crowd, "total", ours + theirs, "MB/s");
}

static void measure_alltoall(const struct settings *settings) {
    struct crowd *crowd = crowd_create(settings, settings->hosts * settings->ranks_per_host);
    const struct alltoall *alltoall = alltoall_start(crowd);
    warm_up(crowd);
    crowd_spend(crowd, TIMED, settings->seconds);
    crowd_end(crowd);
    crowd_report(crowd, "round", alltoall->seconds * 1e6 / (double)alltoall->timed_rounds, "us");
}

int main(int argc, char **argv) {
    static void (*const measure[])(const struct settings *) = {[SCENE_STREAM] = measure_stream,
                                                               [SCENE_INCAST] = measure_incast,
                                                               [SCENE_SHARING] = measure_sharing,
                                                               [SCENE_ALLTOALL] = measure_alltoall};
    const struct settings settings = settings_parse(argc, argv);
    measure[settings.scene](&settings);
    return 0;
}
