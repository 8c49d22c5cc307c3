// The profiles, the topology, and the faults of a whole device.
#include <stdio.h>

#include "rig.h"

RULE(each_profile_has_its_name_and_its_inline_limit) {
    const struct standin_adapter adapters[] = {{.profile = "roce"},    {.profile = "irdma"},
                                               {.profile = "bnxt_re"}, {.profile = "hfi1"},
                                               {.profile = "mlx5"},    {.profile = "efa"}};
    const char *names[] = {"mlx5_0", "irdma0", "bnxt_re0", "hfi1_0", "mlx5_1"};
    const int limits[] = {828, 101, 96, 0, 828};
    standin_set_adapters(0, adapters, COUNT(adapters));
    for (int i = 0; i < (int)COUNT(names); i++) {
        a = open_end(i, (struct options){.type = IBV_QPT_UD, .max_inline = limits[i]});
        OK(strcmp(ibv_get_device_name(a.context->device), names[i]));
        a.options.max_inline++;
        CHECK(!create_qp(&a) && errno == EINVAL);
    }
    const struct ibv_device *efa = ibv_get_device_list(NULL)[5];
    CHECK(efa->node_type == IBV_NODE_UNSPECIFIED && efa->transport_type == IBV_TRANSPORT_UNSPECIFIED);
    OK(strcmp(efa->name, "efa_0"));
}

static int restart_after_a_failed_datagram(void) {
    standin_set(DEVICE(0), STANDIN_FAILING_DATAGRAMS, 1);
    CHECK_EQ(run(&a, request(&a, IBV_WR_SEND, 8)), IBV_WC_LOC_QP_OP_ERR);
    OK(post(&a, request(&a, IBV_WR_SEND, 8)));
    OK(move_to(a.qp, IBV_QPS_RESET, (struct ibv_qp_attr){0}, 0));
    CHECK(has_no_completion(&a));
    return initialise(&a);
}

RULE(mlx5_returns_from_a_reset) {
    OPEN_UD();
    OK(restart_after_a_failed_datagram());
    OK(move_to(a.qp, IBV_QPS_RESET, (struct ibv_qp_attr){0}, 0));
    connect_to(&a, &b);
    OK(post_receive(&b, 100));
    CHECK(datagram_arrives());
}

RULE(irdma_has_no_return_from_a_reset_and_no_srq) {
    use_profile("irdma");
    OPEN_UD();
    CHECK_EQ(restart_after_a_failed_datagram(), EINVAL);
    CHECK(!ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){.attr = {1, 1, 0}}) && errno == EOPNOTSUPP);
}

static bool has_line(const char *file, const char *expected) {
    char path[512], line[64] = "";
    snprintf(path, sizeof path, "%s/%s", a.context->device->ibdev_path, file);
    FILE *stream = fopen(path, "re");
    CHECK(stream && fgets(line, sizeof line, stream) && fclose(stream) == 0);
    return strcmp(line, expected) == 0;
}

RULE(sysfs_describes_the_adapter) {
    standin_set_adapters(
        0, &(struct standin_adapter){"roce", .numa_node = 3, .gigabits = 100, .traffic_class = 106}, 1);
    a.context = open_adapter(0);
    CHECK(has_line("ports/1/rate", "100 Gb/sec (4X EDR)\n") && has_line("device/numa_node", "3\n"));
    CHECK(has_line("tc/1/traffic_class", "Global tclass=106\n"));
}

RULE(separate_fabrics_share_lids_and_no_packets) {
    standin_set_adapters(0, (struct standin_adapter[]){{.fabric = 0}, {.fabric = 1}}, 2);
    CHECK_EQ(standin_describe(DEVICE(0)).lid, standin_describe(DEVICE(1)).lid);
    OPEN_UD();
    OK(post_receive(&b, 100));
    CHECK(!datagram_arrives());
}

static int error_of_routing(int to) {
    struct ibv_ah_attr route = route_between(a.adapter, to);
    return ibv_create_ah(a.pd, &route) ? 0 : errno;
}

RULE(another_subnet_needs_a_router) {
    const struct standin_adapter adapters[] = {{"roce", .subnet = 1, .has_router = true},
                                               {"roce", .subnet = 2, .has_router = true},
                                               {"roce", .subnet = 3},
                                               {"roce", .subnet = 3, .fabric = 1}};
    standin_set_adapters(0, adapters, COUNT(adapters));
    OPEN_UD();
    OK(post_receive(&b, 100));
    CHECK(datagram_arrives());
    a = open_end(2, a.options);
    CHECK_EQ(error_of_routing(0), ENETUNREACH);
    CHECK_EQ(error_of_routing(3), ETIMEDOUT);
}

RULE(routes_can_be_slow_or_fail) {
    use_profile("roce");
    OPEN_UD();
    standin_set(DEVICE(0), STANDIN_ROUTE_DELAY, 50);
    double start = now();
    CHECK(error_of_routing(1) == 0 && now() - start > 0.05);
    standin_set(DEVICE(0), STANDIN_ROUTES_FAIL, true);
    CHECK_EQ(error_of_routing(1), ETIMEDOUT);
}

RULE(a_dead_device_flushes_fails_and_can_come_back) {
    OPEN_RC();
    OK(post_receive(&b, 8));
    standin_set(DEVICE(1), STANDIN_DEAD, true);
    CHECK_EQ(await_event(&b), IBV_EVENT_DEVICE_FATAL);
    CHECK_EQ(await_completion(&b).status, IBV_WC_WR_FLUSH_ERR);
    CHECK_EQ(run(&b, request(&b, IBV_WR_SEND, 8)), IBV_WC_WR_FLUSH_ERR);
    CHECK_EQ(run(&a, request(&a, IBV_WR_RDMA_WRITE, 8)), IBV_WC_RETRY_EXC_ERR);
    CHECK(!open_adapter(1));
    standin_set(DEVICE(1), STANDIN_DEAD, false);
    CHECK(!create_qp(&b) && !ibv_reg_mr(b.pd, b.bytes, 8, 0) && errno == EIO);
    OK(ibv_destroy_qp(b.qp) | ibv_dereg_mr(b.mr));
    OPEN_RC();
    OK(run(&a, request(&a, IBV_WR_RDMA_WRITE, 8)));
}

RULE(a_poll_can_fail) {
    OPEN_UD();
    standin_set(DEVICE(0), STANDIN_POLLS_FAIL, true);
    CHECK_EQ(ibv_poll_cq(a.cq, 1, &(struct ibv_wc){0}), -1);
    standin_set(DEVICE(0), STANDIN_POLLS_FAIL, false);
    OK(run(&a, request(&a, IBV_WR_SEND, 8)));
}

RULE(every_event_can_be_raised) {
    for (enum ibv_event_type event = IBV_EVENT_CQ_ERR; event <= IBV_EVENT_GID_CHANGE; event++) {
        OPEN_RC(.has_srq = true);
        standin_raise(DEVICE(0), event, IBV_QPT_RC);
        CHECK_EQ(await_event(&a), event);
        bool is_fatal = event <= IBV_EVENT_QP_ACCESS_ERR || event == IBV_EVENT_SRQ_ERR;
        CHECK_EQ(state_of(&a), is_fatal ? IBV_QPS_ERR : IBV_QPS_RTS);
    }
}
