// Brings about the faults that standin.h describes.
#include "fabric.h"

static void kill_device(const struct adapter *adapter) {
    raise_on_port(adapter, IBV_EVENT_DEVICE_FATAL);
    struct context *context;
    struct qp *qp;
    LIST_FOREACH (context, &contexts, in_fabric) {
        if (context->adapter != adapter)
            continue;
        context->is_dead = true;
        LIST_FOREACH (qp, &context->qps, in_context)
            enter_error_state(qp);
    }
}

void set_condition(struct adapter *adapter, enum standin_condition condition, int value) {
    bool was_set = atomic_exchange(&adapter->conditions[condition], value);
    if (condition == STANDIN_PORT_DOWN && was_set != (bool)value)
        raise_on_port(adapter, value ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE);
    if (condition == STANDIN_DEAD && value)
        kill_device(adapter);
    // An adapter that has been reset gives the numbers of its queue pairs out again.
    if (condition == STANDIN_DEAD && !value)
        while (adapter->qps_made > 0 && !adapter->qps[adapter->qps_made - 1])
            adapter->qps_made--;
}

static void move_address(struct adapter *adapter) {
    union ibv_gid address = address_of(adapter);
    struct gid_entry *gids = adapter->gids;
    bool is_old[GIDS];
    for (int index = 0; index < GIDS; index++)
        is_old[index] = gids[index].is_valid && memcmp(&gids[index].gid, &address, sizeof address) == 0;
    add_address(adapter, address);
    for (int index = 0; index < GIDS; index++)
        if (is_old[index])
            gids[index] = (struct gid_entry){0};
}

void make_change(struct adapter *adapter, enum standin_change change) {
    static uint8_t addresses_added;
    bool is_of_addresses = change == STANDIN_MOVE_GID || change == STANDIN_ADD_GID;
    if (is_of_addresses != adapter->profile.is_ethernet)
        give_up("that change needs a port on %s", is_of_addresses ? "Ethernet" : "InfiniBand");
    uint16_t first_pkey = adapter->pkeys[0];
    switch (change) {
    case STANDIN_NEW_LID:
        adapter->lid += STANDIN_HOSTS * STANDIN_ADAPTERS;
        raise_on_port(adapter, IBV_EVENT_LID_CHANGE);
        break;
    case STANDIN_SWAP_PKEYS:
        adapter->pkeys[0] = adapter->pkeys[1];
        adapter->pkeys[1] = first_pkey;
        raise_on_port(adapter, IBV_EVENT_PKEY_CHANGE);
        break;
    case STANDIN_MOVE_GID:
        move_address(adapter);
        raise_on_port(adapter, IBV_EVENT_GID_CHANGE);
        break;
    case STANDIN_ADD_GID:
        add_address(adapter, ipv4_gid(203, 0, 113, ++addresses_added));
        raise_on_port(adapter, IBV_EVENT_GID_CHANGE);
        break;
    }
}

static void raise_around(struct qp *qp, enum ibv_event_type event) {
    struct srq *srq = (struct srq *)qp->verbs.srq;
    switch (event) {
    case IBV_EVENT_CQ_ERR:
        break_cq((struct cq *)qp->verbs.recv_cq);
        break_cq((struct cq *)qp->verbs.send_cq);
        break;
    case IBV_EVENT_SRQ_ERR:
        if (srq)
            break_srq(srq);
        break;
    case IBV_EVENT_SRQ_LIMIT_REACHED:
        if (srq)
            add_event(&context_of(qp->verbs.context)->notifier, event, srq, &srq->debt);
        break;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
        fail_qp(qp, event);
        break;
    default:
        raise_on_qp(qp, event);
    }
}

void raise_event(const struct adapter *adapter, enum ibv_event_type event, enum ibv_qp_type type) {
    if (event == IBV_EVENT_WQ_FATAL)
        give_up("there are no work queues to raise that event on");
    if (subject_of(event) == OF_PORT) {
        raise_on_port(adapter, event);
        return;
    }
    struct context *context;
    struct qp *qp;
    LIST_FOREACH (context, &contexts, in_fabric)
        LIST_FOREACH (qp, &context->qps, in_context)
            if (context->adapter == adapter && !context->is_dead && qp->verbs.qp_type == type)
                raise_around(qp, event);
}
