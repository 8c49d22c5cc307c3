// What a test can do to the stand-in adapters, and ask of them. It links libstandin.so, and runs under
// scripts/standin. Any process may make these calls, for any host. A call that cannot work ends the process.
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stddef.h>

enum { STANDIN_HOSTS = 26, STANDIN_ADAPTERS = 10, STANDIN_EVERY = -1 };

// A host of scripts/two-hosts and one of its adapters, each counted from 0. An adapter has one port.
// Where a call changes devices, either number may be STANDIN_EVERY.
struct standin_device {
    int host, adapter;
};

// ---- The topology. Choose it before any process has opened a device.

// Zero picks what is usual for the profile.
struct standin_adapter {
    // One of "mlx5", "roce", "irdma", "bnxt_re", "hfi1" and "efa". NULL is the profile of the run.
    const char *profile;
    // -1 is an unknown node.
    int numa_node;
    int gigabits;
    int mtu;
    // Adapters on different fabrics never reach each other. All InfiniBand fabrics have the prefix fe80::,
    // and their LIDs overlap.
    int fabric;
    // On Ethernet, adapter A of host H has the address 10.SUBNET.A.(H+1)/16, or in subnet 0
    // 198.18.A.(H+1)/16.
    int subnet;
    // It reaches the other subnets of its fabric, as far as their adapters have a router too.
    bool has_router;
    // An InfiniBand port demands a global route header, as a virtual function does.
    bool needs_grh;
    // The file tc/1/traffic_class names this as the global class. With 0 it is empty.
    int traffic_class;
};

// Replaces the adapters of one host, or of STANDIN_EVERY host.
void standin_set_adapters(int host, const struct standin_adapter *adapters, int count);
// From now on ibv_is_fork_initialized() answers as before Linux 5.13.
void standin_pretend_old_kernel(void);
// From now on this process finds no device.
void standin_hide_devices(void);

struct standin_description {
    char name[IBV_SYSFS_NAME_MAX];
    // This is the IPv4 address, or empty on InfiniBand.
    char address[16];
    int lid, mtu, gigabits, max_inline;
    bool has_srq;
};

const char *standin_profile(void);
int standin_adapter_count(int host);
struct standin_description standin_describe(struct standin_device device);

// ---- Faults. Each has taken effect when its call returns.

// A condition lasts until it is set to 0 again.
enum standin_condition {
    // Nothing leaves or arrives. IBV_EVENT_PORT_ERR tells of it, and IBV_EVENT_PORT_ACTIVE of its end.
    STANDIN_PORT_DOWN,
    // The same without any event, and the port still looks active. RC retries by its timeout and retry_cnt.
    STANDIN_BLACKOUT,
    // IBV_EVENT_DEVICE_FATAL tells of it. All work is flushed, and every call fails but those that post, poll
    // or destroy. Once it has ended the device can be opened again, but the old contexts stay dead.
    STANDIN_DEAD,
    // So many percent of the datagrams that it sends are lost.
    STANDIN_DATAGRAM_LOSS,
    // ibv_poll_cq() returns -1.
    STANDIN_POLLS_FAIL,
    // So many of its next UD sends complete with an error, each of which stops the queue pair's sends.
    STANDIN_FAILING_DATAGRAMS,
    // ibv_create_ah(), and the step of an RC queue pair to RTR, take so many milliseconds.
    STANDIN_ROUTE_DELAY,
    // The same two calls fail with ETIMEDOUT, if they begin meanwhile.
    STANDIN_ROUTES_FAIL,
    // Its RC writes and sends take effect at the peer, but no answer comes back. Its reads bring nothing.
    STANDIN_ACKS_LOST,
    // An RC queue pair that is given work meanwhile never runs that or any later work, and never times out.
    STANDIN_RC_IGNORED,
    // It runs no send queue meanwhile, and no timeout. The work is only late.
    STANDIN_PAUSED,
    STANDIN_CONDITIONS
};

void standin_set(struct standin_device device, enum standin_condition condition, int value);

// Each of these comes with its event. The first two are for InfiniBand, and the others for Ethernet.
enum standin_change {
    // Packets for the old LID are lost.
    STANDIN_NEW_LID,
    // The first two entries of the P_Key table change places.
    STANDIN_SWAP_PKEYS,
    // The IPv4 address moves to other indexes of the GID table. Packets from the old ones are lost.
    STANDIN_MOVE_GID,
    // The port gets one more address, which leads nowhere.
    STANDIN_ADD_GID,
};

void standin_change(struct standin_device device, enum standin_change change);

// Raises an event in every context of the device. One for a queue pair is raised for each of that `type`,
// and one for a CQ or an SRQ for each that such a queue pair uses. CQ_ERR, SRQ_ERR, QP_FATAL, QP_REQ_ERR and
// QP_ACCESS_ERR have their real effect. The others are only reported: see above for their causes.
void standin_raise(struct standin_device device, enum ibv_event_type event, enum ibv_qp_type type);

// ---- What has happened. It is kept by rank, which is the host's number unless a process says otherwise.

// This holds for the devices that this process and its children open from now on.
void standin_set_rank(int rank);

struct standin_counts {
    size_t opens, address_handles;
    size_t registrations, deregistrations, registered_bytes;
    // These are the registrations with each kind of access, and how many of each had relaxed ordering.
    // One that allows both remote accesses counts as both.
    struct standin_registrations {
        size_t all, relaxed;
    } local_only, remote_read, remote_write;
    // The next four lines count work requests as they are posted.
    size_t ud_sends, ud_inline_sends, ud_bytes;
    size_t rc_sends, rc_inline_sends, rc_bytes;
    size_t reads, read_bytes;
    size_t writes, inline_writes, written_bytes;
    // Datagrams for this rank that found no receive.
    size_t ud_drops;
    // How often this rank's RC requests found no receive, and how often they timed out.
    size_t rnr_naks, timeouts;
    size_t live_rc_qps, total_rc_qps;
    // These are the values last given for a route, and for an RC queue pair.
    size_t traffic_class, service_level, timeout, retry_count, rnr_retry;
};

struct standin_counts standin_counts(int rank, int adapter);

enum standin_verb {
    STANDIN_REGISTER = 1,
    STANDIN_DEREGISTER,
    STANDIN_UD_SEND,
    STANDIN_RC_SEND,
    STANDIN_READ,
    STANDIN_WRITE,
};

struct standin_call {
    // This is 0 while the entry is being written.
    _Atomic enum standin_verb verb;
    int rank, adapter;
    size_t bytes;
};

// The calls of all ranks stand in one log, in the order in which they were made. It holds the first million.
size_t standin_call_count(void);
const struct standin_call *standin_calls(void);

// A broken rule is printed on stderr, and fails the run unless this call takes it. It returns the text of the
// last one since the previous call, or NULL.
const char *standin_take_complaint(void);
