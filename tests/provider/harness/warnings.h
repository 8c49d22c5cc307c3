// Regular expressions for the provider's warnings, for a scenario's `warns` and `may_warn`. Join several with
// "|". They are printed as JSON without escapes, so they hold no backslash and no quotation mark.
#pragma once

// A peer is named by a digest of its id, and after first contact also by its process and host.
#define A_PEER "peer [0-9a-f]{16}( [(]pid [^)]*[)])?"

#define PEER_DIED "^rsfab: " A_PEER " died"
#define PEER_CLOSED "^rsfab: " A_PEER " closed its endpoint"
// The peer had ended before first contact.
#define PEER_ABSENT "^rsfab: " A_PEER " is not (there|on this host)"
// This one comes early, while operations still wait for the peer.
#define PEER_IS_SILENT "^rsfab: " A_PEER " has been silent for"
#define PEER_TIMED_OUT "^rsfab: " A_PEER " was silent for"
#define PEER_NEVER_ANSWERED "^rsfab: " A_PEER " did not answer a first contact"
// The peer answers, but takes none of what is sent to it.
#define PEER_STALLED "^rsfab: .*" A_PEER ".* no progress"

#define MTU_WARNING "^rsfab: .*MTU"
#define LINK_LOST "^rsfab: .* stopped reaching " A_PEER

#define BUDGET_WARNING "^rsfab: .*FI_RSFAB_UNEXPECTED_LIMIT"

#define PORT_DOWN "^rsfab: RDMA port [^ ]* is down"
#define PORT_FAILED "^rsfab: RDMA port [^ ]* has (failed|had a queue fail)"
#define NEVER_REACHED "^rsfab: verbs on [^ ]* does not reach " A_PEER
#define ROUTE_LOST "^rsfab: verbs on [^ ]* has stopped reaching " A_PEER

// A scenario may allow these two only if it sets `corrupts_data`.
#define PEER_CORRUPT "^rsfab: " A_PEER " sent corrupt data"
#define DATAGRAM_CORRUPT "^rsfab: a datagram from .* failed its checksum"

// A scenario may allow these only if it sets `breaks_rdma`.
// This is any failure but a stall.
#define RDMA_FAILED "^rsfab: RDMA with " A_PEER " has failed [(]([^t]|t[^h]|the [^a]|the adapter has s)"
#define RDMA_NOT_CONNECTED "^rsfab: cannot connect an RC queue pair"
#define RDMA_UNANSWERED "^rsfab: RDMA with " A_PEER " has failed [(]transport retry counter exceeded"
// Soft-RoCE reports this when it has no route for a packet.
#define RDMA_NOT_SENT "^rsfab: RDMA with " A_PEER " has failed [(]local QP operation error"
#define RDMA_STALLED "^rsfab: RDMA with " A_PEER " has failed [(]the adapter has completed nothing for 10 s"
