// Data transfers that check themselves: the completion's fields, every byte, and the guards.
#pragma once

#include <rdma/fi_trigger.h>

#include "buffer.h"
#include "check.h"
#include "node.h"

enum verb { SEND, RECEIVE, WRITE, READ };
// The family of calls: fi_send, fi_sendv, fi_sendmsg or fi_inject, and their like.
enum form { PLAIN, VECTOR, MESSAGE, INJECT };
enum timing { POSTED_FIRST, SENT_FIRST };

// One size for each protocol: inline, one frame, several frames, and rendezvous.
enum { TINY = 8, SMALL = 3000, MEDIUM = 12000, LARGE = 300001, PROTOCOLS = 4 };
extern const size_t protocol_sizes[PROTOCOLS];
// The sizes on both sides of every step from one protocol to the next.
extern const size_t edge_sizes[];
extern const size_t edge_size_count;

// For a receive or a read, this describes the data that is expected to arrive.
struct op {
    enum verb verb;
    enum form form;
    bool untagged;
    fi_addr_t peer;
    // The payload and the remote CQ data both follow from tag and seed.
    uint64_t tag, seed;
    size_t size;
    // FI_REMOTE_CQ_DATA picks the ...data calls. Any other flag implies the MESSAGE form.
    uint64_t flags;
    // Receives: the ignored bits are posted inverted, and the buffer holds size + slack bytes.
    uint64_t ignore;
    bool any_source;
    ptrdiff_t slack;
    // RMA.
    uint64_t key, offset;
    // Where the local buffer is. Device memory is declared where the domain has FI_MR_HMEM.
    enum memory memory;
    bool is_undeclared;
};

// A transfer's address is the context of its operation.
struct transfer {
    union {
        struct fi_context2 context;
        struct fi_triggered_context2 triggered;
    };
    struct op op;
    struct buffer buffer;
    struct entry entry;
    atomic_bool done;
};

uint64_t payload_seed(struct op op);
uint64_t remote_data(struct op op);
// False for an inject that is too long.
bool fits_its_form(struct op op);

// post() in two steps. submit() makes exactly one libfabric call and returns its result.
struct transfer *prepare(struct op op);
ssize_t submit(struct node *node, struct transfer *transfer);
void start(struct node *node, struct transfer *transfer);
#define POST(node, ...) post(node, (struct op){__VA_ARGS__})
struct transfer *post(struct node *node, struct op op);

// Reads one entry, if there is one, and hands it to its transfer.
bool collect(struct node *node);
// Whether the transfer is still unfinished after a short while.
bool stays_pending(struct node *node, const struct transfer *transfer);
const struct entry *await(struct node *node, const struct transfer *transfer);

// Each of these waits, checks the outcome and frees the transfer.
void finish(struct node *node, struct transfer *transfer);
void finish_with_error(struct node *node, struct transfer *transfer, int error);
// For an error that must name the rank of the transfer's peer.
void finish_with_lost_peer(struct node *node, struct transfer *transfer, int error);
// Frees a transfer that gets no completion.
void release(struct transfer *transfer);

// The context for a call that the scenario makes itself. finish_call() wants exactly these flags.
struct transfer *new_call(void);
void finish_call(struct node *node, struct transfer *call, uint64_t flags, int error);

#define RUN(node, ...) finish(node, POST(node, __VA_ARGS__))

// Called by both ranks. When it returns on `to`, all that `from` sent before has been matched or queued.
void catch_up(struct node *node, int from, int to);
// Called by every rank: moves one message from `receive.peer` to `send.peer`.
void exchange(struct node *node, struct op send, struct op receive, enum timing timing);
// Called by this rank and by `other`: a message of each protocol goes each way.
void converse(struct node *node, fi_addr_t other);
// Both ranks of a scenario that has two call this. It joins and converses, so first contact is over.
struct node *join_and_greet(struct options options);
// Both ranks of a scenario that has two call this. It joins, converses and leaves.
void meet_and_converse(struct options options);
// A send that cannot complete without the peer.
struct transfer *send_to_be_delivered(struct node *node, fi_addr_t other, size_t size);

// A registered buffer.
struct region {
    struct buffer buffer;
    char *bytes;
    struct fid_mr *mr;
};
struct region region_open(struct node *node, size_t size, uint64_t access, uint64_t key);
struct region region_open_in(enum memory memory, struct node *node, size_t size, uint64_t access,
                             uint64_t key);
int register_on_gpu(struct node *node, struct iovec bytes, uint64_t access, uint64_t key, struct fid_mr **mr);
void region_close(struct region region);
