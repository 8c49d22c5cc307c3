/* An MPI program that checks every byte it moves. Any failure aborts the job and says where. */
#pragma once

#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "../../c/check.h"

#define WORLD MPI_COMM_WORLD
#define LENGTH(array) ((int)(sizeof(array) / sizeof(array)[0]))

enum { KIB = 1024, MIB = 1024 * KIB };

/* The ranks form a ring. */
extern int rank, ranks, next, previous;

/* One length for each way that a message can travel, shortest first. */
enum { PROTOCOLS = 7, LONGEST = MIB + 3 };
extern const int protocol_lengths[PROTOCOLS];

/* The bytes of a message follow from its sender and its id, so a receiver knows what to expect. */
void fill(uint8_t *bytes, int length, int sender, int id);
void expect_filled(const uint8_t *bytes, int length, int sender, int id);
void expect_blank(const uint8_t *bytes, int length);

/* Memory between two guard zones, which release() checks. */
struct buffer {
    uint8_t *bytes;
    int length;
};

struct buffer blank(int length);
struct buffer message(int length, int id);
void release(struct buffer buffer);

void expect_envelope(const MPI_Status *status, int sender, int tag, int length);
/* Checks that the buffer holds that message and nothing else, then releases it. */
void consume(struct buffer buffer, int length, int sender, int id);
/* Receives and checks the message whose id is its tag. */
void receive(int length, int sender, int tag);

/* Sends in flight, with their buffers. */
struct outbox {
    struct buffer *buffers;
    MPI_Request *requests;
    int count;
};

struct outbox outbox_for(int capacity);
void post(struct outbox *outbox, int receiver, int tag, int length, int id);
void drain(struct outbox *outbox);

/* Payload that came from other ranks and was checked: the least that the transport must have carried. */
extern _Atomic long verified_bytes;
/* The part of that which came straight from a rank on another host. */
extern _Atomic long remote_bytes;

void learn_hosts(void);
bool is_on_this_host(int peer);
MPI_Comm split_by_host_name(void);

void check_blocking(void);
void check_synchronous(void);
void check_nonblocking(void);
void check_persistent(void);
void check_self(void);
void check_threads(void);
void check_order(void);
void check_wildcards(void);
void check_communicators(void);
void check_flood(void);
void check_probe(void);
void check_matched_probe(void);
void check_cancel(void);
void check_truncation(void);
void check_long_truncation(void);
void check_datatypes(void);
void check_typed_sends(void);
void check_typed_receives(void);
void check_typed_matched_receives(void);
void check_broadcast(void);
void check_gather_scatter(void);
void check_reductions(void);
void check_alltoall(void);
void check_alltoallw(void);
void check_transposes(void);
void check_one_sided(void);
void check_atomics(void);
void check_host_atomics(void);
void check_allocated_window(void);
void check_dynamic_window(void);
void check_split_type(void);
void check_shared_window(void);
