/* What carries the messages. A program is built with link_fabric.c, link_mpi.c or link_floor.c, and
 * link-time optimisation inlines it into the loops. link_defaults.c fills in what a link leaves out. */
#pragma once

#include "options.h"
#include "pair.h"

#include <stdint.h>

/* The part of a tag that receives leave out under --ignore-bits. */
enum { IGNORABLE_TAG_BITS = 0xff };

/* The bits from here up say what a message is for, and are all that a plain measurement needs. */
enum { TAG_KIND_SHIFT = 40 };

/* A window, and the two empty messages that may frame it. */
enum { MAX_IN_FLIGHT = MAX_WINDOW + 2 };

struct link;

/* Before the fork. */
struct link *link_create(const struct options *options);

/* Loads the code that link_connect needs, which the memory measurement leaves out. */
void link_load(struct link *link);

/* Every buffer passed later lies in `memory`. */
void link_connect(struct link *link, const struct pair *pair, void *memory, size_t bytes);

/* Before each measurement. */
void link_adapt(struct link *link, const struct options *options);

/* Prints key=value fields that say what carried the messages. */
void link_describe(const struct link *link);

void link_close(struct link *link);

/* These two start an operation. Its buffer is in use until link_wait returns. */
void link_send(struct link *link, const void *buffer, size_t size, uint64_t tag);
void link_receive(struct link *link, void *buffer, size_t size, uint64_t tag);

/* Starts an RMA or atomic operation at `offset` in the peer's memory, which finishes only once it has taken
 * effect there. An addition finds its 64-bit operand at `local`, and puts what it fetches just after that. */
void link_access(struct link *link, enum operation operation, void *local, size_t offset, size_t size);

/* Finishes every operation started. */
void link_wait(struct link *link);

void link_progress(struct link *link);

/* Runs a collective to its end. `size` is that of one part, and sums are of 64-bit integers. */
void link_collective(struct link *link, enum operation operation, const void *mine, void *result,
                     size_t size);

/* Inserts that many made-up peers, and returns the seconds it took. */
double link_insert_addresses(struct link *link, size_t count);

/* These two queue an empty receive or message that nothing will match. False means no room for now. */
bool link_park_receive(struct link *link, uint64_t tag);
bool link_park_message(struct link *link, uint64_t tag);
