// Endpoints as objects: names, options, set-up mistakes and the order of closing.
#include "../harness/scenario.h"

SCENARIO(names, .ranks = 1, .path = "none") {
    struct node *node = OPEN(), *sibling = sibling_open(node);
    size_t length = 0;
    CHECK_EQ(fi_getname(&node->ep->fid, NULL, &length), -FI_ETOOSMALL);
    CHECK_EQ(length, NAME_SIZE);

    struct buffer cramped = buffer_new(10, 1);
    length = 10;
    CHECK_EQ(fi_getname(&node->ep->fid, cramped.pieces[0].iov_base, &length), -FI_ETOOSMALL);
    CHECK_EQ(length, NAME_SIZE);
    buffer_free(&cramped);

    publish_name(node, 0);
    publish_name(node, 1);
    publish_name(sibling, 2);
    OK(memcmp(name_slot(0), name_slot(1), NAME_SIZE));
    CHECK(memcmp(name_slot(0), name_slot(2), NAME_SIZE) != 0);
    sibling_close(sibling);
    node_close(node);
}

SCENARIO(options, .ranks = 1, .path = "none") {
    struct node *node = OPEN();
    size_t set = 12345, got = 0, length = sizeof got;
    OK(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &set, sizeof set));
    OK(fi_getopt(&node->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &got, &length));
    CHECK_EQ(got, set);
    CHECK_EQ(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, 9999, &set, sizeof set), -FI_ENOPROTOOPT);
    CHECK_EQ(fi_getopt(&node->ep->fid, FI_OPT_ENDPOINT, 9999, &got, &length), -FI_ENOPROTOOPT);
    node_close(node);
}

SCENARIO(enabling_needs_a_queue_and_an_address_vector, .ranks = 1, .path = "none",
         .warns = "needs an address vector", .may_warn = "not enabled|needs a completion queue") {
    struct node *node = OPEN();
    struct fid_ep *ep;
    OK(fi_endpoint(node->domain, node->info, &ep, NULL));
    OK(fi_ep_bind(ep, &node->cq->fid, FI_TRANSMIT | FI_RECV));
    CHECK_EQ(fi_enable(ep), -FI_ENOAV);
    CHECK_EQ(fi_send(ep, "", 1, NULL, 0, NULL), -FI_EOPBADSTATE);
    OK(fi_close(&ep->fid));

    OK(fi_endpoint(node->domain, node->info, &ep, NULL));
    OK(fi_ep_bind(ep, &node->av->fid, 0));
    CHECK_EQ(fi_enable(ep), -FI_ENOCQ);
    OK(fi_close(&ep->fid));
    node_close(node);
}

SCENARIO(objects_in_use_refuse_to_close, .ranks = 1, .path = "self") {
    struct node *node = JOIN(.counters = true);
    CHECK_EQ(fi_close(&node->fabric->fid), -FI_EBUSY);
    CHECK_EQ(fi_close(&node->domain->fid), -FI_EBUSY);
    CHECK_EQ(fi_close(&node->av->fid), -FI_EBUSY);
    CHECK_EQ(fi_close(&node->cq->fid), -FI_EBUSY);
    CHECK_EQ(fi_close(&node->counters[SENDS]->fid), -FI_EBUSY);
    converse(node, rank);
    node_leave(node);
}

static void check_refused(ssize_t result) {
    CHECK(result < 0 && result != -FI_EAGAIN);
}

SCENARIO(bad_arguments_are_refused, .ranks = 2, .may_warn = "over the limit|not in the address vector") {
    struct node *node = JOIN();
    int other = 1 - rank;
    static char bytes[INJECT_SIZE + 1];
    struct iovec iov[MAX_PIECES + 1];
    for (size_t i = 0; i < COUNT(iov); i++)
        iov[i] = (struct iovec){bytes + i, 1};
    check_refused(fi_tinject(node->ep, bytes, sizeof bytes, other, 0));
    check_refused(fi_inject(node->ep, bytes, sizeof bytes, other));
    check_refused(fi_inject_write(node->ep, bytes, sizeof bytes, other, 0, 0));
    check_refused(fi_tsendv(node->ep, iov, NULL, COUNT(iov), other, 0, NULL));
    check_refused(fi_trecvv(node->ep, iov, NULL, COUNT(iov), other, 0, 0, NULL));
    check_refused(fi_tsend(node->ep, bytes, 1, NULL, ranks, 0, NULL));
    check_refused(fi_tsend(node->ep, bytes, 1, NULL, FI_ADDR_UNSPEC, 0, NULL));
    check_refused(fi_read(node->ep, bytes, 1, NULL, 1ULL << 40, 0, 0, NULL));
    converse(node, other);
    node_leave(node);
}

// Only `node` is ever polled, which must advance its sibling too.
SCENARIO(two_in_one_domain, .ranks = 1, .path = "shm") {
    struct node *node = JOIN(), *sibling = sibling_open(node);
    publish_name(sibling, 1);
    CHECK_EQ(insert_name(node, 1), 1);
    for (size_t i = 0; i < PROTOCOLS; i++) {
        struct transfer *in = POST(sibling, RECEIVE, .peer = 0, .tag = i, .size = protocol_sizes[i]);
        RUN(node, SEND, .peer = 1, .tag = i, .size = protocol_sizes[i]);
        finish(node, in);
    }
    sibling_close(sibling);
    node_leave(node);
}
