// An endpoint with everything it needs, and the entries of its completion queue.
#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "../../../capi/ofi/include/rdma/fi_ext_rsfab.h"

#define API_VERSION FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)
// Without FI_SOURCE, which would keep every receive off the fast path.
#define USUAL_CAPS (FI_MSG | FI_TAGGED | FI_RMA | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_FENCE)

enum { INJECT_SIZE = 4096 };
// In the order of enum verb.
enum counted { SENDS, RECEIVES, WRITES, READS, COUNTED_KINDS };

// Zero picks what most scenarios want: FI_EP_RDM, FI_THREAD_DOMAIN, a table, and a tagged queue that is
// polled.
struct options {
    enum fi_ep_type type;
    uint64_t with_caps, without_caps;
    // Beside FI_ORDER_SAS.
    uint64_t orders;
    // For capabilities that the installed headers are too old for.
    uint32_t api_version;
    enum fi_progress progress;
    enum fi_threading threading;
    enum fi_av_type av_type;
    const char *av_name;
    uint64_t av_flags;
    int rx_ctx_bits;
    // A number for a scalable endpoint, or FI_SHARED_CONTEXT. The same both ways.
    size_t contexts;
    enum fi_cq_format cq_format;
    size_t cq_size;
    // With a wait object, next_entry() sleeps instead of polling.
    enum fi_wait_obj wait_obj;
    // FI_TRANSMIT, FI_RECV or both: the directions bound with FI_SELECTIVE_COMPLETION.
    uint64_t selective;
    uint64_t tx_op_flags, rx_op_flags;
    bool counters, events;
    // For fi_getinfo(). These name the endpoint itself if it `listens`, and otherwise its server.
    const char *host, *port;
    bool listens;
    uint32_t addr_format;
    int mr_mode;
    const char *auth_key, *domain_auth_key;
};

struct node {
    struct options options;
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_eq *eq;
    struct fid_cntr *counters[COUNTED_KINDS];
    struct fid_ep *ep;
    // Successes without a context that collect() has passed over. It must be zero again at close.
    atomic_size_t anonymous;
};

// A success or an error, in one shape.
struct entry {
    struct fi_cq_err_entry cq;
    fi_addr_t source;
    // What fi_cq_strerror() said about an error.
    char explanation[512];
};

struct fi_info *hints_for(struct options options);

#define OPEN(...) node_open((struct options){__VA_ARGS__})
struct node *node_open(struct options options);
// node_open() in steps, for binding more: all but the endpoint, then an endpoint that is not yet enabled.
#define OPEN_BARE(...) node_open_bare((struct options){__VA_ARGS__})
struct node *node_open_bare(struct options options);
void node_add_endpoint(struct node *node);
// Fails if the queue holds an entry that the scenario did not read.
void node_close(struct node *node);
// Opens a node on every rank and inserts all names, so that in a table an address is a rank.
#define JOIN(...) node_join((struct options){__VA_ARGS__})
struct node *node_join(struct options options);
// The second half of node_join().
void node_meet(struct node *node);
// Closes once every rank is ready to.
void node_leave(struct node *node);
// Leaves, and returns the endpoint's stats lines.
const char *node_leave_with_stats(struct node *node);
// Asks scripts/traffic for a field of those lines. This is for what counters_of() lacks, such as the costs of
// verbs.
size_t stat_of(const char *stats, const char *path, const char *field);
// Returns what one of the FI_RSFAB_PATH_* has carried so far.
struct fi_rsfab_counters counters_of(const struct node *node, uint32_t path);
// Leaves, and returns what UDP had carried by then.
struct fi_rsfab_counters node_leave_with_udp_counters(struct node *node);
// Checks that no further endpoint can be opened, and that the provider's complaint has `part`.
void check_no_endpoint_opens(struct options options, const char *part);

// A further endpoint on the node's domain, address vector and queue.
struct node *sibling_open(const struct node *node);
void sibling_close(struct node *sibling);

void publish_name(const struct node *node, int slot);
fi_addr_t insert_name(const struct node *node, int slot);

// Advances the endpoint without taking an entry. Does nothing for NULL.
void progress(struct node *node);
void progress_for(struct node *node, double seconds);
// On verbs a death shows only once the peer's host has answered by UDP, which follows first contact. This
// gives that time.
void prepare_for_a_death(struct node *node);
bool poll_entry(struct node *node, struct entry *entry);
struct entry next_entry(struct node *node);
// Waits for the next event, which must be of this kind.
struct fi_eq_entry next_event(struct node *node, uint32_t kind);

// The caller closes it.
struct fid_cntr *counter_open(struct node *node);
// Only the counter is polled, and it must not run ahead: MPICH aborts if it does.
void await_count(struct fid_cntr *counter, uint64_t count);
