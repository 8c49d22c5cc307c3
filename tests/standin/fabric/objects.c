// Answers the calls that add and remove objects.
#include <errno.h>

#include "fabric.h"

struct contexts contexts;

static bool is_reliable(const struct qp *qp) {
    return qp->verbs.qp_type == IBV_QPT_RC;
}

static int add_qp(struct context *context, struct qp *qp) {
    struct adapter *adapter = context->adapter;
    if (context->is_dead || adapter->qps_made == QP_NUMBERS)
        return context->is_dead ? EIO : ENOMEM;
    qp->verbs.qp_num = FIRST_QP_NUMBER + adapter->qps_made;
    adapter->qps[adapter->qps_made++] = qp;
    LIST_INSERT_HEAD(&context->qps, qp, in_context);
    context->counts->live_rc_qps += is_reliable(qp);
    context->counts->total_rc_qps += is_reliable(qp);
    return 0;
}

static void remove_qp(struct context *context, struct qp *qp) {
    context->adapter->qps[qp->verbs.qp_num - FIRST_QP_NUMBER] = NULL;
    qp->state = IBV_QPS_RESET;
    LIST_REMOVE(qp, in_context);
    drop_events(&context->notifier, qp);
    context->counts->live_rc_qps -= is_reliable(qp);
}

static void remove_cq(struct context *context, struct cq *cq) {
    LIST_REMOVE(cq, in_context);
    drop_events(&context->notifier, cq);
    if (cq->verbs.channel)
        drop_events(&((struct channel *)cq->verbs.channel)->notifier, cq);
}

void remove_context(struct context *context) {
    while (!LIST_EMPTY(&context->qps))
        remove_qp(context, LIST_FIRST(&context->qps));
    while (!LIST_EMPTY(&context->notifiers))
        close_notifier(LIST_FIRST(&context->notifiers));
    LIST_REMOVE(context, in_fabric);
}

static bool has_key(const struct pieces *pieces, uint32_t key) {
    for (int index = 0; index < pieces->count; index++)
        if (pieces->list[index].lkey == key)
            return true;
    return false;
}

static bool receives_into(const struct receive_queue *queue, const struct mr *mr) {
    for (uint64_t number = queue->taken; number < queue->posted; number++)
        if (has_key(&queue->slots[number % queue->depth].pieces, mr->verbs.lkey))
            return true;
    return false;
}

// A request counts until its completion, or a later one, has been polled: the owner cannot know sooner that
// it is done. That makes the verdict independent of timing. Nothing counts once the queue pair has failed.
static bool sends_with(const struct qp *qp, const struct mr *mr, const struct ah *ah) {
    for (uint64_t number = qp->sends.retired; qp->state == IBV_QPS_RTS && number < qp->sends.posted;
         number++) {
        const struct request *request = request_at(qp, number);
        if (mr ? has_key(&request->pieces, mr->verbs.lkey) : request->ah == ah)
            return true;
    }
    return false;
}

// An adapter would let these two succeed, and fail the request later.
static void remove_mr(const struct context *context, struct mr *mr) {
    bool is_in_use = false;
    const struct qp *qp;
    LIST_FOREACH (qp, &context->qps, in_context)
        is_in_use |=
            sends_with(qp, mr, NULL) || (qp->state != IBV_QPS_ERR && receives_into(&qp->own_receives, mr));
    const struct srq *srq;
    LIST_FOREACH (srq, &context->srqs, in_context)
        is_in_use |= !srq->is_broken && !context->is_dead && receives_into(&srq->queue, mr);
    if (is_in_use)
        complain(0, "ibv_dereg_mr: a posted request still names the region");
    mr->is_destroyed = true;
}

static void remove_ah(const struct context *context, struct ah *ah) {
    const struct qp *qp;
    LIST_FOREACH (qp, &context->qps, in_context)
        if (sends_with(qp, NULL, ah))
            complain(0, "ibv_destroy_ah: a send that names the handle has not been seen to complete");
    ah->is_destroyed = true;
}

struct answer answer_call(struct context *context, const struct call *call) {
    struct answer answer = {.descriptor = -1};
    struct channel *channel = call->object;
    struct cq *cq = call->object;
    struct srq *srq = call->object;
    switch (call->kind) {
    case ADD_CONTEXT:
        LIST_INSERT_HEAD(&contexts, context, in_fabric);
        answer.descriptor = open_notifier(context, &context->notifier);
        answer.error = context->adapter->conditions[STANDIN_DEAD] ? EIO : 0;
        break;
    case ADD_CHANNEL:
        answer.descriptor = open_notifier(context, &channel->notifier);
        break;
    case ADD_CQ:
        LIST_INSERT_HEAD(&context->cqs, cq, in_context);
        break;
    case ADD_SRQ:
        LIST_INSERT_HEAD(&context->srqs, srq, in_context);
        break;
    case ADD_QP:
        answer.error = add_qp(context, call->object);
        break;
    case REMOVE_CONTEXT:
        remove_context(context);
        break;
    case REMOVE_CHANNEL:
        close_notifier(&channel->notifier);
        break;
    case REMOVE_CQ:
        remove_cq(context, cq);
        break;
    case REMOVE_SRQ:
        LIST_REMOVE(srq, in_context);
        drop_events(&context->notifier, srq);
        break;
    case REMOVE_QP:
        remove_qp(context, call->object);
        break;
    case REMOVE_MR:
        remove_mr(context, call->object);
        break;
    case REMOVE_AH:
        remove_ah(context, call->object);
        break;
    case MODIFY_QP:
        answer.error = modify_qp(call->object, &call->attributes, call->which);
        break;
    case TAKE_EVENT:
        return take_event(call->object);
    case SET_CONDITION:
        set_condition(call->object, call->which, call->value);
        break;
    case MAKE_CHANGE:
        make_change(call->object, call->which);
        break;
    case RAISE_EVENT:
        raise_event(call->object, call->which, call->value);
        break;
    case RING_DOORBELL:
        break;
    }
    return answer;
}
