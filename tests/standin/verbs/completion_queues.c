// Completion queues. Each holds exactly as many entries as were asked for.
#include "library.h"

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector) {
    struct context *device = context_of(context);
    REFUSE_DESTROYED(device, NULL);
    if (cqe < 1 || cqe > MAX_CQ_DEPTH || comp_vector != 0 || (channel && channel->context != context))
        return failure(complain(EINVAL, "ibv_create_cq: the size, the vector or the channel is wrong"));
    if (device->is_dead)
        return failure(EIO);
    struct cq *cq = allocate_shared(sizeof *cq);
    cq->verbs = (struct ibv_cq){context, channel, cq_context, .cqe = cqe, .mutex = PTHREAD_MUTEX_INITIALIZER};
    cq->slots = allocate_shared(cqe * sizeof *cq->slots);
    int error = call_fabric(context, (struct call){ADD_CQ, .object = cq}).error;
    if (error)
        return failure(error);
    if (channel)
        ((struct channel *)channel)->users++;
    device->users++;
    return &cq->verbs;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    struct cq *queue = (struct cq *)cq;
    REFUSE_DESTROYED(queue, EINVAL);
    if (!LIST_EMPTY(&queue->senders) || !LIST_EMPTY(&queue->receivers))
        return complain(EBUSY, "ibv_destroy_cq: a queue pair still uses it");
    int error = call_fabric(cq->context, (struct call){REMOVE_CQ, .object = queue}).error;
    if (error)
        return error;
    settle(&queue->debt, __func__);
    queue->is_destroyed = true;
    release_shared(queue->slots, cq->cqe * sizeof *queue->slots);
    if (cq->channel)
        ((struct channel *)cq->channel)->users--;
    context_of(cq->context)->users--;
    return 0;
}

static void retire(const struct completion *completion) {
    if (completion->sends_done)
        atomic_store_explicit(&completion->qp->sends.retired, completion->sends_done, memory_order_release);
    else
        completion->qp->receives->retired++;
}

int poll_cq(struct ibv_cq *verbs, int room, struct ibv_wc *wcs) {
    struct cq *queue = (struct cq *)verbs;
    REFUSE_DESTROYED(queue, -1);
    if (context_of(verbs->context)->adapter->conditions[STANDIN_POLLS_FAIL])
        return -1;
    pthread_mutex_lock(&verbs->mutex);
    if (world->is_modelled)
        run_modelled_queues(queue);
    int count = 0;
    for (uint64_t next = queue->polled; count < room && next < queue->added; next++) {
        struct completion completion = queue->slots[next % verbs->cqe];
        // The entry is free before its request is, so that a CQ as deep as its queues cannot overrun.
        atomic_store_explicit(&queue->polled, next + 1, memory_order_release);
        retire(&completion);
        wcs[count++] = completion.wc;
    }
    pthread_mutex_unlock(&verbs->mutex);
    return count;
}

// Only a completion that is added later raises the event.
int req_notify_cq(struct ibv_cq *verbs, int solicited_only) {
    struct cq *queue = (struct cq *)verbs;
    REFUSE_DESTROYED(queue, EINVAL);
    if (!solicited_only || queue->arming == UNARMED)
        queue->arming = solicited_only ? ARMED_FOR_SOLICITED : ARMED;
    return 0;
}

// The entries that stay move towards the newest, where the fabric does not write.
void purge_completions(struct cq *cq, const struct qp *qp) {
    pthread_mutex_lock(&cq->verbs.mutex);
    uint64_t kept = cq->added, depth = cq->verbs.cqe;
    for (uint64_t next = kept; next > cq->polled; next--) {
        struct completion completion = cq->slots[(next - 1) % depth];
        if (completion.qp != qp)
            cq->slots[--kept % depth] = completion;
        else
            retire(&completion);
    }
    cq->polled = kept;
    pthread_mutex_unlock(&cq->verbs.mutex);
}

const char *ibv_wc_status_str(enum ibv_wc_status status) {
    // Tests match these against the real library's words.
    static const char *const texts[] = {
        [IBV_WC_SUCCESS] = "success",
        [IBV_WC_LOC_LEN_ERR] = "local length error",
        [IBV_WC_LOC_QP_OP_ERR] = "local QP operation error",
        [IBV_WC_LOC_PROT_ERR] = "local protection error",
        [IBV_WC_WR_FLUSH_ERR] = "Work Request Flushed Error",
        [IBV_WC_REM_INV_REQ_ERR] = "remote invalid request error",
        [IBV_WC_REM_ACCESS_ERR] = "remote access error",
        [IBV_WC_REM_OP_ERR] = "remote operation error",
        [IBV_WC_RETRY_EXC_ERR] = "transport retry counter exceeded",
        [IBV_WC_RNR_RETRY_EXC_ERR] = "RNR retry counter exceeded",
    };
    return status < COUNT(texts) && texts[status] ? texts[status] : "unknown";
}
