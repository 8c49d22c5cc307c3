// The fabric's loop: it answers calls, notices the end of a process, and runs the queues in between.
#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/param.h>
#include <sys/pidfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../common/inbox.h"
#include "fabric.h"

// With modelled times the owners run their own queues. The fabric only wakes those that sleep, and does so
// seldom, since it takes a processor from the benchmark.
enum { MODELLED_WAKE_INTERVAL = 10 * MILLISECOND };

// There is one for each open device, and for each call of standin.h.
struct connection {
    int socket;
    // A child may keep the socket open, so the process is watched as well.
    int process;
    pid_t pid;
    struct context *context;
    LIST_ENTRY(connection) link;
};

static LIST_HEAD(, connection) connections;
static int watched;
static int64_t next_run = NEVER;

void wake_by(int64_t time) {
    next_run = MIN(next_run, time);
}

static void watch(int descriptor) {
    struct epoll_event interest = {EPOLLIN, {.fd = descriptor}};
    MUST(epoll_ctl(watched, EPOLL_CTL_ADD, descriptor, &interest) == 0);
}

static void accept_connection(int listener) {
    struct ucred peer;
    int socket = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    MUST(socket >= 0 && getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0);
    int process = pidfd_open(peer.pid, 0);
    if (process < 0) {
        MUST(errno != EMFILE && errno != ENOSYS);
        close(socket);
        return;
    }
    struct connection *connection = malloc(sizeof *connection);
    MUST(connection);
    *connection = (struct connection){socket, process, peer.pid, .context = NULL};
    LIST_INSERT_HEAD(&connections, connection, link);
    watch(socket);
    watch(process);
}

static void close_connection(struct connection *connection) {
    if (connection->context)
        remove_context(connection->context);
    close(connection->socket);
    close(connection->process);
    LIST_REMOVE(connection, link);
    free(connection);
}

static void take_call(struct connection *connection) {
    struct call call;
    if (recv(connection->socket, &call, sizeof call, 0) != sizeof call) {
        close_connection(connection);
        return;
    }
    if (call.kind == RING_DOORBELL) {
        connection->context->has_rung = false;
        return;
    }
    if (call.kind == ADD_CONTEXT) {
        connection->context = call.object;
        connection->context->pid = connection->pid;
    }
    struct answer answer = answer_call(connection->context, &call);
    if (call.kind == REMOVE_CONTEXT)
        connection->context = NULL;
    // The caller must find the events that its call has caused.
    report_on_cqs();
    send_answer(connection->socket, answer);
}

static void attend_to(int descriptor) {
    struct connection *connection;
    LIST_FOREACH (connection, &connections, link) {
        if (descriptor == connection->process)
            close_connection(connection);
        else if (descriptor == connection->socket)
            take_call(connection);
        else
            continue;
        return;
    }
}

static void run_queues(struct context *context) {
    struct qp *qp;
    LIST_FOREACH (qp, &context->qps, in_context) {
        if (qp->state == IBV_QPS_ERR || qp->state == IBV_QPS_SQE)
            flush(qp);
        else if (qp->sends.completed == qp->sends.posted || context->adapter->conditions[STANDIN_PAUSED])
            continue;
        else if (qp->verbs.qp_type == IBV_QPT_UD)
            run_datagrams(qp);
        else
            run_reliable(qp);
    }
}

static void wake_if_armed(struct ibv_cq *verbs) {
    struct cq *cq = (struct cq *)verbs;
    if (atomic_exchange(&cq->arming, UNARMED) != UNARMED)
        cq->is_event_due = true;
}

static void wake_sleepers(struct context *context) {
    struct qp *qp;
    LIST_FOREACH (qp, &context->qps, in_context) {
        if (qp->sends.completed < qp->sends.posted)
            wake_if_armed(qp->verbs.send_cq);
        if (next_packet(qp->inbox))
            wake_if_armed(qp->verbs.recv_cq);
    }
}

void serve(int listener, int command) {
    watched = epoll_create1(EPOLL_CLOEXEC);
    watch(listener);
    watch(command);
    for (;;) {
        next_run = world->is_modelled ? now() + MODELLED_WAKE_INTERVAL : NEVER;
        struct context *context;
        LIST_FOREACH (context, &contexts, in_fabric)
            (world->is_modelled ? wake_sleepers : run_queues)(context);
        report_on_cqs();

        int64_t left = next_run - now();
        struct timespec timeout = {MAX(left, 0) / SECOND, MAX(left, 0) % SECOND};
        struct epoll_event ready[64];
        int count = epoll_pwait2(watched, ready, COUNT(ready), next_run == NEVER ? NULL : &timeout, NULL);
        MUST(count >= 0 || errno == EINTR);
        bool has_caller = false;
        for (int index = 0; index < count; index++) {
            if (ready[index].data.fd == command)
                return;
            has_caller |= ready[index].data.fd == listener;
            attend_to(ready[index].data.fd);
        }
        // This comes last, since it may reuse the number of a descriptor that was ready and has been closed.
        if (has_caller)
            accept_connection(listener);
    }
}
