// Queues asynchronous and completion events. A notifier's descriptor is readable while it has one.
#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "fabric.h"

struct event {
    enum ibv_event_type type;
    void *object;
    struct debt *debt;
    TAILQ_ENTRY(event) link;
};

int open_notifier(struct context *context, struct notifier *notifier) {
    notifier->descriptor = eventfd(0, EFD_CLOEXEC);
    MUST(notifier->descriptor >= 0);
    TAILQ_INIT(&notifier->events);
    LIST_INSERT_HEAD(&context->notifiers, notifier, in_context);
    return notifier->descriptor;
}

void add_event(struct notifier *notifier, enum ibv_event_type type, void *object, struct debt *debt) {
    struct event *event = malloc(sizeof *event);
    MUST(event);
    *event = (struct event){type, object, .debt = debt};
    TAILQ_INSERT_TAIL(&notifier->events, event, link);
    notifier->pending++;
    MUST(eventfd_write(notifier->descriptor, 1) == 0);
}

static void remove_event(struct notifier *notifier, struct event *event) {
    TAILQ_REMOVE(&notifier->events, event, link);
    free(event);
    // Only the fabric reads the descriptor, so this cannot block.
    if (notifier->pending == 1)
        MUST(eventfd_read(notifier->descriptor, &(eventfd_t){0}) == 0);
    notifier->pending--;
}

struct answer take_event(struct notifier *notifier) {
    struct event *event = TAILQ_FIRST(&notifier->events);
    if (!event)
        return (struct answer){EAGAIN, .descriptor = -1};
    struct answer answer = {0, -1, event->type, event->object, event->debt};
    event->debt->events++;
    remove_event(notifier, event);
    return answer;
}

// NULL stands for every object.
void drop_events(struct notifier *notifier, const void *object) {
    for (struct event *event = TAILQ_FIRST(&notifier->events), *next; event; event = next) {
        next = TAILQ_NEXT(event, link);
        if (!object || event->object == object)
            remove_event(notifier, event);
    }
}

void close_notifier(struct notifier *notifier) {
    drop_events(notifier, NULL);
    close(notifier->descriptor);
    LIST_REMOVE(notifier, in_context);
}

void raise_on_port(const struct adapter *adapter, enum ibv_event_type type) {
    struct context *context;
    LIST_FOREACH (context, &contexts, in_fabric)
        if (context->adapter == adapter && !context->is_dead)
            add_event(&context->notifier, type, NULL, &context->debt);
}

void raise_on_qp(struct qp *qp, enum ibv_event_type type) {
    struct context *context = context_of(qp->verbs.context);
    if (!context->is_dead)
        add_event(&context->notifier, type, qp, &qp->debt);
}

static void report_on_cq(struct cq *cq) {
    struct channel *channel = (struct channel *)cq->verbs.channel;
    if (cq->is_event_due && atomic_exchange(&cq->is_event_due, false) && channel)
        add_event(&channel->notifier, 0, cq, &cq->debt);
    if (cq->is_overrun && !cq->is_broken) {
        break_cq(cq);
        // Its queue pairs have now flushed work into other completion queues.
        wake_by(0);
    }
}

void report_on_cqs(void) {
    struct context *context;
    struct cq *cq;
    LIST_FOREACH (context, &contexts, in_fabric)
        LIST_FOREACH (cq, &context->cqs, in_context)
            report_on_cq(cq);
}
