#include "idle.h"

#include "process.h"
#include "support.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

static const uint64_t contact_tag = UINT64_C(1) << 47;

struct idle_peers {
    size_t count;
    /* The leader has a socket to each idle process. */
    int sockets[];
};

/* Yields, since the new process may share a CPU with one of the pair. */
static size_t yield_and_poll(const struct endpoint *endpoint) {
    sched_yield();
    return endpoint_poll(endpoint);
}

/* Sends an empty message to each of `count` peers, and receives as many. */
static void exchange_messages(const struct endpoint *at, const fi_addr_t *peers, size_t count) {
    struct fi_context2 contexts[2][2];
    size_t completed = 0;
    for (size_t index = 0; index < count; index++) {
        TRY(fi_trecv(at->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, contact_tag, 0, &contexts[index][0]));
        ssize_t result;
        while ((result = fi_tsend(at->ep, NULL, 0, NULL, peers[index], contact_tag, &contexts[index][1])) ==
               -FI_EAGAIN)
            completed += yield_and_poll(at);
        require_fabric(result, "fi_tsend");
    }
    while (completed < 2 * count)
        completed += yield_and_poll(at);
}

static void send_all(int socket, const void *what, size_t bytes) {
    require(send(socket, what, bytes, MSG_NOSIGNAL) == (ssize_t)bytes, "send to or from an idle peer");
}

static void receive_all(int socket, void *what, size_t bytes) {
    if (recv(socket, what, bytes, 0) != (ssize_t)bytes)
        quit(STATUS_FAILED, "an idle peer or its parent has gone");
}

static _Noreturn void run_idle_peer(int socket) {
    process_unpin();
    struct name names[2];
    receive_all(socket, names, sizeof names);
    struct endpoint endpoint = endpoint_open(endpoint_find(MESSAGES), MESSAGES, names, sizeof names);
    fi_addr_t peers[2];
    for (int rank = LEADER; rank <= FOLLOWER; rank++)
        peers[rank] = endpoint_insert(&endpoint, &names[rank]);
    send_all(socket, &endpoint.name, sizeof endpoint.name);
    exchange_messages(&endpoint, peers, 2);
    send_all(socket, "", 1);
    for (;;)
        pause();
}

struct idle_peers *idle_peers_start(const struct pair *pair, size_t count) {
    struct idle_peers *idle_peers = allocate(sizeof *idle_peers + count * sizeof *idle_peers->sockets);
    idle_peers->count = count;
    for (size_t index = 0; pair->rank == LEADER && index < count; index++) {
        int sockets[2];
        require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0, "socketpair");
        if (process_fork())
            run_idle_peer(sockets[1]);
        require(close(sockets[1]) == 0, "close");
        idle_peers->sockets[index] = sockets[0];
    }
    return idle_peers;
}

/* They are contacted one at a time, because hundreds of polling processes would starve each other. */
void idle_peers_contact(const struct idle_peers *idle_peers, const struct endpoint *endpoint,
                        const struct pair *pair) {
    const bool leads = pair->rank == LEADER;
    const struct name ours[2] = {endpoint->name, endpoint->peer_name};
    for (size_t index = 0; index < idle_peers->count; index++) {
        struct name received = {0};
        struct name relayed;
        if (leads) {
            send_all(idle_peers->sockets[index], ours, sizeof ours);
            receive_all(idle_peers->sockets[index], &received, sizeof received);
        }
        pair_exchange(pair, &received, &relayed, sizeof received);
        fi_addr_t new_peer = endpoint_insert(endpoint, leads ? &received : &relayed);
        exchange_messages(endpoint, &new_peer, 1);
        char done;
        if (leads)
            receive_all(idle_peers->sockets[index], &done, sizeof done);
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
        endpoint_exchange_names(&sibling, pair);
        exchange_messages(&sibling, &sibling.peer, 1);
        siblings[index] = sibling.ep;
    }
    return siblings;
}

void siblings_close(struct fid_ep **siblings, size_t count) {
    for (size_t index = 0; index < count; index++)
        TRY(fi_close(&siblings[index]->fid));
}
