#include "group.h"

#include "support.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_errno.h>

static void await_join(const struct endpoint *endpoint) {
    uint32_t event = 0;
    struct fi_eq_entry entry;
    ssize_t result;
    while ((result = fi_eq_read(endpoint->eq, &event, &entry, sizeof entry, 0)) == -FI_EAGAIN)
        endpoint_poll(endpoint);
    require_fabric(result, "fi_eq_read");
    if (event != FI_JOIN_COMPLETE)
        quit(STATUS_FAILED, "event %u came in place of FI_JOIN_COMPLETE", event);
}

struct group group_join(const struct endpoint *endpoint) {
    struct group group = {0};
    struct fi_av_set_attr both = {.count = 2, .start_addr = LEADER, .end_addr = FOLLOWER, .stride = 1};
    struct fi_context2 context;
    fi_addr_t everyone;
    TRY(fi_av_set(endpoint->av, &both, &group.set, NULL));
    TRY(fi_av_set_addr(group.set, &everyone));
    TRY(fi_join_collective(endpoint->ep, everyone, group.set, 0, &group.membership, &context));
    await_join(endpoint);
    group.address = fi_mc_addr(group.membership);
    return group;
}

void group_leave(const struct group *group) {
    TRY(fi_close(&group->membership->fid));
    TRY(fi_close(&group->set->fid));
}
