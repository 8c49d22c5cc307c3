// Firewalls on both hosts that refuse traffic for a moment in mid-stream, as while their rules are reloaded.
#include "../harness/scenario.h"

#define UDP "meta l4proto udp"

static struct refusal {
    void (*filter)(const char *match, const char *action);
    const char *match, *action;
    double seconds;
    bool has_no_icmp_limit;
} refusal;

static void refuse_for_a_while(void) {
    // By then each side has learnt all that it will about the other's host.
    sleep_for(1.5);
    for (int host = 0; host < 2; host++)
        ON_HOST (host)
            refusal.filter(refusal.match, refusal.action);
    sleep_for(refusal.seconds);
    size_t refused = 0;
    for (int host = 0; host < 2; host++)
        ON_HOST (host) {
            refused += filtered_packets();
            remove_filters();
        }
    CHECK(refused > 0);

    for (int host = 0; host < 2; host++)
        ON_HOST (host) {
            // So slow a link would be paced a datagram at a time.
            configure_host("tc qdisc delete dev eth0 root");
            count_departures("bursts", SEGMENTED_BURSTS);
        }
    await_streamed(16 * MIB);
    for (int host = 0; host < 2; host++)
        ON_HOST (host)
            CHECK(departures_of("bursts").packets > 0);
}

static void stream_through(struct refusal chosen) {
    refusal = chosen;
    limit_rate("eth0", 200);
    if (refusal.has_no_icmp_limit)
        configure_host("echo 0 > /proc/sys/net/ipv4/icmp_ratelimit");
    STREAM(TWO_WAY, .events = refuse_for_a_while);
}

SCENARIO(a_short_rejection, ON_TWO_HOSTS) {
    stream_through((struct refusal){filter_arrivals, UDP, "reject", .seconds = 0.05});
}

SCENARIO(a_short_rejection_without_an_icmp_limit, ON_TWO_HOSTS) {
    stream_through(
        (struct refusal){filter_arrivals, UDP, "reject", .seconds = 0.05, .has_no_icmp_limit = true});
}

SCENARIO(a_long_rejection, ON_TWO_HOSTS) {
    stream_through((struct refusal){filter_arrivals, UDP, "reject", .seconds = 1.5});
}

SCENARIO(a_long_rejection_without_an_icmp_limit, ON_TWO_HOSTS) {
    stream_through(
        (struct refusal){filter_arrivals, UDP, "reject", .seconds = 1.5, .has_no_icmp_limit = true});
}

// A TCP connection that is rejected by ICMP fails with ECONNREFUSED, just as one to a closed port does.
SCENARIO(a_long_rejection_of_tcp_too, ON_TWO_HOSTS) {
    stream_through((struct refusal){filter_arrivals, "meta l4proto { udp, tcp }", "reject", .seconds = 1.5,
                                    .has_no_icmp_limit = true});
}

SCENARIO(departures_are_dropped, ON_TWO_HOSTS) {
    stream_through((struct refusal){filter_departures, UDP, "drop", .seconds = 1.5});
}

SCENARIO(departures_are_rejected, ON_TWO_HOSTS) {
    stream_through((struct refusal){filter_departures, UDP, "reject", .seconds = 1.5});
}
