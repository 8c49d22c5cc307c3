/* A backend is what carries the messages: libfabric, an MPI, or bare shared memory. A program is built with
 * backend_fabric.c, backend_mpi.c or backend_floor.c, and link-time optimisation inlines it into the loops.
 * backend_defaults.c fills in what a backend leaves out. */
#pragma once

#include "options.h"
#include "pair.h"

#include <stdint.h>

/* Receives ignore this part of a tag under --ignore-bits. */
enum { IGNORABLE_TAG_BITS = 0xff };

/* The bits from here up say what a message is for, and are all that a plain measurement needs. */
enum { TAG_KIND_SHIFT = 40 };

/* At most a window is in flight, with an empty message before and after it. */
enum { MAX_IN_FLIGHT = MAX_WINDOW + 2 };

struct backend;

/* Call this before pair_start, so that both processes share any memory that it maps. */
struct backend *backend_create(const struct options *options);

/* Loads the code that backend_connect needs, which the memory measurement leaves out. */
void backend_load(struct backend *backend);

/* Every buffer passed later lies in `memory`. */
void backend_connect(struct backend *backend, const struct pair *pair, void *memory, size_t bytes);

/* Call this before each measurement. */
void backend_adapt(struct backend *backend, const struct options *options);

/* Prints key=value fields that say what carried the messages. */
void backend_describe(const struct backend *backend);

void backend_close(struct backend *backend);

/* These two start an operation. Its buffer is in use until backend_wait returns. */
void backend_send(struct backend *backend, const void *buffer, size_t size, uint64_t tag);
void backend_receive(struct backend *backend, void *buffer, size_t size, uint64_t tag);

/* Starts an RMA or atomic operation at `offset` in the peer's memory, which finishes only once it has taken
 * effect there. An addition finds its 64-bit operand at `local`, and puts what it fetches just after that. */
void backend_access(struct backend *backend, enum operation operation, void *local, size_t offset,
                    size_t size);

/* Finishes every operation started. */
void backend_wait(struct backend *backend);

void backend_progress(struct backend *backend);

/* Runs a collective to its end. `size` is that of one part, and sums are of 64-bit integers. */
void backend_collective(struct backend *backend, enum operation operation, const void *mine, void *result,
                        size_t size);

/* Inserts that many made-up peers, and returns the seconds it took. */
double backend_insert_addresses(struct backend *backend, size_t count);

/* These two queue an empty receive or message that nothing will match. False means no room for now. */
bool backend_park_receive(struct backend *backend, uint64_t tag);
bool backend_park_message(struct backend *backend, uint64_t tag);
