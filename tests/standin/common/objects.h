// The objects of libibverbs, which live in the shared world. Each starts with the structure that its owner
// sees. As with a real adapter, the owner adds work to rings and takes completions from them, and the fabric
// does the rest. A lock here only orders the owner's threads.
#pragma once

#include <sys/queue.h>

#include "world.h"

enum {
    MAX_PIECES = 4,
    MAX_DEPTH = 16384,
    MAX_CQ_DEPTH = 1 << 20,
    MAX_READS = 16,
    MAX_MESSAGE = 1 << 30,
    GRH_LENGTH = 40,
    // This fills whatever the manual leaves undefined.
    POISON = 0xdb,
};

// The events that wait behind one descriptor. Only `pending` means anything outside the fabric.
struct notifier {
    atomic_uint pending;
    int descriptor;
    TAILQ_HEAD(, event) events;
    LIST_ENTRY(notifier) in_context;
};

// The events of one object that its owner has taken and not yet acknowledged.
struct debt {
    atomic_int events;
    _Atomic pid_t last_taker;
};

struct context {
    struct verbs_context verbs;
    struct ibv_device device;
    struct adapter *adapter;
    struct standin_counts *counts;
    int rank;
    // These are its owner's process id as it sees it, and as the fabric does.
    pid_t own_pid, pid;
    atomic_int users;
    // Its device has died under it.
    atomic_bool is_dead;
    // A copy has found that its owner has ended.
    bool is_orphaned;
    bool is_destroyed;
    // The fabric will look at the queues without a further doorbell.
    atomic_bool has_rung;
    struct notifier notifier;
    struct debt debt;
    LIST_HEAD(, notifier) notifiers;
    LIST_HEAD(, cq) cqs;
    LIST_HEAD(, qp) qps;
    LIST_HEAD(, srq) srqs;
    LIST_ENTRY(context) in_fabric;
};

struct channel {
    struct ibv_comp_channel verbs;
    atomic_int users;
    struct notifier notifier;
    bool is_destroyed;
};

struct pd {
    struct ibv_pd verbs;
    atomic_int users;
    bool is_destroyed;
};

struct mr {
    ON_ITS_OWN_LINE struct ibv_mr verbs;
    uint64_t iova;
    // Its owner has the first byte here. For a dma-buf that is a mapping of our own.
    char *bytes;
    bool is_dmabuf;
    unsigned access;
    atomic_bool is_destroyed;
};

struct ah {
    struct ibv_ah verbs;
    struct ibv_ah_attr route;
    // With modelled times there are no faults, so this is looked up once.
    struct adapter *destination;
    atomic_bool is_destroyed;
};

struct completion {
    struct ibv_wc wc;
    struct qp *qp;
    // Polling a send's completion frees the send queue up to here. It is 0 for a receive.
    uint64_t sends_done;
};

enum arming { UNARMED, ARMED, ARMED_FOR_SOLICITED };

struct cq {
    struct ibv_cq verbs;
    struct completion *slots;
    _Atomic uint64_t added, polled;
    _Atomic enum arming arming;
    // The fabric turns these two into events.
    atomic_bool is_event_due, is_overrun;
    atomic_bool is_broken;
    bool is_destroyed;
    struct debt debt;
    // The queue pairs that report here. These lists are the owner's.
    LIST_HEAD(, qp) senders, receivers;
    LIST_ENTRY(cq) in_context;
};

struct pieces {
    int count;
    struct ibv_sge list[MAX_PIECES];
};

struct receive {
    uint64_t id;
    struct pieces pieces;
};

// A slot is free again only once its completion has been polled.
struct receive_queue {
    pthread_mutex_t lock;
    struct pd *pd;
    struct receive *slots;
    uint32_t depth, max_pieces;
    _Atomic uint64_t posted, taken, retired;
};

struct srq {
    struct ibv_srq verbs;
    struct receive_queue queue;
    atomic_int users;
    atomic_bool is_broken;
    bool is_destroyed;
    struct debt debt;
    LIST_ENTRY(srq) in_context;
};

struct request {
    uint64_t id;
    enum ibv_wr_opcode opcode;
    unsigned flags;
    uint64_t length;
    // This is when the fabric may run it. With modelled times it is when it completes.
    int64_t due;
    uint64_t remote_address;
    uint32_t remote_key, remote_qp, remote_qkey;
    struct ah *ah;
    // An inline request has none.
    struct pieces pieces;
    char inline_bytes[];
};

// Each request passes the four counts in turn.
struct send_queue {
    pthread_mutex_t lock;
    char *slots;
    size_t stride;
    _Atomic uint64_t posted, executed, completed, retired;
};

// How far an RC queue pair has come with its oldest requests.
struct requester {
    // So much of the next request has been moved.
    uint64_t offset;
    // These are 0 unless it is waiting for an answer, or for the peer to post a receive.
    int64_t times_out_at, resumes_at;
    int retries, rnr_retries;
    // A packet has been lost, so the peer would ignore later ones.
    bool awaits_retry;
};

struct qp {
    struct ibv_qp verbs;
    _Atomic enum ibv_qp_state state;
    // The two PSNs advance by one for each request.
    struct ibv_qp_attr attributes;
    bool signals_all, is_established, is_spent, is_destroyed;
    struct receive_queue *receives;
    // These three serve modelled times.
    struct inbox *inbox;
    struct qp *peer;
    bool has_sent;
    struct debt debt;
    LIST_ENTRY(qp) in_context, in_send_cq, in_receive_cq;
    ON_ITS_OWN_LINE struct send_queue sends;
    struct requester requester;
    // The fabric never runs the request with this number.
    _Atomic uint64_t ignored_from;
    // With modelled times, its last packet leaves then.
    int64_t sent_until;
    struct receive_queue own_receives;
};

static inline struct context *context_of(struct ibv_context *context) {
    return (struct context *)((char *)context - offsetof(struct context, verbs.context));
}

static inline struct adapter *adapter_of(const struct qp *qp) {
    return context_of(qp->verbs.context)->adapter;
}

static inline struct request *request_at(const struct qp *qp, uint64_t number) {
    return (struct request *)(qp->sends.slots + number % qp->attributes.cap.max_send_wr * qp->sends.stride);
}

static inline bool is_receiving(const struct qp *qp) {
    enum ibv_qp_state state = qp->state;
    return state == IBV_QPS_RTR || state == IBV_QPS_RTS || state == IBV_QPS_SQE;
}

// What an asynchronous event is about.
enum subject { OF_PORT, OF_CQ, OF_SRQ, OF_QP };

static inline enum subject subject_of(enum ibv_event_type event) {
    if (event == IBV_EVENT_CQ_ERR)
        return OF_CQ;
    if (event == IBV_EVENT_SRQ_ERR || event == IBV_EVENT_SRQ_LIMIT_REACHED)
        return OF_SRQ;
    return event < IBV_EVENT_DEVICE_FATAL || event == IBV_EVENT_QP_LAST_WQE_REACHED ? OF_QP : OF_PORT;
}

static inline int bytes_of_mtu(enum ibv_mtu mtu) {
    return 128 << mtu;
}
