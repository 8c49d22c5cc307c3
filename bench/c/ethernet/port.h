/* Reads the counts of the bridge's port towards host-a, which scripts/two-hosts --rate limits. */
#pragma once

/* These are packets. */
struct port_counts {
    double sent;
    double dropped;
};

struct port_counts port_read(void);
