// Hosts whose first interface has 1 Gbit/s, and whose eth0 has 10. Each really carries a twentieth of that.
#include "../harness/scenario.h"

// The slow link may help out, but in proportion.
static const double MOST = 0.75;

static void add_slow_link(void) {
    add_second_link_of_speed("eno1", 1000);
    limit_rate(CABLE, 50);
    limit_rate("eth0", 500);
}

static void check_fast_link_carries_most(void) {
    double share = share_of("eth0", CABLE, 32 * MIB);
    note("it has carried %.0f%%", 100 * share);
    CHECK(share >= MOST);
}

SCENARIO(the_fast_one_is_taken, ON_TWO_HOSTS) {
    add_slow_link();
    STREAM(TWO_WAY, .events = check_fast_link_carries_most);
}

static void await_fast_link(void) {
    await_share("eth0", CABLE, MOST);
}

SCENARIO(the_fast_one_is_taken_though_its_first_packets_are_lost, ON_TWO_HOSTS) {
    add_slow_link();
    filter_arrivals("meta l4proto udp numgen inc mod 1000000000 < 3", "drop");
    STREAM(TWO_WAY, .events = await_fast_link);
}

static void mend_fast_link(void) {
    await_streamed(4 * MIB);
    for (int host = 0; host < 2; host++)
        ON_HOST (host)
            remove_filters();
    await_fast_link();
}

SCENARIO(the_fast_one_is_taken_once_it_works, ON_TWO_HOSTS) {
    add_slow_link();
    filter_arrivals("", "drop");
    STREAM(TWO_WAY, .events = mend_fast_link);
}

static void check_slow_link_carries_most(void) {
    CHECK(share_of(CABLE, "eth0", 4 * MIB) >= MOST);
}

SCENARIO(the_slow_one_is_taken_if_the_fast_one_is_a_dead_end, ON_TWO_HOSTS) {
    add_slow_link();
    filter_arrivals("", "drop");
    STREAM(TWO_WAY, .events = check_slow_link_carries_most);
}
