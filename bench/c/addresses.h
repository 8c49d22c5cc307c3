/* Fills an address vector as a large job would, with names that no endpoint has and nothing is sent to. */
#pragma once

#include "endpoint.h"

/* Returns the seconds that the one call of fi_av_insert took. The peer is inserted again after them, so
 * that the next send reaches the far end of any table that a provider keeps by address. */
double addresses_insert(struct endpoint *endpoint, uint32_t format, size_t count);
