#include "crowd.h"

#include "process.h"
#include "support.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

static const uint64_t greeting_tag = UINT64_C(1) << 47;

struct crowd {
    size_t count;
    /* In the leader, one to each process. */
    int sockets[];
};

/* Yields, since the newcomer may share a CPU with one of the pair. */
static size_t poll_politely(const struct endpoint *endpoint) {
    sched_yield();
    return endpoint_poll(endpoint);
}

/* Sends an empty message to each of `count` peers, and receives as many. */
static void greet(const struct endpoint *at, const fi_addr_t *peers, size_t count) {
    struct fi_context2 contexts[2][2];
    size_t completed = 0;
    for (size_t index = 0; index < count; index++) {
        TRY(fi_trecv(at->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, greeting_tag, 0, &contexts[index][0]));
        ssize_t result;
        while ((result = fi_tsend(at->ep, NULL, 0, NULL, peers[index], greeting_tag, &contexts[index][1])) ==
               -FI_EAGAIN)
            completed += poll_politely(at);
        require_fabric(result, "fi_tsend");
    }
    while (completed < 2 * count)
        completed += poll_politely(at);
}

static void tell(int socket, const void *what, size_t bytes) {
    require(send(socket, what, bytes, MSG_NOSIGNAL) == (ssize_t)bytes, "send within the crowd");
}

static void hear(int socket, void *what, size_t bytes) {
    if (recv(socket, what, bytes, 0) != (ssize_t)bytes)
        quit(STATUS_FAILED, "a process of the crowd has gone");
}

static _Noreturn void live_idly(int socket) {
    process_unpin();
    struct name names[2];
    hear(socket, names, sizeof names);
    struct endpoint endpoint = endpoint_open(endpoint_find(MESSAGES), MESSAGES, names, sizeof names);
    fi_addr_t peers[2];
    for (int rank = LEADER; rank <= FOLLOWER; rank++)
        peers[rank] = endpoint_insert(&endpoint, &names[rank]);
    tell(socket, &endpoint.name, sizeof endpoint.name);
    greet(&endpoint, peers, 2);
    tell(socket, "", 1);
    for (;;)
        pause();
}

struct crowd *crowd_start(const struct pair *pair, size_t count) {
    struct crowd *crowd = allocate(sizeof *crowd + count * sizeof *crowd->sockets);
    crowd->count = count;
    for (size_t index = 0; pair->rank == LEADER && index < count; index++) {
        int sockets[2];
        require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0, "socketpair");
        if (process_fork())
            live_idly(sockets[1]);
        require(close(sockets[1]) == 0, "close");
        crowd->sockets[index] = sockets[0];
    }
    return crowd;
}

/* One at a time: hundreds of polling processes would starve each other. */
void crowd_meet(const struct crowd *crowd, const struct endpoint *endpoint, const struct pair *pair) {
    const bool leads = pair->rank == LEADER;
    const struct name ours[2] = {endpoint->name, endpoint->peer_name};
    for (size_t index = 0; index < crowd->count; index++) {
        struct name heard = {0};
        struct name relayed;
        if (leads) {
            tell(crowd->sockets[index], ours, sizeof ours);
            hear(crowd->sockets[index], &heard, sizeof heard);
        }
        pair_exchange(pair, &heard, &relayed, sizeof heard);
        fi_addr_t newcomer = endpoint_insert(endpoint, leads ? &heard : &relayed);
        greet(endpoint, &newcomer, 1);
        char done;
        if (leads)
            hear(crowd->sockets[index], &done, sizeof done);
    }
}

struct fid_ep **siblings_open(const struct endpoint *endpoint, struct fi_info *info, const struct pair *pair,
                              size_t count) {
    struct fid_ep **siblings = allocate((count + 1) * sizeof(struct fid_ep *));
    for (size_t index = 0; index < count; index++) {
        struct endpoint sibling = *endpoint;
        TRY(fi_endpoint(sibling.domain, info, &sibling.ep, NULL));
        TRY(fi_ep_bind(sibling.ep, &sibling.av->fid, 0));
        TRY(fi_ep_bind(sibling.ep, &sibling.cq->fid, FI_TRANSMIT | FI_RECV));
        TRY(fi_enable(sibling.ep));
        TRY(fi_getname(&sibling.ep->fid, &sibling.name, &sibling.name_length));
        endpoint_meet(&sibling, pair);
        greet(&sibling, &sibling.peer, 1);
        siblings[index] = sibling.ep;
    }
    return siblings;
}

void siblings_close(struct fid_ep **siblings, size_t count) {
    for (size_t index = 0; index < count; index++)
        TRY(fi_close(&siblings[index]->fid));
}
