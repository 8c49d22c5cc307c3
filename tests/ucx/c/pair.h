/* Two processes, each with a UCP worker and an endpoint to the other. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>
#include <ucp/api/ucp.h>

#include "../../c/check.h"

struct scenario {
    const char *name;
    void (*run)(void);
    struct scenario *next;
};

void add_scenario(struct scenario *scenario);

/* Begins the definition of a scenario, which the command line can then name. */
#define SCENARIO(name)                                                                                       \
    static void name(void);                                                                                  \
    __attribute__((constructor)) static void add_##name(void) {                                              \
        static struct scenario scenario = {#name, name, NULL};                                               \
        add_scenario(&scenario);                                                                             \
    }                                                                                                        \
    static void name(void)

enum { TAG = 7, LONG_MESSAGE = 4 << 20, SIZE_COUNT = 18 };

/* These lie around the limits of the protocols, and rise to LONG_MESSAGE. */
extern const size_t sizes[SIZE_COUNT];

struct side {
    /* Zero in the child. */
    pid_t child;
    int socket;
    bool sleeps;
    /* It must be set before the context is made. */
    bool lacks_atomics;
    ucp_context_h context;
    ucp_worker_h worker;
    char theirs[8192];
    /* Unless this is set before connecting, the endpoint has UCP_ERR_HANDLING_MODE_PEER. */
    bool ignores_errors;
    ucp_ep_h ep;
    /* What the error handler was given, or UCS_OK. */
    ucs_status_t failure;
};

/* Returns in both processes: true in the parent. Neither has a worker yet. */
bool pair_fork(struct side *side, bool sleeps);
void pair_make_context(struct side *side);

/* Gives the side a worker, and swaps its address with the other process. */
void pair_make_worker(struct side *side);

/* Does those three. */
bool pair_open(struct side *side, bool sleeps);
void pair_connect(struct side *side);

/* Makes the endpoint from parameters that say where it leads. */
void pair_connect_by(struct side *side, ucp_ep_params_t params);

/* A barrier over the socket, which makes progress meanwhile. */
void pair_meet(struct side *side);

/* Opens and connects. */
void pair_start(struct side *side, bool sleeps);

/* Makes progress once, or sleeps until there may be some to make. */
void pair_step(struct side *side);

ucs_status_t pair_wait(struct side *side, ucs_status_ptr_t request);

ucs_status_ptr_t pair_send(struct side *side, const void *bytes, size_t size);
ucs_status_ptr_t pair_receive(struct side *side, void *bytes, size_t size);
ucs_status_t pair_flush(struct side *side);

/* Closes the endpoint, and cancels what it has under way. */
void pair_abandon(struct side *side);

/* These two move a pattern that depends on `seed`, and check every byte. */
void pair_send_pattern(struct side *side, size_t size, unsigned seed);
void pair_receive_pattern(struct side *side, size_t size, unsigned seed);

/* Allocated. */
unsigned char *pattern(size_t size, unsigned seed);

/* The parent fails unless a child that has not been killed succeeds. */
void pair_finish(struct side *side);
