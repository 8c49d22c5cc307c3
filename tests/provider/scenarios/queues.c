// Queues that overflow or mark packets. None of this is a fault to warn of.
#include "../harness/scenario.h"

static void stream_some(void) {
    await_streamed(16 * MIB);
}

// The queue takes a burst that is longer than the bucket packet by packet, and any other whole or not at all.
static void add_short_queue(const char *interface, int bucket_kib) {
    configure_host("tc qdisc add dev %s root tbf rate 200mbit burst %dkb limit 30kb", interface, bucket_kib);
}

// The sender is told of a loss there, by ENOBUFS.
SCENARIO(a_short_one_at_the_sender, ON_TWO_HOSTS) {
    add_short_queue("eth0", 16);
    STREAM(TWO_WAY, .events = stream_some);
}

SCENARIO(a_short_one_that_refuses_whole_bursts, ON_TWO_HOSTS) {
    add_short_queue("eth0", 128);
    STREAM(TWO_WAY, .events = stream_some);
}

SCENARIO(a_short_one_at_a_router, WITH_A_THIRD_HOST) {
    add_router(IPV4, 1500);
    ON_HOST (ROUTER)
        add_short_queue(rank == 0 ? "side0" : "side1", 16);
    STREAM(TWO_WAY, .events = stream_some);
}

#define LONG_DATAGRAMS "meta l4proto udp meta length > 1000"

static void check_data_leaves_with(const char *marked) {
    count_departures("whole", LONG_DATAGRAMS);
    count_departures("marked", marked);
    meet_and_converse((struct options){0});
    size_t all = departures_of("whole").bytes, capable = departures_of("marked").bytes;
    note("%zu of %zu bytes were marked", capable, all);
    CHECK(all >= LARGE && capable >= all - all / 10);
}

SCENARIO(data_is_capable_of_ecn, ON_TWO_HOSTS) {
    check_data_leaves_with(LONG_DATAGRAMS " ip ecn ect0");
}

SCENARIO(data_is_capable_of_ecn_over_ipv6, ON_TWO_HOSTS) {
    use_only_ipv6();
    check_data_leaves_with(LONG_DATAGRAMS " ip6 ecn ect0");
}

static void stream_a_little(void) {
    await_streamed(4 * MIB);
}

static void stream_with_arrivals_rewritten(const char *action) {
    filter_arrivals("ip protocol udp", action);
    STREAM(TWO_WAY, .events = stream_a_little);
    CHECK(filtered_packets() > 0);
}

SCENARIO(every_packet_is_marked_as_congested, ON_TWO_HOSTS) {
    stream_with_arrivals_rewritten("ip ecn set ce");
}

SCENARIO(every_mark_is_wiped, ON_TWO_HOSTS) {
    stream_with_arrivals_rewritten("ip ecn set not-ect");
}
