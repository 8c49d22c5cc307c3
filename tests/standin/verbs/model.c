// Modelled times, for benchmarks. Each process runs its own queues, in the calls that post and poll, and
// holds each effect back until the model says that it is due. The clock is the real one, so the caller's own
// work counts too.
//
// Sends are copied, since they carry the caller's protocol. RDMA is checked and timed, but moves nothing:
// no processor here copies as fast as the link.
#include <sys/param.h>

#include "../common/inbox.h"
#include "library.h"

enum {
    // From the post at one end to the completion of a short message at the other.
    LATENCY = 1000,
    // A request takes the adapter at least this long, however short it is.
    REQUEST_TIME = 30,
    // UCX assumes this, and the time for each byte.
    REGISTRATION_TIME = 16 * MICROSECOND,
    // A datagram has this much header beyond that of a connection's packet.
    DATAGRAM_HEADER = 8,
};
static const double registration_time_of_a_byte = 0.06;

static int64_t registration_time(size_t length) {
    return REGISTRATION_TIME + (int64_t)(registration_time_of_a_byte * (double)length);
}

static void spin_until(int64_t time) {
    while (now() < time)
        continue;
}

void charge_registration(int64_t start, size_t length) {
    spin_until(start + registration_time(length));
}

void charge_deregistration(int64_t start, size_t length) {
    spin_until(start + registration_time(length) / 2);
}

static int64_t time_on_link(const struct qp *qp, const struct adapter *other, const struct request *request) {
    const struct profile *profile = &adapter_of(qp)->profile;
    uint64_t mtu = request->ah ? profile->mtu : bytes_of_mtu(qp->attributes.path_mtu);
    uint64_t packets = MAX(1, howmany(request->length, mtu));
    uint64_t bytes =
        request->length + packets * profile->packet_overhead + (request->ah ? DATAGRAM_HEADER : 0);
    return MAX(REQUEST_TIME, (int64_t)howmany(bytes * 8, MIN(profile->gigabits, other->profile.gigabits)));
}

// Takes the link for `duration`, from `earliest` or as soon after that as it is free. Returns the end.
static int64_t reserve(_Atomic int64_t *taken_until, int64_t earliest, int64_t duration) {
    int64_t seen = *taken_until;
    while (!atomic_compare_exchange_weak(taken_until, &seen, MAX(seen, earliest) + duration))
        continue;
    return MAX(seen, earliest) + duration;
}

// An adapter takes its queue pairs in turn, packet by packet. So a send does not wait for the RDMA that is
// under way, unless that is a write in its own queue. It only delays the RDMA that starts later.
static int64_t time_send(struct qp *qp, int64_t start, int64_t duration) {
    struct adapter *adapter = adapter_of(qp);
    reserve(&adapter->busy_until, start, duration);
    qp->sent_until = MAX(qp->sent_until + duration, reserve(&adapter->sending_until, start, duration));
    return qp->sent_until + LATENCY;
}

// Returns when the requester sees the completion.
static int64_t time_rdma(struct qp *qp, const struct request *request, struct adapter *other, int64_t start) {
    int64_t duration = time_on_link(qp, other, request);
    start = MAX(start, qp->sent_until);
    if (request->opcode == IBV_WR_RDMA_READ)
        return reserve(&other->busy_until, start + LATENCY, duration) + LATENCY;
    qp->sent_until = reserve(&adapter_of(qp)->busy_until, start, duration);
    return qp->sent_until + 2 * LATENCY;
}

// Returns false if the receiver's inbox is full, which holds the sender back as a lossless link would.
static bool start_send(struct qp *qp, struct request *request, const struct memory *payload,
                       const struct qp *receiver, int64_t start) {
    if (request->length > (request->ah ? (uint64_t)adapter_of(qp)->profile.mtu : LONGEST_PACKET))
        give_up("a send is too long for its queue pair, or for the model");
    // In a benchmark, a queue pair has one peer.
    if (!qp->has_sent) {
        qp->has_sent = true;
        touch_shared(receiver->inbox, sizeof *receiver->inbox);
    }
    struct packet *packet = reserve_packet(receiver->inbox, request->length);
    if (!packet)
        return false;
    int64_t arrival = time_send(qp, start, time_on_link(qp, adapter_of(receiver), request));
    char *end = packet->bytes;
    if (request->flags & IBV_SEND_INLINE)
        memcpy(end, request->inline_bytes, request->length);
    for (int index = 0; index < payload->count; index++)
        end = mempcpy(end, payload->list[index].iov_base, payload->list[index].iov_len);
    packet->due = arrival;
    packet->sender = qp;
    packet->ah = request->ah;
    packet->is_solicited = request->flags & IBV_SEND_SOLICITED;
    publish_packet(receiver->inbox, packet);
    request->due = request->ah ? arrival - LATENCY : arrival + LATENCY;
    return true;
}

static struct qp *find_peer(struct qp *qp, const struct request *request) {
    if (request->ah)
        return find_receiver(qp, request->ah->destination, request->remote_qp);
    if (!qp->peer)
        qp->peer = find_responder(qp, follow_route(adapter_of(qp), &qp->attributes.ah_attr));
    return qp->peer && is_receiving(qp->peer) ? qp->peer : NULL;
}

// Returns false if the request must wait. One that cannot succeed puts the queue pair in the error state.
static bool start_request(struct qp *qp, struct request *request, int64_t start) {
    struct memory own, theirs;
    struct qp *peer = find_peer(qp, request);
    bool is_send = request->opcode == IBV_WR_SEND;
    if (!peer)
        // A datagram is lost, and a connection waits for its other end.
        return request->ah;
    if (!find_payload(qp, request, &own) || !(is_send || find_remote(peer, request, &theirs))) {
        qp->state = IBV_QPS_ERR;
        return false;
    }
    if (is_send)
        return start_send(qp, request, &own, peer, start);
    request->due = time_rdma(qp, request, adapter_of(peer), start);
    return true;
}

void start_modelled_requests(struct qp *qp) {
    int64_t start = now();
    for (uint64_t next = qp->sends.executed; next < qp->sends.posted && qp->state == IBV_QPS_RTS; next++) {
        if (!start_request(qp, request_at(qp, next), start))
            return;
        atomic_store_explicit(&qp->sends.executed, next + 1, memory_order_release);
    }
}

// A poll that finds nothing on its way does not read the clock, and any other reads it once.
static bool is_due(int64_t due, int64_t *time) {
    if (!*time)
        *time = now();
    return due <= *time;
}

static void complete_sends(struct qp *qp, int64_t *time) {
    struct send_queue *sends = &qp->sends;
    if (sends->executed < sends->posted || qp->state == IBV_QPS_ERR) {
        pthread_mutex_lock(&sends->lock);
        start_modelled_requests(qp);
        while (qp->state == IBV_QPS_ERR && sends->completed < sends->posted)
            complete_send(qp, IBV_WC_WR_FLUSH_ERR);
        pthread_mutex_unlock(&sends->lock);
    }
    while (sends->completed < sends->executed && is_due(request_at(qp, sends->completed)->due, time))
        complete_send(qp, IBV_WC_SUCCESS);
}

static void scatter(const struct memory *buffer, uint64_t offset, const void *bytes, uint64_t length) {
    struct memory part = part_of(buffer, offset, length);
    for (int index = 0; index < part.count; bytes = (const char *)bytes + part.list[index++].iov_len)
        memcpy(part.list[index].iov_base, bytes, part.list[index].iov_len);
}

static void deliver(struct qp *qp, const struct packet *packet) {
    uint8_t header[GRH_LENGTH];
    uint32_t header_length = packet->ah ? GRH_LENGTH : 0;
    struct memory buffer;
    struct ibv_wc wc = blank_completion(find_receive_buffer(qp, header_length + packet->length, &buffer));
    if (packet->ah)
        describe_origin(packet->sender, &packet->ah->route, header, &wc);
    scatter(&buffer, 0, header, header_length);
    scatter(&buffer, header_length, packet->bytes, packet->length);
    wc.byte_len = header_length + packet->length;
    complete_receive(qp, wc, packet->is_solicited);
}

// An adapter would have delivered more, but the caller should not pay for them all in one poll.
enum { DELIVERIES_IN_A_POLL = 16 };

static void complete_receives(struct qp *qp, int64_t *time) {
    while (qp->state == IBV_QPS_ERR && !qp->verbs.srq && has_receive(qp))
        complete_receive(qp, blank_completion(IBV_WC_WR_FLUSH_ERR), false);
    for (int count = 0; count < DELIVERIES_IN_A_POLL; count++) {
        const struct packet *packet = next_packet(qp->inbox);
        if (!packet || !is_receiving(qp) || !is_due(packet->due, time))
            return;
        pthread_mutex_lock(&qp->receives->lock);
        bool has_room = has_receive(qp);
        if (has_room)
            deliver(qp, packet);
        pthread_mutex_unlock(&qp->receives->lock);
        // A connection's message waits for a receive, and a datagram does not.
        if (!has_room && !packet->ah)
            return;
        remove_packet(qp->inbox, packet);
    }
}

void run_modelled_queues(struct cq *cq) {
    int64_t time = 0;
    struct qp *qp;
    LIST_FOREACH (qp, &cq->senders, in_send_cq)
        complete_sends(qp, &time);
    LIST_FOREACH (qp, &cq->receivers, in_receive_cq)
        complete_receives(qp, &time);
}
