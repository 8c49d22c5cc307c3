// What the tests of the stand-in's own rules share. Each runs in one process, on a host with two adapters.
#pragma once

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "../../c/check.h"
#include "../standin.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define DEVICE(adapter) ((struct standin_device){0, adapter})

enum { QKEY = 0x1234, GRH = 40, BUFFER_SIZE = 1 << 20, DEPTH = 4, POISON = 0xdb };
enum { FULL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE };

void register_rule(const char *file, const char *name, void (*run)(void));

#define RULE(function)                                                                                       \
    static void function(void);                                                                              \
    __attribute__((constructor)) static void register_##function(void) {                                     \
        register_rule(__FILE__, #function, function);                                                        \
    }                                                                                                        \
    static void function(void)

// Checks that the stand-in has complained in these words. A complaint that no test takes fails the run.
#define COMPLAINED(part) CHECK(has_complained(part))
bool has_complained(const char *part);

// Gives the host two adapters of this profile. Without it they are mlx5 on InfiniBand.
void use_profile(const char *profile);

// Zero picks what most tests want.
struct options {
    enum ibv_qp_type type;
    bool has_srq, takes_first_pkey;
    int cq_depth, max_inline;
    int timeout, retry_count, rnr_retry, rnr_timer;
};

// One queue pair, with one completion queue and one region.
struct end {
    struct options options;
    int adapter;
    struct ibv_context *context;
    struct ibv_comp_channel *channel;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    unsigned char *bytes;
    // These lead to the other end.
    struct ibv_ah *ah;
    uint32_t remote_qp, remote_key;
    uint64_t remote_address;
};

// These are on the adapters 0 and 1.
extern struct end a, b;

struct ibv_context *open_adapter(int adapter);
// The queue pair is left in the state RESET.
struct end open_end(int adapter, struct options options);
struct ibv_qp *create_qp(const struct end *end);
int move_to(struct ibv_qp *qp, enum ibv_qp_state state, struct ibv_qp_attr attributes, int mask);
int initialise(const struct end *end);
struct ibv_ah_attr route_between(int from, int to);
// Takes `end` from RESET to RTS.
void connect_to(struct end *end, const struct end *other);
// These open and connect `a` and `b`.
#define OPEN_UD(...) open_both((struct options){.type = IBV_QPT_UD, __VA_ARGS__})
#define OPEN_RC(...) open_both((struct options){.type = IBV_QPT_RC, __VA_ARGS__})
void open_both(struct options options);
enum ibv_qp_state state_of(const struct end *end);

// A request for the first bytes of both regions, valid until the next call. It is signalled.
struct ibv_send_wr *request(const struct end *end, enum ibv_wr_opcode opcode, uint32_t length);
int post(const struct end *end, struct ibv_send_wr *wr);
int post_receive(const struct end *end, uint32_t length);
struct ibv_wc await_completion(const struct end *end);
// Posts a request, and returns the status of the next completion.
enum ibv_wc_status run(const struct end *end, struct ibv_send_wr *wr);
// Whether a datagram from `a` reaches `b`, which must have a receive posted.
bool datagram_arrives(void);
// Returns once the fabric has had every chance to run what has been posted.
void let_fabric_run(void);
bool has_no_completion(const struct end *end);

bool is_readable(int descriptor, int milliseconds);
// Waits for the next asynchronous event, and acknowledges it.
enum ibv_event_type await_event(const struct end *end);
bool is_all(const unsigned char *bytes, size_t length, unsigned char value);
double now(void);
