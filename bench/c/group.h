/* Joins the two endpoints in a libfabric collective group. */
#pragma once

#include "endpoint.h"

struct group {
    struct fid_av_set *set;
    struct fid_mc *membership;
    fi_addr_t address;
};

/* Call this after endpoint_exchange_names, which inserts both names. */
struct group group_join(const struct endpoint *endpoint);

void group_leave(const struct group *group);
