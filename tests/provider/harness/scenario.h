// How a scenario declares itself. Include this header alone to get the whole harness.
#pragma once

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "adapters.h"
#include "buffer.h"
#include "check.h"
#include "connection.h"
#include "devices.h"
#include "gpu.h"
#include "hosts.h"
#include "node.h"
#include "process.h"
#include "ranks.h"
#include "seccomp.h"
#include "stream.h"
#include "topology.h"
#include "traffic.h"
#include "transfer.h"
#include "warnings.h"

// Where the ranks run. A scenario that leaves it open runs on every path, or on one host if it has one rank.
// RDMA_DEVICES are the guest's soft-RoCE ones, and ANY_ADAPTER is both those and the stand-in.
enum placement { ANYWHERE, ONE_HOST, OWN_HOSTS, RDMA_DEVICES, STANDIN, ANY_ADAPTER };

// A scenario with a driver belongs to the `cuda` suite. ANY_DRIVER is the stand-in, or under `make test-gpu`
// the real one.
enum driver { NO_DRIVER, ANY_DRIVER, STANDIN_DRIVER };

struct scenario {
    const char *file, *name;
    void (*run)(void);
    int ranks;
    enum placement placement;
    enum driver driver;
    // On the stand-in it runs with each of these profiles, as in "mlx5,irdma", or with "all". NULL leaves the
    // choice to the suite.
    const char *profiles;
    // With OWN_HOSTS or STANDIN, so many ranks in a row share each host. 0 gives each its own.
    int ranks_per_host;
    // So many hosts without a rank follow the others, such as a router.
    int spare_hosts;
    // Also runs between hosts that lose packets.
    bool lossy;
    // The paths that must carry the traffic, as in "shm,udp". NULL is the path between ranks; also "none" and
    // "any".
    const char *path;
    // Slow or huge, so run over one libfabric core only.
    bool heavy;
    // Takes so much of the machine that other scenarios would run out of time, so it runs alone.
    bool greedy;
    // Too slow for the emulated guest, or it measures time or memory. A heavy scenario that could run
    // anywhere is so too.
    bool needs_real_speed;
    // Runs after become_ordinary_user().
    bool unprivileged;
    // Exactly one line of stderr must match `warns`, and any other line must match `may_warn`. Allow only
    // what the scenario provokes: warnings.h has the usual patterns.
    const char *warns, *may_warn;
    // It damages frames or datagrams on purpose. Otherwise its patterns must match no warning of corruption.
    bool corrupts_data;
    // It takes the link or the peer's queue pair away while RDMA may be under way. Otherwise its patterns
    // must match no warning that RDMA has failed.
    bool breaks_rdma;
    // One NAME=value for the environment.
    const char *setting;
    // Runs before the ranks are forked.
    void (*prepare)(void);
    // Runs in each rank before it touches libfabric.
    void (*place)(void);
};

void register_scenario(struct scenario scenario);

// Defines a function that every rank runs. The arguments after the name fill in a struct scenario.
#define SCENARIO(function, ...)                                                                              \
    static void function(void);                                                                              \
    __attribute__((constructor)) static void register_##function(void) {                                     \
        register_scenario(                                                                                   \
            (struct scenario){.file = __FILE__, .name = #function, .run = function, __VA_ARGS__});           \
    }                                                                                                        \
    static void function(void)

#define ON_TWO_HOSTS .ranks = 2, .placement = OWN_HOSTS
#define WITH_A_THIRD_HOST ON_TWO_HOSTS, .spare_hosts = 1
#define ON_VERBS .ranks = 2, .placement = RDMA_DEVICES
#define ON_STANDIN .ranks = 2, .placement = STANDIN
#define ON_ANY_ADAPTER .ranks = 2, .placement = ANY_ADAPTER

// These are options of an endpoint that carries device memory: by its descriptors, or by asking the driver.
#define DECLARING_DEVICE_MEMORY .with_caps = FI_HMEM, .mr_mode = FI_MR_HMEM
#define DETECTING_DEVICE_MEMORY .with_caps = FI_HMEM
