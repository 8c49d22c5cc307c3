// What the files of the stand-in libibverbs share. Only what libibverbs.map lists is exported.
#pragma once

#include <errno.h>

#include "../common/calls.h"
#include "../common/completions.h"
#include "../common/routes.h"

// The header turns these into calls of its inline functions.
#undef ibv_query_port
#undef ibv_reg_mr

// Leaves the calling function with this result if the object is one that has been destroyed.
#define REFUSE_DESTROYED(object, result)                                                                     \
    do {                                                                                                     \
        if ((object)->is_destroyed) {                                                                        \
            errno = complain(EINVAL, "%s: the %s has been destroyed", __func__, #object);                    \
            return result;                                                                                   \
        }                                                                                                    \
    } while (0)

// This is for the calls that return an object.
static inline void *failure(int error) {
    errno = error;
    return NULL;
}

// ---- devices.c

struct answer call_fabric(struct ibv_context *verbs, struct call call);
void log_call(const struct context *context, enum standin_verb verb, size_t bytes);

// ---- addresses.c

// Checks a route, and takes the time to find the neighbour. Returns 0 or an error.
int resolve_route(struct context *context, const struct ibv_ah_attr *route);

// ---- events.c

// Waits until the events of an object have been acknowledged.
void settle(struct debt *debt, const char *caller);

// ---- completion_queues.c

int poll_cq(struct ibv_cq *verbs, int room, struct ibv_wc *wcs);
int req_notify_cq(struct ibv_cq *verbs, int solicited_only);
// Removes the completions of a queue pair that have not been polled.
void purge_completions(struct cq *cq, const struct qp *qp);

// ---- posting.c

int post_send(struct ibv_qp *verbs, struct ibv_send_wr *first, struct ibv_send_wr **refused);
int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *first, struct ibv_recv_wr **refused);
int post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *first, struct ibv_recv_wr **refused);

// ---- model.c

// These spin until a call that began at `start` has taken its modelled time.
void charge_registration(int64_t start, size_t length);
void charge_deregistration(int64_t start, size_t length);
// Starts the requests that have been posted. The caller has locked the send queue.
void start_modelled_requests(struct qp *qp);
// Completes what is due. The caller has locked the completion queue.
void run_modelled_queues(struct cq *cq);
