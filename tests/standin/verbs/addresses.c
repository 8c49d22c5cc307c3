// Address handles, and the checks of a route.
#include <time.h>

#include "library.h"

enum { HIGHEST_SERVICE_LEVEL = 15, HIGHEST_FLOW_LABEL = (1 << 20) - 1 };
// The kernel waits this long for a neighbour to answer.
enum { NEIGHBOUR_PATIENCE = SECOND };

static void sleep_until(int64_t time) {
    struct timespec end = {time / SECOND, time % SECOND};
    while (now() < time)
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL);
}

static const char *find_fault(const struct adapter *adapter, const struct ibv_ah_attr *route) {
    if (route->port_num != PORT || route->sl > HIGHEST_SERVICE_LEVEL)
        return "its port or its service level is out of range";
    if (!route->is_global && (adapter->profile.is_ethernet || adapter->needs_grh))
        return "the port needs a global route header";
    if (route->is_global && (route->grh.sgid_index >= GIDS || route->grh.flow_label > HIGHEST_FLOW_LABEL))
        return "its GID index or its flow label is out of range";
    return !adapter->profile.is_ethernet && route->dlid == 0 ? "it has no LID" : NULL;
}

// A neighbour that is cabled counts as known, whatever the state of its port, as if the kernel had cached it.
static int find_neighbour(const struct adapter *adapter, const struct ibv_ah_attr *route) {
    if (adapter->conditions[STANDIN_PORT_DOWN] || !has_way_to(adapter, &route->grh.dgid))
        return ENETUNREACH;
    if (is_ipv4(&route->grh.dgid) != is_ipv4(&adapter->gids[route->grh.sgid_index].gid))
        return EINVAL;
    if (follow_route(adapter, route))
        return 0;
    sleep_until(now() + NEIGHBOUR_PATIENCE);
    return ETIMEDOUT;
}

int resolve_route(struct context *context, const struct ibv_ah_attr *route) {
    const struct adapter *adapter = context->adapter;
    const char *fault = find_fault(adapter, route);
    if (fault)
        return complain(EINVAL, "a route is wrong: %s", fault);
    bool fails = adapter->conditions[STANDIN_ROUTES_FAIL];
    sleep_until(now() + (int64_t)adapter->conditions[STANDIN_ROUTE_DELAY] * MILLISECOND);
    if (fails || context->is_dead)
        return fails ? ETIMEDOUT : EIO;
    // The table may have changed a moment ago, so this is not the caller's bug.
    if (route->is_global && !adapter->gids[route->grh.sgid_index].is_valid)
        return ENODATA;
    context->counts->traffic_class = route->is_global ? route->grh.traffic_class : 0;
    context->counts->service_level = route->sl;
    return adapter->profile.is_ethernet ? find_neighbour(adapter, route) : 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr) {
    struct pd *domain = (struct pd *)pd;
    struct context *context = context_of(pd->context);
    REFUSE_DESTROYED(domain, NULL);
    int error = resolve_route(context, attr);
    if (error)
        return failure(error);
    struct ah *ah = allocate_shared(sizeof *ah);
    ah->verbs = (struct ibv_ah){.context = pd->context, .pd = pd};
    ah->route = *attr;
    ah->destination = follow_route(context->adapter, attr);
    domain->users++;
    ADD(context->counts->address_handles, 1);
    return &ah->verbs;
}

int ibv_destroy_ah(struct ibv_ah *ah) {
    struct ah *handle = (struct ah *)ah;
    REFUSE_DESTROYED(handle, EINVAL);
    int error = call_fabric(ah->context, (struct call){REMOVE_AH, .object = handle}).error;
    if (!error)
        ((struct pd *)ah->pd)->users--;
    return error;
}
