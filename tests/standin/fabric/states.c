// Moves queue pairs between their states, when their owner asks and when something fails.
#include <errno.h>

#include "fabric.h"

enum { PSN_MASK = (1 << 24) - 1, QP_NUMBER_MASK = PSN_MASK, LONGEST_TIMER = 31, MOST_RETRIES = 7 };

// These are the masks of ibv_modify_qp(3) and the kernel, less those for alternate paths and draining.
static const struct transition {
    enum ibv_qp_type type;
    enum ibv_qp_state from, to;
    int required, optional;
} transitions[] = {
    {IBV_QPT_UD, IBV_QPS_RESET, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0},
    {IBV_QPT_UD, IBV_QPS_INIT, IBV_QPS_INIT, 0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY},
    {IBV_QPT_UD, IBV_QPS_INIT, IBV_QPS_RTR, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
    {IBV_QPT_UD, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN, IBV_QP_CUR_STATE | IBV_QP_QKEY},
    {IBV_QPT_UD, IBV_QPS_RTS, IBV_QPS_RTS, 0, IBV_QP_CUR_STATE | IBV_QP_QKEY},
    {IBV_QPT_UD, IBV_QPS_SQE, IBV_QPS_RTS, 0, IBV_QP_CUR_STATE | IBV_QP_QKEY},
    {IBV_QPT_RC, IBV_QPS_RESET, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, 0},
    {IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_INIT, 0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
    {IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_RTR,
     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
         IBV_QP_MIN_RNR_TIMER,
     IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
    {IBV_QPT_RC, IBV_QPS_RTR, IBV_QPS_RTS,
     IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
     IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER},
    {IBV_QPT_RC, IBV_QPS_RTS, IBV_QPS_RTS, 0, IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER},
};

static const char *const state_names[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};

static bool is_allowed(const struct qp *qp, enum ibv_qp_state from, enum ibv_qp_state to, int mask) {
    mask &= ~IBV_QP_STATE;
    if (to == IBV_QPS_RESET || to == IBV_QPS_ERR)
        return mask == 0 && !(from == IBV_QPS_RESET && to == IBV_QPS_ERR);
    for (const struct transition *each = transitions; each < transitions + COUNT(transitions); each++)
        if (each->type == qp->verbs.qp_type && each->from == from && each->to == to)
            return (mask & ~each->optional) == each->required;
    return false;
}

// Takes the attributes that the mask names. Returns the name of one that is out of range, or NULL.
static const char *take_attributes(struct ibv_qp_attr *to, const struct ibv_qp_attr *from, int mask,
                                   const struct profile *profile) {
#define TAKE(bit, field, is_in_range)                                                                        \
    do {                                                                                                     \
        if (mask & (bit) && !(is_in_range))                                                                  \
            return #field;                                                                                   \
        if (mask & (bit))                                                                                    \
            to->field = from->field;                                                                         \
    } while (0)
    TAKE(IBV_QP_PORT, port_num, from->port_num == PORT);
    TAKE(IBV_QP_PKEY_INDEX, pkey_index, from->pkey_index < profile->pkey_count);
    // A Q_Key with its top bit set needs privileges.
    TAKE(IBV_QP_QKEY, qkey, from->qkey <= INT32_MAX);
    TAKE(IBV_QP_ACCESS_FLAGS, qp_access_flags, from->qp_access_flags < IBV_ACCESS_MW_BIND);
    TAKE(IBV_QP_AV, ah_attr, true);
    TAKE(IBV_QP_PATH_MTU, path_mtu,
         from->path_mtu >= IBV_MTU_256 && from->path_mtu <= IBV_MTU_4096 &&
             bytes_of_mtu(from->path_mtu) <= profile->mtu);
    TAKE(IBV_QP_DEST_QPN, dest_qp_num, from->dest_qp_num <= QP_NUMBER_MASK);
    TAKE(IBV_QP_RQ_PSN, rq_psn, from->rq_psn <= PSN_MASK);
    TAKE(IBV_QP_SQ_PSN, sq_psn, from->sq_psn <= PSN_MASK);
    TAKE(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, from->max_dest_rd_atomic <= MAX_READS);
    TAKE(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic, from->max_rd_atomic <= MAX_READS);
    TAKE(IBV_QP_MIN_RNR_TIMER, min_rnr_timer, from->min_rnr_timer <= LONGEST_TIMER);
    TAKE(IBV_QP_TIMEOUT, timeout, from->timeout <= LONGEST_TIMER);
    TAKE(IBV_QP_RETRY_CNT, retry_cnt, from->retry_cnt <= MOST_RETRIES);
    TAKE(IBV_QP_RNR_RETRY, rnr_retry, from->rnr_retry <= MOST_RETRIES);
#undef TAKE
    return NULL;
}

// The work that it held vanishes without completions.
static void reset(struct qp *qp) {
    qp->sends.executed = qp->sends.completed = qp->sends.posted;
    qp->own_receives.taken = qp->own_receives.posted;
    qp->requester = (struct requester){0};
    qp->ignored_from = UINT64_MAX;
    qp->is_established = false;
    qp->peer = NULL;
    qp->is_spent = adapter_of(qp)->profile.cannot_recover;
}

int modify_qp(struct qp *qp, const struct ibv_qp_attr *attributes, int mask) {
    struct context *context = context_of(qp->verbs.context);
    enum ibv_qp_state from = qp->state, to = mask & IBV_QP_STATE ? attributes->qp_state : from;
    if (context->is_dead)
        return EIO;
    if (to > IBV_QPS_ERR)
        return complain(EINVAL, "ibv_modify_qp: there is no state %d", to);
    if (!is_allowed(qp, from, to, mask)) {
        // The owner cannot know yet that the queue pair has failed.
        if (is_allowed(qp, qp->verbs.state, to, mask))
            return EINVAL;
        return complain(EINVAL, "ibv_modify_qp: the mask %#x does not lead from %s to %s", mask,
                        state_names[from], state_names[to]);
    }
    struct ibv_qp_attr taken = qp->attributes;
    const char *field = take_attributes(&taken, attributes, mask, &context->adapter->profile);
    if (field)
        return complain(EINVAL, "ibv_modify_qp: %s is out of range", field);
    if (qp->is_spent && to == IBV_QPS_INIT)
        return EINVAL;
    qp->attributes = taken;
    if (mask & IBV_QP_TIMEOUT) {
        context->counts->timeout = taken.timeout;
        context->counts->retry_count = taken.retry_cnt;
        context->counts->rnr_retry = taken.rnr_retry;
    }
    if (to == IBV_QPS_RESET)
        reset(qp);
    if (to == IBV_QPS_ERR)
        enter_error_state(qp);
    qp->state = to;
    return 0;
}

void enter_error_state(struct qp *qp) {
    if (qp->state == IBV_QPS_ERR)
        return;
    qp->state = IBV_QPS_ERR;
    if (!world->is_modelled)
        flush(qp);
    if (qp->verbs.srq)
        raise_on_qp(qp, IBV_EVENT_QP_LAST_WQE_REACHED);
}

void fail_qp(struct qp *qp, enum ibv_event_type event) {
    if (qp->state == IBV_QPS_RESET || qp->state == IBV_QPS_ERR)
        return;
    raise_on_qp(qp, event);
    enter_error_state(qp);
}

static void fail_users(struct context *context, const void *object) {
    struct qp *qp;
    LIST_FOREACH (qp, &context->qps, in_context)
        if (object == qp->verbs.send_cq || object == qp->verbs.recv_cq || object == qp->verbs.srq)
            fail_qp(qp, IBV_EVENT_QP_FATAL);
}

void break_cq(struct cq *cq) {
    struct context *context = context_of(cq->verbs.context);
    if (atomic_exchange(&cq->is_broken, true))
        return;
    add_event(&context->notifier, IBV_EVENT_CQ_ERR, cq, &cq->debt);
    fail_users(context, cq);
}

void break_srq(struct srq *srq) {
    struct context *context = context_of(srq->verbs.context);
    if (atomic_exchange(&srq->is_broken, true))
        return;
    add_event(&context->notifier, IBV_EVENT_SRQ_ERR, srq, &srq->debt);
    fail_users(context, srq);
}
