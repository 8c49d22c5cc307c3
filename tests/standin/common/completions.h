// Ends work requests, and reports them to their completion queues.
#pragma once

#include "keys.h"

// Returns a completion in which only the status and the flags are defined.
struct ibv_wc blank_completion(enum ibv_wc_status status);

// Completes the oldest request that has not been completed.
void complete_send(struct qp *qp, enum ibv_wc_status status);

bool has_receive(const struct qp *qp);
// Finds where a message of this length goes, in the next receive.
enum ibv_wc_status find_receive_buffer(const struct qp *qp, uint64_t length, struct memory *found);
// Completes the next receive. `wc` has the status, the length and what is known of the origin.
void complete_receive(struct qp *qp, struct ibv_wc wc, bool is_solicited);

// Flushes what a queue pair in the state SQE or ERR still holds.
void flush(struct qp *qp);
