// Completion channels and asynchronous events.
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include "library.h"

// Another thread gets this long to acknowledge an event.
static const int64_t acknowledgement_patience = (int64_t)20 * SECOND;

// Waits as a read of the descriptor would.
static int take_event(struct ibv_context *context, struct notifier *notifier, int descriptor,
                      struct answer *answer) {
    for (;;) {
        *answer = (struct answer){.error = EAGAIN};
        if (notifier->pending > 0)
            *answer = call_fabric(context, (struct call){TAKE_EVENT, .object = notifier});
        if (!answer->error) {
            answer->debt->last_taker = gettid();
            return 0;
        }
        if (answer->error != EAGAIN || fcntl(descriptor, F_GETFL) & O_NONBLOCK) {
            errno = answer->error;
            return -1;
        }
        if (poll(&(struct pollfd){descriptor, POLLIN, 0}, 1, -1) < 0)
            return -1;
    }
}

static void acknowledge(struct debt *debt, int count) {
    // This thread may now destroy the object while another still has an event.
    atomic_compare_exchange_strong(&debt->last_taker, &(pid_t){gettid()}, 0);
    if (atomic_fetch_sub(&debt->events, count) < count)
        debt->events = complain(0, "more events have been acknowledged than were taken");
}

void settle(struct debt *debt, const char *caller) {
    for (int64_t end = now() + acknowledgement_patience; debt->events > 0; usleep(100))
        if (debt->last_taker == gettid() || now() > end) {
            complain(0, "%s would wait for ever, since an event has not been acknowledged", caller);
            return;
        }
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    struct context *device = context_of(context);
    REFUSE_DESTROYED(device, NULL);
    if (device->is_dead)
        return failure(EIO);
    struct channel *channel = allocate_shared(sizeof *channel);
    struct answer answer = call_fabric(context, (struct call){ADD_CHANNEL, .object = channel});
    if (answer.error)
        return failure(answer.error);
    channel->verbs = (struct ibv_comp_channel){.context = context, .fd = answer.descriptor};
    device->users++;
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    struct channel *completion_channel = (struct channel *)channel;
    REFUSE_DESTROYED(completion_channel, EINVAL);
    if (completion_channel->users > 0)
        return complain(EBUSY, "ibv_destroy_comp_channel: a completion queue still uses it");
    int error = call_fabric(channel->context, (struct call){REMOVE_CHANNEL, .object = channel}).error;
    if (error)
        return error;
    completion_channel->is_destroyed = true;
    context_of(channel->context)->users--;
    return close(channel->fd);
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context) {
    struct answer answer;
    if (take_event(channel->context, &((struct channel *)channel)->notifier, channel->fd, &answer) != 0)
        return -1;
    *cq = answer.object;
    *cq_context = (*cq)->cq_context;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int nevents) {
    acknowledge(&((struct cq *)cq)->debt, (int)nevents);
}

// A port's event does not name its context, so a thread's events are taken to be of the last that it asked.
static _Thread_local struct debt *port_debt;

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    struct answer answer;
    if (take_event(context, &context_of(context)->notifier, context->async_fd, &answer) != 0)
        return -1;
    memset(event, POISON, sizeof *event);
    event->event_type = answer.event;
    if (answer.object)
        event->element.qp = answer.object;
    else
        port_debt = answer.debt;
    if (!answer.object && answer.event != IBV_EVENT_DEVICE_FATAL)
        event->element.port_num = PORT;
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event) {
    switch (subject_of(event->event_type)) {
    case OF_CQ:
        acknowledge(&((struct cq *)event->element.cq)->debt, 1);
        break;
    case OF_SRQ:
        acknowledge(&((struct srq *)event->element.srq)->debt, 1);
        break;
    case OF_QP:
        acknowledge(&((struct qp *)event->element.qp)->debt, 1);
        break;
    case OF_PORT:
        if (port_debt)
            acknowledge(port_debt, 1);
    }
}
