// Posts work requests. As in a driver, only their form is checked here, and their keys when they run.
#include <sys/socket.h>
#include <unistd.h>

#include "library.h"

// A request that is not inline waits this long, so that a caller who touches its buffer too soon is found
// out.
enum { READING_DELAY = 20 * MICROSECOND };

static void ring_doorbell(struct ibv_context *verbs) {
    if (world->is_modelled || atomic_exchange(&context_of(verbs)->has_rung, true))
        return;
    struct call call = {.kind = RING_DOORBELL};
    MUST(TEMP_FAILURE_RETRY(send(verbs->cmd_fd, &call, sizeof call, MSG_NOSIGNAL)) == sizeof call);
}

static uint64_t length_of(const struct ibv_sge *pieces, int count) {
    uint64_t length = 0;
    for (int index = 0; index < count; index++)
        length += pieces[index].length;
    return length;
}

// The drivers leave empty pieces out.
static void take_pieces(struct pieces *pieces, const struct ibv_sge *given, int count) {
    pieces->count = 0;
    for (int index = 0; index < count; index++)
        if (given[index].length > 0)
            pieces->list[pieces->count++] = given[index];
}

static int check_request(const struct qp *qp, const struct ibv_send_wr *wr) {
    const struct ibv_qp_cap *cap = &qp->attributes.cap;
    bool is_datagram = qp->verbs.qp_type == IBV_QPT_UD, is_inline = wr->send_flags & IBV_SEND_INLINE;
    bool is_read = wr->opcode == IBV_WR_RDMA_READ;
    if (qp->state < IBV_QPS_RTS)
        return complain(EINVAL, "ibv_post_send: the queue pair is not ready to send");
    if (wr->opcode != IBV_WR_SEND && (is_datagram || (wr->opcode != IBV_WR_RDMA_WRITE && !is_read)))
        return complain(EINVAL, "ibv_post_send: the stand-in has no opcode %d on this queue pair",
                        wr->opcode);
    if (qp->sends.posted - qp->sends.retired >= cap->max_send_wr)
        return complain(ENOMEM, "ibv_post_send: the send queue is full until a completion is polled");
    if ((uint32_t)wr->num_sge > cap->max_send_sge)
        return complain(EINVAL, "ibv_post_send: %d pieces exceed max_send_sge", wr->num_sge);
    if (is_inline && (is_read || length_of(wr->sg_list, wr->num_sge) > cap->max_inline_data))
        return complain(EINVAL, "ibv_post_send: the request cannot be inline");
    if (is_read && qp->attributes.max_rd_atomic == 0 && qp->state == IBV_QPS_RTS)
        return complain(EINVAL, "ibv_post_send: a read cannot run while max_rd_atomic is 0");
    const struct ah *ah = (const struct ah *)wr->wr.ud.ah;
    if (is_datagram && (!ah || ah->is_destroyed || ah->verbs.pd != qp->verbs.pd))
        return complain(EINVAL, "ibv_post_send: the address handle is not a live one of this domain");
    return 0;
}

static void count_request(const struct qp *qp, const struct request *request) {
    const struct context *context = context_of(qp->verbs.context);
    struct standin_counts *counts = context->counts;
    bool is_inline = request->flags & IBV_SEND_INLINE;
    if (request->ah) {
        ADD(counts->ud_sends, 1), ADD(counts->ud_inline_sends, is_inline),
            ADD(counts->ud_bytes, request->length);
        log_call(context, STANDIN_UD_SEND, request->length);
    } else if (request->opcode == IBV_WR_SEND) {
        ADD(counts->rc_sends, 1), ADD(counts->rc_inline_sends, is_inline),
            ADD(counts->rc_bytes, request->length);
        log_call(context, STANDIN_RC_SEND, request->length);
    } else if (request->opcode == IBV_WR_RDMA_READ) {
        ADD(counts->reads, 1), ADD(counts->read_bytes, request->length);
        log_call(context, STANDIN_READ, request->length);
    } else {
        ADD(counts->writes, 1), ADD(counts->inline_writes, is_inline),
            ADD(counts->written_bytes, request->length);
        log_call(context, STANDIN_WRITE, request->length);
    }
}

static void copy_inline(struct request *request, const struct ibv_send_wr *wr) {
    char *end = request->inline_bytes;
    for (const struct ibv_sge *piece = wr->sg_list; piece < wr->sg_list + wr->num_sge; piece++)
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        end = mempcpy(end, (const void *)piece->addr, piece->length);
}

static void add_request(struct qp *qp, const struct ibv_send_wr *wr) {
    uint64_t number = qp->sends.posted;
    bool is_inline = wr->send_flags & IBV_SEND_INLINE, is_datagram = qp->verbs.qp_type == IBV_QPT_UD;
    struct request *request = request_at(qp, number);
    request->id = wr->wr_id;
    request->opcode = wr->opcode;
    request->flags = wr->send_flags;
    request->length = length_of(wr->sg_list, wr->num_sge);
    request->due = is_inline || world->is_modelled ? 0 : now() + READING_DELAY;
    request->remote_address = wr->wr.rdma.remote_addr;
    request->remote_key = wr->wr.rdma.rkey;
    request->ah = is_datagram ? (struct ah *)wr->wr.ud.ah : NULL;
    request->remote_qp = wr->wr.ud.remote_qpn;
    // A Q_Key with its top bit set stands for the queue pair's own.
    request->remote_qkey = wr->wr.ud.remote_qkey > INT32_MAX ? qp->attributes.qkey : wr->wr.ud.remote_qkey;
    take_pieces(&request->pieces, wr->sg_list, is_inline ? 0 : wr->num_sge);
    if (is_inline)
        copy_inline(request, wr);
    if (!is_datagram && adapter_of(qp)->conditions[STANDIN_RC_IGNORED] && number < qp->ignored_from)
        qp->ignored_from = number;
    if (!world->is_modelled)
        count_request(qp, request);
    atomic_store_explicit(&qp->sends.posted, number + 1, memory_order_release);
}

int post_send(struct ibv_qp *verbs, struct ibv_send_wr *first, struct ibv_send_wr **refused) {
    struct qp *pair = (struct qp *)verbs;
    *refused = first;
    REFUSE_DESTROYED(pair, EINVAL);
    int error = 0;
    pthread_mutex_lock(&pair->sends.lock);
    for (; *refused && !(error = check_request(pair, *refused)); *refused = (*refused)->next)
        add_request(pair, *refused);
    if (world->is_modelled)
        start_modelled_requests(pair);
    pthread_mutex_unlock(&pair->sends.lock);
    ring_doorbell(verbs->context);
    return error;
}

static int add_receive(struct receive_queue *queue, const struct ibv_recv_wr *wr) {
    uint64_t number = queue->posted;
    if (number - queue->retired >= queue->depth)
        return complain(ENOMEM, "the receive queue is full until a completion is polled");
    if ((uint32_t)wr->num_sge > queue->max_pieces)
        return complain(EINVAL, "a receive has %d pieces, which is more than its queue allows", wr->num_sge);
    struct receive *receive = &queue->slots[number % queue->depth];
    receive->id = wr->wr_id;
    take_pieces(&receive->pieces, wr->sg_list, wr->num_sge);
    atomic_store_explicit(&queue->posted, number + 1, memory_order_release);
    return 0;
}

// It starts with the request in `refused`.
static int add_receives(struct receive_queue *queue, struct ibv_recv_wr **refused) {
    int error = 0;
    pthread_mutex_lock(&queue->lock);
    while (*refused && !(error = add_receive(queue, *refused)))
        *refused = (*refused)->next;
    pthread_mutex_unlock(&queue->lock);
    return error;
}

int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *first, struct ibv_recv_wr **refused) {
    struct qp *pair = (struct qp *)verbs;
    *refused = first;
    REFUSE_DESTROYED(pair, EINVAL);
    if (verbs->srq || pair->state == IBV_QPS_RESET)
        return complain(EINVAL, "ibv_post_recv: the queue pair has an SRQ, or is in the state RESET");
    int error = add_receives(&pair->own_receives, refused);
    // Either the fabric sees the receives as it enters the error state, or this sees the state.
    atomic_thread_fence(memory_order_seq_cst);
    if (pair->state == IBV_QPS_ERR)
        ring_doorbell(verbs->context);
    return error;
}

int post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *first, struct ibv_recv_wr **refused) {
    struct srq *queue = (struct srq *)verbs;
    *refused = first;
    REFUSE_DESTROYED(queue, EINVAL);
    return queue->is_broken ? EIO : add_receives(&queue->queue, refused);
}
