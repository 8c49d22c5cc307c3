// Which ports the ranks take, how they find each other, and what they ask of the fabric.
#include "../harness/scenario.h"

enum { NEAR_ADAPTERS = 4 };

// Each rank talks to all those of the other host, and one side begins.
static void talk_across(void) {
    struct node *node = JOIN();
    int half = ranks / 2;
    for (int turn = 0; turn < half; turn++) {
        int other = rank < half ? half + (rank + turn) % half : (rank - turn) % half;
        RUN(node, rank < half ? SEND : RECEIVE, .peer = other, .size = MIB);
        converse(node, other);
    }
    CHECK_EQ(counters_of(node, FI_RSFAB_PATH_VERBS).sent_messages, half * (PROTOCOLS + (rank < half)));
    node_leave(node);
}

// Eight are for computing, each in a subnet of its own, and two slower ones for storage.
static void give_ten_adapters(bool is_routed) {
    struct standin_adapter adapters[STANDIN_ADAPTERS];
    int near = stay_on_numa_node();
    for (int i = 0; i < STANDIN_ADAPTERS; i++)
        adapters[i] = (struct standin_adapter){.numa_node = i < NEAR_ADAPTERS || i >= 8 ? near : 99,
                                               .gigabits = i < 8 ? 200 : 100,
                                               .subnet = 1 + i,
                                               .has_router = is_routed};
    standin_set_adapters(STANDIN_EVERY, adapters, STANDIN_ADAPTERS);
}

static void give_ten_routed_adapters(void) {
    give_ten_adapters(true);
}

static void give_ten_adapters_without_routers(void) {
    give_ten_adapters(false);
}

static void check_spread(void) {
    talk_across();
    struct standin_counts own = standin_counts(rank, rank % NEAR_ADAPTERS);
    CHECK(own.ud_bytes + own.read_bytes >= LARGE / 2);
    for (int adapter = NEAR_ADAPTERS; adapter < STANDIN_ADAPTERS; adapter++)
        CHECK_EQ(standin_counts(rank, adapter).read_bytes, 0);
}

#define ON_FULL_HOSTS .ranks = 2 * NEAR_ADAPTERS, .ranks_per_host = NEAR_ADAPTERS, .placement = STANDIN

SCENARIO(ranks_spread_over_the_near_subnets, ON_FULL_HOSTS, .profiles = "roce",
         .prepare = give_ten_routed_adapters) {
    check_spread();
}

SCENARIO(subnets_without_routers_are_reached_by_spares, ON_FULL_HOSTS, .profiles = "roce",
         .prepare = give_ten_adapters_without_routers) {
    check_spread();
}

static void give_two_fabrics_that_look_alike(void) {
    ADAPTERS({.fabric = 0}, {.fabric = 1});
}

#define ON_TWO_FABRICS                                                                                       \
    .ranks = 4, .ranks_per_host = 2, .placement = STANDIN, .profiles = "mlx5",                               \
    .prepare = give_two_fabrics_that_look_alike

SCENARIO(two_fabrics_that_look_alike, ON_TWO_FABRICS) {
    talk_across();
}

SCENARIO(two_fabrics_and_one_rail_each, ON_TWO_FABRICS, .setting = "FI_RSFAB_RAILS=1") {
    talk_across();
}

SCENARIO(two_fabrics_and_neither_a_second_rail_nor_udp, ON_TWO_FABRICS, .setting = "FI_RSFAB_PATHS=verbs") {
    OK(setenv("FI_RSFAB_RAILS", "1", true));
    talk_across();
}

static void cross_two_fabrics(void) {
    standin_set_adapters(0, (struct standin_adapter[]){{.fabric = 0}, {.fabric = 1}}, 2);
    standin_set_adapters(1, (struct standin_adapter[]){{.fabric = 1}, {.fabric = 0}}, 2);
}

// A host has the same LID on both, and its adapters hand out the same numbers for queue pairs. So a hello
// for one rail could be answered by the other.
SCENARIO(two_rails_never_have_one_address, ON_STANDIN, .profiles = "mlx5", .prepare = cross_two_fabrics) {
    talk_across();
    CHECK(rank == 0 || TOTAL(1, read_bytes) >= MIB);
}

static void demand_gids_of_one_host(void) {
    standin_set_adapters(1, &(struct standin_adapter){.needs_grh = true}, 1);
}

SCENARIO(a_port_that_needs_gids, ON_STANDIN, .profiles = "mlx5", .prepare = demand_gids_of_one_host) {
    struct node *node = JOIN();
    await_carriers(node, FIRST_RAIL);
    node_leave(node);
}

// The kernel gives up on a neighbour after a second.
static void lose_arp_answers(struct node *node, double seconds) {
    struct transfer *transfer;
    standin_set(device_of(rank, 0), STANDIN_ROUTE_DELAY, 1000);
    standin_set(device_of(rank, 0), STANDIN_ROUTES_FAIL, true);
    barrier(node);
    transfer = POST(node, rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .size = SMALL);
    progress_for(node, seconds);
    standin_set(device_of(rank, 0), STANDIN_ROUTE_DELAY, 0);
    standin_set(device_of(rank, 0), STANDIN_ROUTES_FAIL, false);
    finish(node, transfer);
}

SCENARIO(lost_arp_answers_put_no_host_on_udp_for_good, ON_STANDIN, .profiles = "roce", .path = "udp,verbs",
         .may_warn = NEVER_REACHED) {
    struct node *node = JOIN();
    lose_arp_answers(node, 4);
    await_carriers(node, FIRST_RAIL);
    node_leave(node);
}

#define IGNORE_ARP(level) "echo " #level " >/proc/sys/net/ipv4/conf/veth1/arp_ignore"

static void ignore_arp(void) {
    configure_link(IGNORE_ARP(8) "; ip neighbour flush all");
}

SCENARIO(a_late_arp_answer_on_soft_roce, ON_VERBS, .prepare = ignore_arp, .path = "any",
         .may_warn = NEVER_REACHED) {
    struct node *node = JOIN();
    struct transfer *transfer = POST(node, rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .size = SMALL);
    progress_for(node, 1.5);
    if (rank == 0)
        configure_link(IGNORE_ARP(0));
    finish(node, transfer);
    await_carriers(node, FIRST_RAIL);
    node_leave(node);
}

static void check_traffic_class(size_t expected) {
    meet_and_converse((struct options){0});
    CHECK_EQ(TOTAL(rank, traffic_class), expected);
}

SCENARIO(roce_takes_the_usual_lossless_class, ON_STANDIN, .profiles = "roce") {
    check_traffic_class(106);
}

static void set_a_global_class(void) {
    ADAPTERS({.traffic_class = 162});
}

SCENARIO(roce_takes_the_ports_global_class, ON_STANDIN, .profiles = "roce", .prepare = set_a_global_class) {
    check_traffic_class(162);
}

SCENARIO(the_setting_beats_the_global_class, ON_STANDIN, .profiles = "roce", .prepare = set_a_global_class,
         .setting = "FI_RSFAB_TRAFFIC_CLASS=0") {
    check_traffic_class(0);
}

static void start_as_a_launcher_would(void) {
    OK(unsetenv("FI_RSFAB_DEVICE"));
    OK(setenv("PMI_RANK", rank == 0 ? "0" : "1", true));
}

SCENARIO(efa_is_named_once_with_its_provider, ON_STANDIN, .profiles = "efa",
         .place = start_as_a_launcher_would, .path = "udp",
         .warns = "^rsfab: efa_0 is an EFA adapter.*by UDP.*FI_PROVIDER=efa") {
    meet_and_converse((struct options){0});
    meet_and_converse((struct options){0});
}

SCENARIO(omni_path_is_named_once_with_its_providers, ON_STANDIN, .profiles = "hfi1",
         .place = start_as_a_launcher_would,
         .warns = "^rsfab: hfi1_0:1 is an Omni-Path port.*FI_PROVIDER=opx") {
    meet_and_converse((struct options){0});
}
