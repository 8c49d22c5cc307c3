// The fabric is one process with one thread. It stands for every adapter, for the links between them and for
// their drivers, so it works on while the owner of a queue is stopped.
#pragma once

#include "../common/calls.h"
#include "../common/completions.h"
#include "../common/routes.h"

#define NEVER INT64_MAX

// ---- server.c

// Serves calls and runs the queues until the process with this descriptor has ended.
void serve(int listener, int command);
// Has the queues run again by that time.
void wake_by(int64_t time);

// ---- objects.c

// These are the open ones.
extern LIST_HEAD(contexts, context) contexts;

struct answer answer_call(struct context *context, const struct call *call);
void remove_context(struct context *context);

// ---- events.c

// Returns its descriptor.
int open_notifier(struct context *context, struct notifier *notifier);
void close_notifier(struct notifier *notifier);
void add_event(struct notifier *notifier, enum ibv_event_type type, void *object, struct debt *debt);
struct answer take_event(struct notifier *notifier);
// Withdraws the events of an object that have not been taken.
void drop_events(struct notifier *notifier, const void *object);
void raise_on_port(const struct adapter *adapter, enum ibv_event_type type);
void raise_on_qp(struct qp *qp, enum ibv_event_type type);
// Tells the owners of the completion queues what has become of them.
void report_on_cqs(void);

// ---- states.c

int modify_qp(struct qp *qp, const struct ibv_qp_attr *attributes, int mask);
void enter_error_state(struct qp *qp);
// Raises the event and enters the error state, unless the queue pair is idle or has failed already.
void fail_qp(struct qp *qp, enum ibv_event_type event);
void break_cq(struct cq *cq);
void break_srq(struct srq *srq);

// ---- faults.c

void set_condition(struct adapter *adapter, enum standin_condition condition, int value);
void make_change(struct adapter *adapter, enum standin_change change);
void raise_event(const struct adapter *adapter, enum ibv_event_type event, enum ibv_qp_type type);

// ---- datagrams.c and reliable.c

// Each does a bounded amount of a queue pair's work.
void run_datagrams(struct qp *qp);
void run_reliable(struct qp *qp);

// ---- copies.c

enum { LONGEST_COPY = 256 << 10 };

// These copy all of `memory`, which is in the owner of `qp`. They fail if that process has ended.
bool copy_from(const struct qp *qp, const struct memory *memory, void *bytes);
bool copy_to(const struct qp *qp, const struct memory *memory, const void *bytes);
// Copies a part of what a request sends, which is either inline or in `payload`.
bool copy_payload(const struct qp *qp, const struct request *request, const struct memory *payload,
                  uint64_t offset, uint64_t length, void *bytes);
// Returns the next request to run, unless there is none or it must wait.
struct request *next_request(struct qp *qp);
