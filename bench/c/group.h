/* The two endpoints as a libfabric collective group. */
#pragma once

#include "endpoint.h"

struct group {
    struct fid_av_set *set;
    struct fid_mc *membership;
    fi_addr_t address;
};

/* After endpoint_meet, which inserts both names. */
struct group group_join(const struct endpoint *endpoint);

void group_leave(const struct group *group);
