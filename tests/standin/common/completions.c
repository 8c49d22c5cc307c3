#include "completions.h"

#include <inttypes.h>

struct ibv_wc blank_completion(enum ibv_wc_status status) {
    struct ibv_wc wc;
    memset(&wc, POISON, sizeof wc);
    wc.status = status;
    wc.vendor_err = 0;
    wc.wc_flags = 0;
    return wc;
}

static void add_completion(struct cq *cq, const struct completion *completion, bool is_solicited) {
    if (cq->is_broken || cq->is_overrun)
        return;
    uint64_t added = cq->added;
    if (added - cq->polled == (uint64_t)cq->verbs.cqe) {
        cq->is_overrun = complain(true, "a completion queue of %d entries has overrun", cq->verbs.cqe);
        return;
    }
    cq->slots[added % cq->verbs.cqe] = *completion;
    cq->added = added + 1;
    enum arming arming = cq->arming;
    bool is_urgent = is_solicited || completion->wc.status != IBV_WC_SUCCESS;
    if (arming == ARMED || (arming == ARMED_FOR_SOLICITED && is_urgent)) {
        cq->arming = UNARMED;
        cq->is_event_due = true;
    }
}

void complete_send(struct qp *qp, enum ibv_wc_status status) {
    static const enum ibv_wc_opcode opcodes[] = {[IBV_WR_SEND] = IBV_WC_SEND,
                                                 [IBV_WR_RDMA_WRITE] = IBV_WC_RDMA_WRITE,
                                                 [IBV_WR_RDMA_READ] = IBV_WC_RDMA_READ};
    const struct request *request = request_at(qp, qp->sends.completed);
    uint64_t done = qp->sends.completed + 1;
    atomic_store_explicit(&qp->sends.completed, done, memory_order_release);
    if (qp->sends.executed < done)
        qp->sends.executed = done;
    if (status == IBV_WC_SUCCESS && !qp->signals_all && !(request->flags & IBV_SEND_SIGNALED))
        return;
    struct completion completion = {blank_completion(status), qp, done};
    completion.wc.wr_id = request->id;
    completion.wc.qp_num = qp->verbs.qp_num;
    if (status == IBV_WC_SUCCESS)
        completion.wc.opcode = opcodes[request->opcode];
    if (status == IBV_WC_SUCCESS && request->opcode == IBV_WR_RDMA_READ)
        completion.wc.byte_len = request->length;
    add_completion((struct cq *)qp->verbs.send_cq, &completion, false);
}

bool has_receive(const struct qp *qp) {
    return qp->receives->taken < qp->receives->posted;
}

static const struct receive *next_receive(const struct receive_queue *queue) {
    return &queue->slots[queue->taken % queue->depth];
}

enum ibv_wc_status find_receive_buffer(const struct qp *qp, uint64_t length, struct memory *found) {
    const struct receive_queue *queue = qp->receives;
    if (!find_local(&queue->pd->verbs, &next_receive(queue)->pieces, IBV_ACCESS_LOCAL_WRITE, found))
        return IBV_WC_LOC_PROT_ERR;
    if (found->length < length)
        return complain(IBV_WC_LOC_LEN_ERR, "a receive of %" PRIu64 " bytes is too short for %" PRIu64,
                        found->length, length);
    return IBV_WC_SUCCESS;
}

void complete_receive(struct qp *qp, struct ibv_wc wc, bool is_solicited) {
    struct receive_queue *queue = qp->receives;
    wc.wr_id = next_receive(queue)->id;
    wc.qp_num = qp->verbs.qp_num;
    if (wc.status == IBV_WC_SUCCESS)
        wc.opcode = IBV_WC_RECV;
    atomic_store_explicit(&queue->taken, queue->taken + 1, memory_order_release);
    add_completion((struct cq *)qp->verbs.recv_cq, &(struct completion){wc, qp, 0}, is_solicited);
}

void flush(struct qp *qp) {
    while (qp->sends.completed < qp->sends.posted)
        complete_send(qp, IBV_WC_WR_FLUSH_ERR);
    // The receives of an SRQ stay there, for its other queue pairs.
    while (qp->state == IBV_QPS_ERR && !qp->verbs.srq && has_receive(qp))
        complete_receive(qp, blank_completion(IBV_WC_WR_FLUSH_ERR), false);
}
