// How a join is reported, and what a group's address is good for.
#include "../harness/scenario.h"

#include <rdma/fi_collective.h>

static struct fid_mc *begin_join(struct node *node, struct fid_ep *ep) {
    struct fi_av_set_attr everyone = {.count = ranks, .end_addr = ranks - 1, .stride = 1};
    struct fid_av_set *set;
    struct fid_mc *mc;
    OK(fi_av_set(node->av, &everyone, &set, NULL));
    OK(fi_join_collective(ep, FI_ADDR_NOTAVAIL, set, 0, &mc, node));
    OK(fi_close(&set->fid));
    return mc;
}

static ssize_t sleep_for_event(struct fid_eq *eq, const struct fid_mc *mc) {
    uint32_t kind;
    struct fi_eq_entry event;
    ssize_t result = fi_eq_sread(eq, &kind, &event, sizeof event, 20000, 0);
    CHECK(result < 0 || (kind == FI_JOIN_COMPLETE && event.fid == &mc->fid));
    return result < 0 ? result : 0;
}

SCENARIO(wakes_a_sleeper_on_the_domains_queue, .ranks = 3) {
    struct node *node = JOIN(.with_caps = FI_COLLECTIVE);
    struct fid_eq *eq;
    OK(fi_eq_open(node->fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &eq, NULL));
    OK(fi_domain_bind(node->domain, &eq->fid, 0));
    struct fid_mc *mc = begin_join(node, node->ep);
    OK(sleep_for_event(eq, mc));
    OK(fi_close(&mc->fid));
    OK(fi_close(&eq->fid));
    node_leave(node);
}

SCENARIO(fails_with_the_name_of_a_dead_member, .ranks = 2, .placement = ONE_HOST,
         .may_warn = PEER_ABSENT "|" PEER_DIED) {
    struct node *node = JOIN(.with_caps = FI_COLLECTIVE, .events = true, .wait_obj = FI_WAIT_UNSPEC);
    converse(node, 1 - rank);
    barrier(node);
    if (rank == 1) {
        await_end(NULL, 0);
        return;
    }
    struct fid_mc *mc = begin_join(node, node->ep);
    kill_rank(1);
    CHECK_EQ(sleep_for_event(node->eq, mc), -FI_EAVAIL);
    struct fi_eq_err_entry error = {0};
    CHECK_EQ(fi_eq_readerr(node->eq, &error, 0), sizeof error);
    CHECK(error.fid == &mc->fid && error.context == node);
    CHECK_EQ(error.err, FI_ECONNRESET);
    char process[32];
    snprintf(process, sizeof process, "(pid %d on ", pid_of(1));
    check_contains(fi_eq_strerror(node->eq, error.prov_errno, error.err_data, NULL, 0), process);
    OK(fi_close(&mc->fid));
    node_close(node);
}

SCENARIO(only_an_open_groups_address_is_taken, .ranks = 1, .path = "none",
         .may_warn = "^rsfab: .*collective") {
    struct node *node = JOIN(.with_caps = FI_COLLECTIVE, .events = true), *other = sibling_open(node);
    struct fid_mc *mc = begin_join(node, node->ep);
    next_event(node, FI_JOIN_COMPLETE);
    fi_addr_t group = fi_mc_addr(mc);
    const fi_addr_t others[] = {0, 1, 4096, group + 1};
    for (size_t i = 0; i < COUNT(others); i++)
        CHECK_EQ(fi_barrier(node->ep, others[i], NULL), -FI_EINVAL);
    CHECK_EQ(fi_barrier(other->ep, group, NULL), -FI_EINVAL);
    struct transfer *call = new_call();
    OK(fi_barrier(node->ep, group, call));
    finish_call(node, call, FI_COLLECTIVE | FI_SEND, 0);
    OK(fi_close(&mc->fid));
    CHECK_EQ(fi_barrier(node->ep, group, NULL), -FI_EINVAL);
    sibling_close(other);
    node_leave(node);
}
