// How a process calls the fabric, as it would the kernel. The fabric does one thing at a time, so when a call
// returns, no work is half done.
#pragma once

#include "objects.h"

#define FABRIC_SOCKET WORLD_FOLDER "/socket"

enum call_kind {
    // This one alone gets no answer.
    RING_DOORBELL,
    ADD_CONTEXT,
    ADD_CHANNEL,
    ADD_CQ,
    ADD_SRQ,
    ADD_QP,
    REMOVE_CONTEXT,
    REMOVE_CHANNEL,
    REMOVE_CQ,
    REMOVE_SRQ,
    REMOVE_QP,
    REMOVE_MR,
    REMOVE_AH,
    MODIFY_QP,
    TAKE_EVENT,
    SET_CONDITION,
    MAKE_CHANGE,
    RAISE_EVENT,
};

struct call {
    enum call_kind kind;
    void *object;
    int which, value;
    struct ibv_qp_attr attributes;
};

struct answer {
    int error;
    // ADD_CONTEXT and ADD_CHANNEL give the descriptor for events. It is -1 otherwise.
    int descriptor;
    // TAKE_EVENT gives these. A port's event has no object.
    enum ibv_event_type event;
    void *object;
    struct debt *debt;
};

// Both of these return -1 and set errno if they fail.
int connect_to_fabric(void);
int listen_for_calls(void);
struct answer make_call(int connection, struct call call);
void send_answer(int connection, struct answer answer);
