// Runs the send queue of a UD queue pair.
#include <inttypes.h>
#include <stdlib.h>

#include "fabric.h"

enum { DATAGRAMS_IN_A_TURN = 32, LARGEST_MTU = 4096 };

// Returns the queue pair at which the datagram arrives, or NULL if it is lost on the way.
static struct qp *route_datagram(const struct qp *qp, const struct request *request) {
    const struct adapter *from = adapter_of(qp), *to = follow_route(from, &request->ah->route);
    if (!to || !carries_packets(from) || !carries_packets(to) || request->ah->is_destroyed ||
        request->length > (uint64_t)to->profile.mtu ||
        random() % 100 < from->conditions[STANDIN_DATAGRAM_LOSS])
        return NULL;
    struct qp *receiver = find_receiver(qp, to, request->remote_qp);
    return receiver && receiver->attributes.qkey == request->remote_qkey ? receiver : NULL;
}

static void deliver(const struct qp *qp, const struct request *request, const struct memory *payload,
                    struct qp *receiver) {
    if (!has_receive(receiver)) {
        context_of(receiver->verbs.context)->counts->ud_drops++;
        return;
    }
    uint8_t bytes[GRH_LENGTH + LARGEST_MTU];
    uint64_t length = GRH_LENGTH + request->length;
    struct memory buffer;
    struct ibv_wc wc = blank_completion(find_receive_buffer(receiver, length, &buffer));
    if (wc.status != IBV_WC_SUCCESS) {
        complete_receive(receiver, wc, false);
        enter_error_state(receiver);
        return;
    }
    describe_origin(qp, &request->ah->route, bytes, &wc);
    wc.byte_len = length;
    buffer = part_of(&buffer, 0, length);
    if (copy_payload(qp, request, payload, 0, request->length, bytes + GRH_LENGTH) &&
        copy_to(receiver, &buffer, bytes))
        complete_receive(receiver, wc, request->flags & IBV_SEND_SOLICITED);
}

static enum ibv_wc_status send_datagram(const struct qp *qp, const struct request *request) {
    struct adapter *adapter = adapter_of(qp);
    struct memory payload;
    if (adapter->conditions[STANDIN_FAILING_DATAGRAMS] > 0) {
        adapter->conditions[STANDIN_FAILING_DATAGRAMS]--;
        return IBV_WC_LOC_QP_OP_ERR;
    }
    if (request->length > (uint64_t)adapter->profile.mtu)
        return complain(IBV_WC_LOC_LEN_ERR, "a datagram of %" PRIu64 " bytes exceeds the MTU",
                        request->length);
    if (!find_payload(qp, request, &payload))
        return IBV_WC_LOC_PROT_ERR;
    struct qp *receiver = route_datagram(qp, request);
    if (receiver)
        deliver(qp, request, &payload, receiver);
    return IBV_WC_SUCCESS;
}

// The receive queue works on, except on an adapter that has no such state.
static void stop_sending(struct qp *qp, enum ibv_wc_status status) {
    qp->state = IBV_QPS_SQE;
    complete_send(qp, status);
    flush(qp);
    if (adapter_of(qp)->profile.cannot_recover)
        enter_error_state(qp);
}

void run_datagrams(struct qp *qp) {
    for (int count = 0; count < DATAGRAMS_IN_A_TURN; count++) {
        const struct request *request = next_request(qp);
        if (!request)
            return;
        enum ibv_wc_status status = send_datagram(qp, request);
        // A datagram to itself may have made the queue pair fail, which has flushed the request.
        if (qp->state != IBV_QPS_RTS)
            return;
        if (status != IBV_WC_SUCCESS) {
            stop_sending(qp, status);
            return;
        }
        complete_send(qp, status);
    }
    wake_by(0);
}
