// What an adapter or a subnet manager can do to a port that stays usable. No other path is allowed, so each
// must be mended on verbs itself.
#include "../harness/scenario.h"

#define ONLY_VERBS .setting = "FI_RSFAB_PATHS=verbs"

static enum standin_condition condition;
static enum standin_change change;
static enum ibv_event_type event;
static enum ibv_qp_type queue_type;

static void set_condition(void) {
    standin_set(device_of(0, 0), condition, 1);
}

static void make_change(void) {
    standin_change(device_of(0, 0), change);
}

static void raise_event(void) {
    standin_raise(device_of(0, 0), event, queue_type);
}

static void outlast(void (*strike)(void)) {
    struct node *node = JOIN();
    await_carriers(node, FIRST_RAIL);
    exchange_round(node, strike);
    // The event is read at the next service, which may come after the round.
    progress_for(node, 0.25);
    exchange_round(node, NULL);
    await_carriers(node, FIRST_RAIL);
    node_leave(node);
}

// An Intel queue pair cannot be restarted, and is replaced by one with another number.
SCENARIO(a_failed_datagram, ON_STANDIN, .profiles = "mlx5,irdma", ONLY_VERBS, .may_warn = ROUTE_LOST) {
    condition = STANDIN_FAILING_DATAGRAMS;
    struct node *node = JOIN();
    RUN(node, rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .size = TINY);
    exchange_round(node, set_condition);
    await_carriers(node, FIRST_RAIL);
    node_leave(node);
}

static void fail_polls_for_a_moment(void) {
    standin_set(device_of(0, 0), STANDIN_POLLS_FAIL, true);
    sleep_for(0.4);
    standin_set(device_of(0, 0), STANDIN_POLLS_FAIL, false);
}

SCENARIO(a_failed_poll, ON_STANDIN, ONLY_VERBS, .warns = PORT_FAILED, .may_warn = ROUTE_LOST) {
    outlast(fail_polls_for_a_moment);
}

SCENARIO(a_new_lid, ON_STANDIN, .profiles = "mlx5", ONLY_VERBS, .may_warn = ROUTE_LOST) {
    change = STANDIN_NEW_LID;
    outlast(make_change);
}

SCENARIO(a_partition_at_another_index, ON_STANDIN, .profiles = "mlx5", ONLY_VERBS) {
    change = STANDIN_SWAP_PKEYS;
    outlast(make_change);
}

SCENARIO(a_gid_at_another_index, ON_STANDIN, .profiles = "roce,irdma", ONLY_VERBS, .may_warn = ROUTE_LOST) {
    change = STANDIN_MOVE_GID;
    outlast(make_change);
}

// The stand-in fails the run if a handle is destroyed while a send names it.
SCENARIO(a_further_gid_keeps_the_address_handles, ON_STANDIN, .profiles = "bnxt_re", ONLY_VERBS) {
    change = STANDIN_ADD_GID;
    outlast(make_change);
    CHECK_EQ(TOTAL(rank, address_handles), 1);
}

static void outlast_events(const enum ibv_event_type *events, size_t count) {
    struct node *node = JOIN();
    for (size_t i = 0; i < 2 * count; i++) {
        event = events[i / 2];
        queue_type = i % 2 ? IBV_QPT_RC : IBV_QPT_UD;
        await_carriers(node, FIRST_RAIL);
        note("event %d on queue pairs of type %d", event, queue_type);
        exchange_round(node, raise_event);
    }
    progress_for(node, 0.25);
    await_carriers(node, FIRST_RAIL);
    node_leave(node);
}

SCENARIO(each_event_that_breaks_a_queue, ON_STANDIN, .profiles = "mlx5,irdma", ONLY_VERBS, .heavy = true,
         .breaks_rdma = true, .may_warn = PORT_FAILED "|" ROUTE_LOST "|" RDMA_FAILED) {
    const enum ibv_event_type events[] = {IBV_EVENT_QP_FATAL, IBV_EVENT_QP_REQ_ERR, IBV_EVENT_QP_ACCESS_ERR,
                                          IBV_EVENT_SRQ_ERR, IBV_EVENT_CQ_ERR};
    outlast_events(events, COUNT(events));
}

SCENARIO(each_event_that_breaks_nothing, ON_STANDIN, .profiles = "mlx5", ONLY_VERBS) {
    const enum ibv_event_type events[] = {
        IBV_EVENT_COMM_EST,          IBV_EVENT_SQ_DRAINED,          IBV_EVENT_PATH_MIG,
        IBV_EVENT_PATH_MIG_ERR,      IBV_EVENT_PORT_ACTIVE,         IBV_EVENT_LID_CHANGE,
        IBV_EVENT_PKEY_CHANGE,       IBV_EVENT_SM_CHANGE,           IBV_EVENT_GID_CHANGE,
        IBV_EVENT_SRQ_LIMIT_REACHED, IBV_EVENT_QP_LAST_WQE_REACHED, IBV_EVENT_CLIENT_REREGISTER};
    outlast_events(events, COUNT(events));
    CHECK_EQ(TOTAL(rank, address_handles), 1);
}
