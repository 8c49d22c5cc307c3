/* What carries the messages. A program is built with link_fabric.c or link_floor.c, and link-time
 * optimisation inlines it into the loops. */
#pragma once

#include "options.h"
#include "pair.h"

#include <stdint.h>

/* The part of a tag that receives leave out under --ignore-bits. */
enum { IGNORABLE_TAG_BITS = 0xff };

/* A window, and the two empty messages that may frame it. */
enum { MAX_IN_FLIGHT = MAX_WINDOW + 2 };

struct link;

/* Before the fork. */
struct link *link_create(const struct options *options);

/* Loads the code that link_connect needs, which the memory measurement leaves out. */
void link_load(struct link *link);

/* Every buffer passed later lies in `memory`. */
void link_connect(struct link *link, const struct pair *pair, void *memory, size_t bytes);

/* Prints key=value fields that say what carried the messages. */
void link_describe(const struct link *link);

void link_close(struct link *link);

/* These two start an operation. Its buffer is in use until link_wait returns. */
void link_send(struct link *link, const void *buffer, size_t size, uint64_t tag);
void link_receive(struct link *link, void *buffer, size_t size, uint64_t tag);

/* Finishes every operation started. */
void link_wait(struct link *link);

void link_progress(struct link *link);

/* These two queue an empty receive or message that nothing will match. False means no room for now. */
bool link_park_receive(struct link *link, uint64_t tag);
bool link_park_message(struct link *link, uint64_t tag);
