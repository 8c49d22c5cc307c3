// Queue pairs and shared receive queues. Each gets exactly the capacities that were asked for.
#include <sys/param.h>

#include "../common/inbox.h"
#include "library.h"

static void open_receive_queue(struct receive_queue *queue, struct pd *pd, uint32_t depth,
                               uint32_t max_pieces) {
    *queue =
        (struct receive_queue){PTHREAD_MUTEX_INITIALIZER, pd, allocate_shared(depth * sizeof *queue->slots),
                               depth, .max_pieces = max_pieces};
}

static void close_receive_queue(struct receive_queue *queue) {
    release_shared(queue->slots, queue->depth * sizeof *queue->slots);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr) {
    struct pd *domain = (struct pd *)pd;
    const struct context *context = context_of(pd->context);
    const struct ibv_srq_attr *wanted = &srq_init_attr->attr;
    REFUSE_DESTROYED(domain, NULL);
    if (context->is_dead || !context->adapter->profile.has_srq)
        return failure(context->is_dead ? EIO : EOPNOTSUPP);
    if (wanted->max_wr < 1 || wanted->max_wr > MAX_DEPTH || wanted->max_sge > MAX_PIECES)
        return failure(complain(EINVAL, "ibv_create_srq: a capacity is beyond the device's limits"));
    struct srq *srq = allocate_shared(sizeof *srq);
    srq->verbs = (struct ibv_srq){pd->context, srq_init_attr->srq_context, .pd = pd};
    open_receive_queue(&srq->queue, domain, wanted->max_wr, wanted->max_sge);
    int error = call_fabric(pd->context, (struct call){ADD_SRQ, .object = srq}).error;
    if (error)
        return failure(error);
    domain->users++;
    return &srq->verbs;
}

int ibv_destroy_srq(struct ibv_srq *srq) {
    struct srq *queue = (struct srq *)srq;
    REFUSE_DESTROYED(queue, EINVAL);
    if (queue->users > 0)
        return complain(EBUSY, "ibv_destroy_srq: a queue pair still uses it");
    int error = call_fabric(srq->context, (struct call){REMOVE_SRQ, .object = queue}).error;
    if (error)
        return error;
    settle(&queue->debt, __func__);
    queue->is_destroyed = true;
    close_receive_queue(&queue->queue);
    ((struct pd *)srq->pd)->users--;
    return 0;
}

static bool is_usable(const struct ibv_cq *cq, const struct ibv_context *context) {
    return cq && cq->context == context && !((const struct cq *)cq)->is_destroyed;
}

static int check_wishes(struct ibv_context *verbs, const struct ibv_qp_init_attr *wanted) {
    const struct profile *profile = &context_of(verbs)->adapter->profile;
    const struct ibv_qp_cap *cap = &wanted->cap;
    const struct srq *srq = (const struct srq *)wanted->srq;
    if (profile->is_foreign || (wanted->qp_type != IBV_QPT_UD && wanted->qp_type != IBV_QPT_RC))
        return EOPNOTSUPP;
    if (!is_usable(wanted->send_cq, verbs) || !is_usable(wanted->recv_cq, verbs) ||
        (srq && (srq->verbs.context != verbs || srq->is_destroyed)))
        return complain(EINVAL, "ibv_create_qp: a CQ or the SRQ is not a live one of this context");
    if (cap->max_send_wr > MAX_DEPTH || cap->max_send_sge > MAX_PIECES ||
        (!srq && (cap->max_recv_wr > MAX_DEPTH || cap->max_recv_sge > MAX_PIECES)))
        return complain(EINVAL, "ibv_create_qp: a capacity is beyond the device's limits");
    // No query tells this limit, so a caller has to try.
    return cap->max_inline_data > (uint32_t)profile->max_inline ? EINVAL : 0;
}

static void join_cqs(struct qp *qp) {
    struct cq *sent = (struct cq *)qp->verbs.send_cq, *received = (struct cq *)qp->verbs.recv_cq;
    pthread_mutex_lock(&sent->verbs.mutex);
    LIST_INSERT_HEAD(&sent->senders, qp, in_send_cq);
    pthread_mutex_unlock(&sent->verbs.mutex);
    pthread_mutex_lock(&received->verbs.mutex);
    LIST_INSERT_HEAD(&received->receivers, qp, in_receive_cq);
    pthread_mutex_unlock(&received->verbs.mutex);
}

static void leave_cqs(struct qp *qp) {
    pthread_mutex_lock(&qp->verbs.send_cq->mutex);
    LIST_REMOVE(qp, in_send_cq);
    pthread_mutex_unlock(&qp->verbs.send_cq->mutex);
    pthread_mutex_lock(&qp->verbs.recv_cq->mutex);
    LIST_REMOVE(qp, in_receive_cq);
    pthread_mutex_unlock(&qp->verbs.recv_cq->mutex);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr) {
    struct pd *domain = (struct pd *)pd;
    struct srq *srq = (struct srq *)qp_init_attr->srq;
    struct ibv_qp_cap *cap = &qp_init_attr->cap;
    REFUSE_DESTROYED(domain, NULL);
    int error = check_wishes(pd->context, qp_init_attr);
    if (error)
        return failure(error);
    if (srq)
        cap->max_recv_wr = cap->max_recv_sge = 0;
    struct qp *qp = allocate_shared(sizeof *qp);
    qp->verbs = (struct ibv_qp){
        pd->context,       qp_init_attr->qp_context,        pd, qp_init_attr->send_cq, qp_init_attr->recv_cq,
        qp_init_attr->srq, .qp_type = qp_init_attr->qp_type};
    qp->attributes.cap = *cap;
    qp->signals_all = qp_init_attr->sq_sig_all;
    qp->ignored_from = UINT64_MAX;
    pthread_mutex_init(&qp->sends.lock, NULL);
    qp->sends.stride = roundup(sizeof(struct request) + cap->max_inline_data, CACHE_LINE);
    qp->sends.slots = allocate_shared(cap->max_send_wr * qp->sends.stride);
    open_receive_queue(&qp->own_receives, domain, cap->max_recv_wr, cap->max_recv_sge);
    qp->receives = srq ? &srq->queue : &qp->own_receives;
    qp->inbox = world->is_modelled ? allocate_shared(sizeof *qp->inbox) : NULL;
    error = call_fabric(pd->context, (struct call){ADD_QP, .object = qp}).error;
    if (error)
        return failure(error);
    join_cqs(qp);
    domain->users++;
    if (srq)
        srq->users++;
    return &qp->verbs;
}

// The drivers do this too. For an SRQ it means that the caller never learns of those receives.
static void lose_completions(struct qp *qp) {
    purge_completions((struct cq *)qp->verbs.send_cq, qp);
    purge_completions((struct cq *)qp->verbs.recv_cq, qp);
    qp->sends.retired = qp->sends.posted;
    qp->own_receives.retired = qp->own_receives.posted;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask) {
    struct qp *pair = (struct qp *)qp;
    REFUSE_DESTROYED(pair, EINVAL);
    int error = attr_mask & IBV_QP_AV ? resolve_route(context_of(qp->context), &attr->ah_attr) : 0;
    if (!error)
        error =
            call_fabric(qp->context, (struct call){MODIFY_QP, pair, attr_mask, .attributes = *attr}).error;
    if (error)
        return errno = error;
    if (attr_mask & IBV_QP_STATE)
        qp->state = attr->qp_state;
    if (attr_mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_RESET)
        lose_completions(pair);
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask,
                 struct ibv_qp_init_attr *init_attr) {
    struct qp *pair = (struct qp *)qp;
    REFUSE_DESTROYED(pair, EINVAL);
    if (context_of(qp->context)->is_dead)
        return EIO;
    *attr = pair->attributes;
    attr->qp_state = attr->cur_qp_state = pair->state;
    if (attr_mask & IBV_QP_STATE)
        qp->state = attr->qp_state;
    *init_attr = (struct ibv_qp_init_attr){qp->qp_context, qp->send_cq, qp->recv_cq,      qp->srq,
                                           attr->cap,      qp->qp_type, pair->signals_all};
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    struct qp *pair = (struct qp *)qp;
    REFUSE_DESTROYED(pair, EINVAL);
    int error = call_fabric(qp->context, (struct call){REMOVE_QP, .object = pair}).error;
    if (error)
        return error;
    settle(&pair->debt, __func__);
    pair->is_destroyed = true;
    leave_cqs(pair);
    lose_completions(pair);
    release_shared(pair->sends.slots, pair->attributes.cap.max_send_wr * pair->sends.stride);
    close_receive_queue(&pair->own_receives);
    if (qp->srq)
        ((struct srq *)qp->srq)->users--;
    ((struct pd *)qp->pd)->users--;
    return 0;
}
