// Where a packet goes, and what its receiver learns of its origin.
#pragma once

#include "objects.h"

// Returns the adapter that the cables and the addresses lead to, whether or not the ports work, or NULL.
struct adapter *follow_route(const struct adapter *from, const struct ibv_ah_attr *route);
// Whether an Ethernet port knows where to send a packet for this address.
bool has_way_to(const struct adapter *from, const union ibv_gid *gid);
bool carries_packets(const struct adapter *adapter);

// Returns the queue pair of the sender's type and partition that would take its packet, or NULL.
struct qp *find_receiver(const struct qp *sender, const struct adapter *adapter, uint32_t number);
// Returns the queue pair that is connected to this one on that adapter, or NULL.
struct qp *find_responder(const struct qp *requester, const struct adapter *adapter);

// Fills in the start of a datagram's receive buffer, and the fields of its completion that name its origin.
void describe_origin(const struct qp *sender, const struct ibv_ah_attr *route, uint8_t header[GRH_LENGTH],
                     struct ibv_wc *wc);

union ibv_gid ipv4_gid(uint8_t first, uint8_t second, uint8_t third, uint8_t fourth);
bool is_ipv4(const union ibv_gid *gid);
union ibv_gid address_of(const struct adapter *adapter);
// Enters an address in the first free places, once for each version of RoCE that the adapter has.
void add_address(struct adapter *adapter, union ibv_gid gid);
