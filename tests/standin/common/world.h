// The memory that the fabric shares with every process: the adapters, and what has happened on them.
//
// It has the same address everywhere, so it holds plain pointers. No lock in it is ever taken by two
// processes, which is why a process can be stopped or killed at any instant.
#pragma once

#include <stdatomic.h>
#include <stdint.h>
#include <sys/types.h>

#include "../standin.h"

// scripts/two-hosts gives each run a /run of its own.
#define WORLD_FOLDER "/run/standin"
#define WORLD_FILE WORLD_FOLDER "/world"
// This takes the number of a host and the name of a device.
#define SYSFS_FORMAT WORLD_FOLDER "/sys/%d/%s"
#define RANK_VARIABLE "RSFAB_STANDIN_RANK"
#define HIDING_VARIABLE "RSFAB_STANDIN_HIDDEN"
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define ON_ITS_OWN_LINE _Alignas(CACHE_LINE)
// Several threads and the fabric add to the same counts.
#define ADD(count, amount) __atomic_fetch_add(&(count), amount, __ATOMIC_RELAXED)

enum {
    CACHE_LINE = 64,
    PORT = 1,
    GIDS = 16,
    PKEYS = 16,
    FIRST_QP_NUMBER = 0x100,
    QP_NUMBERS = 1 << 16,
    RANKS = 320,
    LOG_LENGTH = 1000 * 1000,
    MICROSECOND = 1000,
    MILLISECOND = 1000 * MICROSECOND,
    SECOND = 1000 * MILLISECOND,
};

// What sets one make of adapter apart.
struct profile {
    char name[16], device_prefix[16];
    uint32_t vendor, part;
    int mtu, gigabits, max_inline;
    // Each packet takes so many bytes on the link beside its payload.
    int packet_overhead;
    uint16_t pkeys[2];
    int pkey_count;
    bool is_ethernet, has_roce_v1, has_srq, has_dmabuf;
    // A queue pair that has failed, or has been reset, cannot be used again.
    bool cannot_recover;
    // It can be opened and queried, but has no queue pair of the usual kinds.
    bool is_foreign;
};

struct gid_entry {
    bool is_valid;
    enum ibv_gid_type type;
    union ibv_gid gid;
};

struct adapter {
    struct profile profile;
    char name[IBV_SYSFS_NAME_MAX];
    int host, index, fabric, subnet;
    bool has_router, needs_grh;
    uint16_t lid, pkeys[PKEYS];
    struct gid_entry gids[GIDS];
    atomic_int conditions[STANDIN_CONDITIONS];
    // The live queue pairs by number, from FIRST_QP_NUMBER. Only a reset lets a number be used again.
    struct qp *_Atomic *qps;
    uint32_t qps_made;
    // With modelled times, the link is taken until then: by everything, and by sends alone.
    ON_ITS_OWN_LINE _Atomic int64_t busy_until;
    _Atomic int64_t sending_until;
};

struct world {
    char profile[16];
    pid_t fabric_pid;
    bool is_modelled, has_old_kernel, has_been_opened;
    int host_count, adapter_counts[STANDIN_HOSTS];
    struct adapter adapters[STANDIN_HOSTS][STANDIN_ADAPTERS];
    struct mr *mrs;
    ON_ITS_OWN_LINE atomic_uint mrs_made;
    atomic_size_t allocated;
    atomic_uint complaints;
    char last_complaint[256];
    struct {
        ON_ITS_OWN_LINE struct standin_counts counts;
    } ranks[RANKS][STANDIN_ADAPTERS];
    atomic_size_t call_count;
    struct standin_call calls[LOG_LENGTH];
};

// The address is far from where Linux puts programs, heaps and libraries.
// NOLINTNEXTLINE(performance-no-int-to-ptr)
static struct world *const world = (struct world *)0x2000000000;

void create_world(void);
// Maps the world unless that has been done. It fails where no fabric is running.
bool enter_world(void);
// Returns zeroed memory. None is handed out twice, so a destroyed object can be told from a new one.
void *allocate_shared(size_t bytes);
// Maps the pages into this process, so that a benchmark does not time their faults.
void touch_shared(const void *memory, size_t bytes);
// Gives the pages back to the system.
void release_shared(void *memory, size_t bytes);

// Returns which pretend host this thread is on, or -1.
int own_host(void);
int count_hosts(void);
// Returns nanoseconds.
int64_t now(void);

// Reports that the caller has broken a rule, and returns `error`.
int complain(int error, const char *format, ...) __attribute__((format(printf, 2, 3)));
// Ends the process, since the stand-in itself cannot go on.
_Noreturn void give_up(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define MUST(condition)                                                                                      \
    ((condition) ? (void)0 : give_up("%s:%d: not true: %s (%m)", __FILE__, __LINE__, #condition))
