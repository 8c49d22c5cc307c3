// With modelled times, a queue pair's packets wait in its inbox until they are due. Its senders write there
// themselves, since a system call or a third process would cost more than the time that is being modelled.
#pragma once

#include "objects.h"

enum { INBOX_SIZE = 1 << 20, LONGEST_PACKET = 128 << 10 };

// A packet is a whole message. It starts on a cache line.
struct packet {
    // This says at which position it was written, and is written last.
    _Atomic uint64_t stamp;
    int64_t due;
    const struct qp *sender;
    // This is NULL on a connection.
    const struct ah *ah;
    uint32_t length;
    bool is_solicited;
    char bytes[];
};

struct inbox {
    // Senders share this line. A benchmark's processes are not stopped or killed, so they can take a lock.
    ON_ITS_OWN_LINE atomic_flag is_locked;
    uint64_t written, known_taken;
    ON_ITS_OWN_LINE _Atomic uint64_t taken;
    // A packet is never cut in two, so the last may hang over the end.
    ON_ITS_OWN_LINE char bytes[INBOX_SIZE + LONGEST_PACKET + CACHE_LINE];
};

// Returns room for a packet, or NULL if there is none yet. publish_packet() must follow.
struct packet *reserve_packet(struct inbox *inbox, uint32_t length);
void publish_packet(struct inbox *inbox, struct packet *packet);

// Returns the oldest packet, or NULL.
const struct packet *next_packet(const struct inbox *inbox);
void remove_packet(struct inbox *inbox, const struct packet *packet);
