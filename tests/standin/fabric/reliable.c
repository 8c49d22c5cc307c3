// Runs the send queue of an RC queue pair, and the responder's part of each request.
#include <sys/param.h>

#include "fabric.h"

enum { STEPS_IN_A_TURN = 16, RETRY_FOR_EVER = 7, SHORTEST_RNR_WAIT = 100 * MICROSECOND };

// What has become of one step of a request.
struct outcome {
    enum { FINISHED, UNFINISHED, NO_RECEIVE, LOST, REFUSED } kind;
    // This goes with REFUSED.
    enum ibv_wc_status status;
};

static struct outcome refusal(enum ibv_wc_status status) {
    return (struct outcome){REFUSED, status};
}

static struct outcome refuse_as_responder(struct qp *responder, enum ibv_event_type event,
                                          enum ibv_wc_status status) {
    fail_qp(responder, event);
    return refusal(status);
}

static const char *find_mismatch(const struct qp *qp, const struct request *request,
                                 const struct qp *responder) {
    const struct ibv_qp_attr *own = &qp->attributes, *theirs = &responder->attributes;
    if (own->path_mtu != theirs->path_mtu &&
        request->length > (uint64_t)bytes_of_mtu(MIN(own->path_mtu, theirs->path_mtu)))
        return "the two ends of a connection have different MTUs";
    if (request->opcode == IBV_WR_RDMA_READ && own->max_rd_atomic > theirs->max_dest_rd_atomic)
        return "max_rd_atomic exceeds the peer's max_dest_rd_atomic";
    return NULL;
}

// Moves the next part of a request. Its keys are checked each time, so a long one stops when they are
// revoked.
static struct outcome move_part(struct qp *qp, const struct request *request, const struct memory *own,
                                struct qp *responder, const struct memory *theirs) {
    static char bytes[LONGEST_COPY];
    uint64_t offset = qp->requester.offset, length = MIN(request->length - offset, sizeof bytes);
    struct memory here = part_of(own, offset, length), there = part_of(theirs, offset, length);
    bool has_moved =
        request->opcode == IBV_WR_RDMA_READ
            ? copy_from(responder, &there, bytes) && copy_to(qp, &here, bytes)
            : copy_payload(qp, request, own, offset, length, bytes) && copy_to(responder, &there, bytes);
    if (!has_moved)
        return (struct outcome){.kind = LOST};
    qp->requester.offset += length;
    return (struct outcome){.kind = qp->requester.offset == request->length ? FINISHED : UNFINISHED};
}

// A message is moved whole, so that no other can take its receive from an SRQ meanwhile.
static struct outcome send_message(struct qp *qp, const struct request *request, const struct memory *own,
                                   struct qp *responder) {
    if (!has_receive(responder))
        return (struct outcome){.kind = NO_RECEIVE};
    struct memory buffer;
    struct ibv_wc wc = blank_completion(find_receive_buffer(responder, request->length, &buffer));
    if (wc.status != IBV_WC_SUCCESS) {
        complete_receive(responder, wc, false);
        enter_error_state(responder);
        return refusal(wc.status == IBV_WC_LOC_LEN_ERR ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR);
    }
    struct outcome outcome;
    do
        outcome = move_part(qp, request, own, responder, &buffer);
    while (outcome.kind == UNFINISHED);
    wc.byte_len = request->length;
    if (outcome.kind == FINISHED)
        complete_receive(responder, wc, request->flags & IBV_SEND_SOLICITED);
    return outcome;
}

static struct outcome take_step(struct qp *qp, const struct request *request, struct qp *responder,
                                bool is_answered) {
    struct memory own, theirs;
    if (request->length > MAX_MESSAGE)
        return refusal(complain(IBV_WC_LOC_LEN_ERR, "a request is longer than max_msg_sz"));
    if (!find_payload(qp, request, &own))
        return refusal(IBV_WC_LOC_PROT_ERR);
    if (!responder || (request->opcode == IBV_WR_RDMA_READ && !is_answered))
        return (struct outcome){.kind = LOST};
    if (responder->state == IBV_QPS_RTR && !responder->is_established)
        raise_on_qp(responder, IBV_EVENT_COMM_EST);
    responder->is_established = true;
    const char *mismatch = find_mismatch(qp, request, responder);
    if (mismatch)
        return refuse_as_responder(responder, IBV_EVENT_QP_REQ_ERR,
                                   complain(IBV_WC_REM_INV_REQ_ERR, "%s", mismatch));
    if (request->opcode == IBV_WR_SEND)
        return send_message(qp, request, &own, responder);
    if (!find_remote(responder, request, &theirs))
        return refuse_as_responder(responder, IBV_EVENT_QP_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR);
    return move_part(qp, request, &own, responder, &theirs);
}

static void fail_oldest(struct qp *qp, enum ibv_wc_status status) {
    if (qp->state != IBV_QPS_RTS)
        return;
    complete_send(qp, status);
    enter_error_state(qp);
}

static void acknowledge(struct qp *qp) {
    while (qp->sends.completed < qp->sends.executed) {
        complete_send(qp, IBV_WC_SUCCESS);
        qp->requester.retries = qp->requester.rnr_retries = 0;
    }
}

// A timeout of 0 means none.
static void await_answer(struct qp *qp) {
    int timeout = qp->attributes.timeout;
    if (!qp->requester.times_out_at)
        qp->requester.times_out_at = timeout ? now() + ((int64_t)4096 << timeout) : NEVER;
    wake_by(qp->requester.times_out_at);
}

static void retry_if_late(struct qp *qp) {
    struct requester *requester = &qp->requester;
    if (!requester->times_out_at)
        return;
    if (now() < requester->times_out_at) {
        wake_by(requester->times_out_at);
        return;
    }
    context_of(qp->verbs.context)->counts->timeouts++;
    requester->times_out_at = 0;
    requester->awaits_retry = false;
    if (requester->retries++ == qp->attributes.retry_cnt)
        fail_oldest(qp, IBV_WC_RETRY_EXC_ERR);
}

// The waits are 10, 20, 30, 40, 60, 80 and 120 microseconds, and so on. The code 0 is the longest.
static int64_t rnr_wait(int code) {
    code = code ? code : 32;
    int64_t wait = (int64_t)(code % 2 && code > 1 ? 15 : 10) * MICROSECOND << code / 2;
    return MAX(wait, SHORTEST_RNR_WAIT);
}

static void await_receive(struct qp *qp, const struct qp *responder) {
    int limit = qp->attributes.rnr_retry;
    context_of(qp->verbs.context)->counts->rnr_naks++;
    qp->requester.retries = 0;
    if (limit != RETRY_FOR_EVER && qp->requester.rnr_retries++ == limit)
        fail_oldest(qp, IBV_WC_RNR_RETRY_EXC_ERR);
    qp->requester.resumes_at = now() + rnr_wait(responder->attributes.min_rnr_timer);
    wake_by(qp->requester.resumes_at);
}

static struct qp *reach_responder(const struct qp *qp) {
    const struct adapter *from = adapter_of(qp), *to = follow_route(from, &qp->attributes.ah_attr);
    return to && carries_packets(from) && carries_packets(to) ? find_responder(qp, to) : NULL;
}

static bool can_answer(const struct qp *responder, const struct adapter *asker) {
    return follow_route(adapter_of(responder), &responder->attributes.ah_attr) == asker &&
           !asker->conditions[STANDIN_ACKS_LOST];
}

// Returns whether the next step may follow at once.
static bool run_request(struct qp *qp, const struct request *request, struct qp *responder,
                        bool is_answered) {
    struct outcome outcome = take_step(qp, request, responder, is_answered);
    bool is_own_fault = outcome.status == IBV_WC_LOC_LEN_ERR || outcome.status == IBV_WC_LOC_PROT_ERR;
    if (outcome.kind == FINISHED) {
        qp->requester.offset = 0;
        qp->sends.executed++;
        responder->attributes.rq_psn = ++qp->attributes.sq_psn;
    }
    if (outcome.kind == FINISHED || outcome.kind == UNFINISHED) {
        (is_answered ? acknowledge : await_answer)(qp);
        return outcome.kind == FINISHED;
    }
    if (outcome.kind == REFUSED &&
        (is_answered || (is_own_fault && qp->sends.completed == qp->sends.executed)))
        fail_oldest(qp, outcome.status);
    else if (outcome.kind == NO_RECEIVE && is_answered)
        await_receive(qp, responder);
    else {
        qp->requester.awaits_retry = true;
        await_answer(qp);
    }
    return false;
}

void run_reliable(struct qp *qp) {
    struct requester *requester = &qp->requester;
    if (qp->sends.executed >= qp->ignored_from && qp->sends.completed == qp->sends.executed)
        return;
    retry_if_late(qp);
    if (qp->state != IBV_QPS_RTS || requester->awaits_retry)
        return;
    if (now() < requester->resumes_at) {
        wake_by(requester->resumes_at);
        return;
    }
    struct qp *responder = reach_responder(qp);
    bool is_answered = responder && can_answer(responder, adapter_of(qp));
    // The responder acknowledges a repeated request without running it again.
    if (is_answered) {
        requester->times_out_at = 0;
        acknowledge(qp);
    } else if (qp->sends.completed < qp->sends.executed) {
        await_answer(qp);
    }
    for (int steps = 0; steps < STEPS_IN_A_TURN; steps++) {
        const struct request *request = next_request(qp);
        if (!request || qp->sends.executed >= qp->ignored_from)
            return;
        if (!run_request(qp, request, responder, is_answered))
            break;
    }
    wake_by(0);
}
