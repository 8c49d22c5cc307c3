/* Joins the two processes by FI_EP_MSG endpoints. The leader listens, and the follower connects. */
#pragma once

#include "endpoint.h"

/* This takes the place of endpoint_open and endpoint_exchange_names. */
struct endpoint connection_open(struct fi_info *info, const struct pair *pair, void *memory, size_t bytes);
