// Many senders against one small socket buffer.
#include <sys/param.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "../harness/scenario.h"

enum { SENDERS = 8, ROUNDS = 4, USUAL_RMEM_MAX = 212992 };

static bool limits_buffers;
static atomic_int limited_requests;

// The plugin finds this before the C library's. It stands in for net.core.rmem_max, which is one setting for
// the whole machine.
int setsockopt(int fd, int level, int optname, const void *optval, socklen_t optlen) {
    int size;
    if (limits_buffers && level == SOL_SOCKET && (optname == SO_RCVBUF || optname == SO_SNDBUF)) {
        size = MIN(*(const int *)optval, USUAL_RMEM_MAX);
        optval = &size;
        limited_requests++;
    }
    return (int)syscall(SYS_setsockopt, fd, level, optname, optval, optlen);
}

SCENARIO(eight_to_one_with_a_small_buffer, .ranks = 1 + SENDERS, .placement = OWN_HOSTS, .unprivileged = true,
         .heavy = true) {
    limits_buffers = true;
    struct node *node = JOIN();
    CHECK(limited_requests > 0);
    for (int round = 0; round < ROUNDS; round++) {
        struct transfer *transfers[SENDERS];
        int count = rank == 0 ? SENDERS : 1;
        for (int i = 0; i < count; i++) {
            int sender = rank == 0 ? 1 + i : rank;
            transfers[i] = POST(node, rank == 0 ? RECEIVE : SEND, .peer = sender - rank, .tag = round,
                                .seed = sender, .size = 4 * MIB);
        }
        for (int i = 0; i < count; i++)
            finish(node, transfers[i]);
        barrier(node);
    }
    // Finishing is not enough: senders that overran the buffer would get there too, by resending.
    size_t resent = node_leave_with_udp_counters(node).resent_packets, needed = ROUNDS * 4 * MIB / 1500;
    note("%zu packets resent", resent);
    CHECK(resent < needed / 10);
}
