/* Two processes, each with a UCP worker and an endpoint to the other. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>
#include <ucp/api/ucp.h>

#include "../../c/check.h"

struct side {
    /* Zero in the child. */
    pid_t child;
    int socket;
    bool sleeps;
    ucp_context_h context;
    ucp_worker_h worker;
    char theirs[1024];
    ucp_ep_h ep;
    /* What the error handler was given, or UCS_OK. */
    ucs_status_t failure;
};

/* Returns in both processes: true in the parent. */
bool pair_open(struct side *side, bool sleeps);
void pair_connect(struct side *side);

/* A barrier over the socket, which makes progress meanwhile. */
void pair_meet(struct side *side);

/* Opens and connects. */
void pair_start(struct side *side, bool sleeps);

/* Makes progress once, or sleeps until there may be some to make. */
void pair_step(struct side *side);

ucs_status_t pair_wait(struct side *side, ucs_status_ptr_t request);

ucs_status_ptr_t pair_send(struct side *side, const void *bytes, size_t size);

/* These two move a pattern that depends on `seed`, and check every byte. */
void pair_send_pattern(struct side *side, size_t size, unsigned seed);
void pair_receive_pattern(struct side *side, size_t size, unsigned seed);

/* Allocated. */
unsigned char *pattern(size_t size, unsigned seed);

/* The parent fails unless a child that has not been killed succeeds. */
void pair_finish(struct side *side);
