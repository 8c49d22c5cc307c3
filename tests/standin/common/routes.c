#include "routes.h"

#include <netinet/ip.h>

enum { IPV4_OFFSET = 12, SUBNET_BYTES = 14, FULL_MEMBER = 0x8000, IBA_NEXT_HEADER = 0x1b };

union ibv_gid ipv4_gid(uint8_t first, uint8_t second, uint8_t third, uint8_t fourth) {
    return (union ibv_gid){.raw = {[10] = 0xff, 0xff, first, second, third, fourth}};
}

bool is_ipv4(const union ibv_gid *gid) {
    return memcmp(gid, ipv4_gid(0, 0, 0, 0).raw, IPV4_OFFSET) == 0;
}

union ibv_gid address_of(const struct adapter *adapter) {
    return adapter->subnet ? ipv4_gid(10, adapter->subnet, adapter->index, adapter->host + 1)
                           : ipv4_gid(198, 18, adapter->index, adapter->host + 1);
}

void add_address(struct adapter *adapter, union ibv_gid gid) {
    enum ibv_gid_type type = adapter->profile.has_roce_v1 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2;
    for (int index = 0; type <= IBV_GID_TYPE_ROCE_V2; index++) {
        if (index == GIDS)
            give_up("the GID table of %s is full", adapter->name);
        if (!adapter->gids[index].is_valid)
            adapter->gids[index] = (struct gid_entry){true, type++, gid};
    }
}

static bool has_gid(const struct adapter *adapter, const union ibv_gid *gid, enum ibv_gid_type type) {
    for (const struct gid_entry *entry = adapter->gids; entry < adapter->gids + GIDS; entry++)
        if (entry->is_valid && entry->type == type && memcmp(&entry->gid, gid, sizeof *gid) == 0)
            return true;
    return false;
}

bool has_way_to(const struct adapter *from, const union ibv_gid *gid) {
    return !is_ipv4(gid) || from->has_router || memcmp(gid, address_of(from).raw, SUBNET_BYTES) == 0;
}

static bool leads_to(const struct adapter *from, const struct ibv_ah_attr *route, const struct adapter *to) {
    if (to->fabric != from->fabric || to->profile.is_ethernet != from->profile.is_ethernet)
        return false;
    const struct gid_entry *source = &from->gids[route->grh.sgid_index % GIDS];
    if (route->is_global && !(source->is_valid && has_gid(to, &route->grh.dgid, source->type)))
        return false;
    if (!from->profile.is_ethernet)
        return to->lid == route->dlid && (route->is_global || !to->needs_grh);
    if (is_ipv4(&source->gid) != is_ipv4(&route->grh.dgid))
        return false;
    bool can_be_routed =
        source->type == IBV_GID_TYPE_ROCE_V2 && is_ipv4(&source->gid) && route->grh.hop_limit > 1;
    return to->subnet == from->subnet || (can_be_routed && from->has_router && to->has_router);
}

struct adapter *follow_route(const struct adapter *from, const struct ibv_ah_attr *route) {
    for (int host = 0; host < world->host_count; host++)
        for (int index = 0; index < world->adapter_counts[host]; index++)
            if (leads_to(from, route, &world->adapters[host][index]))
                return &world->adapters[host][index];
    return NULL;
}

bool carries_packets(const struct adapter *adapter) {
    const atomic_int *is = adapter->conditions;
    return !is[STANDIN_PORT_DOWN] && !is[STANDIN_BLACKOUT] && !is[STANDIN_DEAD];
}

static uint16_t pkey_of(const struct qp *qp) {
    return adapter_of(qp)->pkeys[qp->attributes.pkey_index];
}

// Two limited members cannot talk to each other.
static bool share_a_partition(uint16_t one, uint16_t other) {
    return (one & ~FULL_MEMBER) && !((one ^ other) & ~FULL_MEMBER) && (one | other) & FULL_MEMBER;
}

struct qp *find_receiver(const struct qp *sender, const struct adapter *adapter, uint32_t number) {
    if (!adapter || number - FIRST_QP_NUMBER >= QP_NUMBERS)
        return NULL;
    struct qp *qp = adapter->qps[number - FIRST_QP_NUMBER];
    bool takes_it = qp && qp->verbs.qp_type == sender->verbs.qp_type && is_receiving(qp) &&
                    share_a_partition(pkey_of(sender), pkey_of(qp));
    return takes_it ? qp : NULL;
}

struct qp *find_responder(const struct qp *requester, const struct adapter *adapter) {
    struct qp *qp = find_receiver(requester, adapter, requester->attributes.dest_qp_num);
    bool is_connected = qp && qp->attributes.dest_qp_num == requester->verbs.qp_num &&
                        qp->attributes.rq_psn == requester->attributes.sq_psn;
    return is_connected ? qp : NULL;
}

void describe_origin(const struct qp *sender, const struct ibv_ah_attr *route, uint8_t header[GRH_LENGTH],
                     struct ibv_wc *wc) {
    const struct adapter *from = adapter_of(sender);
    memset(header, POISON, GRH_LENGTH);
    wc->src_qp = sender->verbs.qp_num;
    if (!from->profile.is_ethernet) {
        wc->slid = from->lid;
        wc->sl = route->sl;
        wc->dlid_path_bits = 0;
    }
    if (!route->is_global)
        return;
    wc->wc_flags |= IBV_WC_GRH;
    const struct ibv_global_route *to = &route->grh;
    const struct gid_entry *source = &from->gids[to->sgid_index];
    if (source->type == IBV_GID_TYPE_ROCE_V2 && is_ipv4(&source->gid)) {
        struct iphdr ip = {
            .version = 4, .ihl = 5, .tos = to->traffic_class, .ttl = to->hop_limit, .protocol = IPPROTO_UDP};
        memcpy(&ip.saddr, source->gid.raw + IPV4_OFFSET, sizeof ip.saddr);
        memcpy(&ip.daddr, to->dgid.raw + IPV4_OFFSET, sizeof ip.daddr);
        memcpy(header + GRH_LENGTH - sizeof ip, &ip, sizeof ip);
        return;
    }
    struct ibv_grh grh = {.version_tclass_flow = htobe32(6 << 28 | to->traffic_class << 20 | to->flow_label),
                          .next_hdr = source->type == IBV_GID_TYPE_ROCE_V2 ? IPPROTO_UDP : IBA_NEXT_HEADER,
                          .hop_limit = to->hop_limit,
                          .sgid = source->gid,
                          .dgid = to->dgid};
    memcpy(header, &grh, sizeof grh);
}
