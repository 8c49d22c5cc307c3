#include "inbox.h"

#include <sys/param.h>

static uint64_t size_of(uint32_t length) {
    return roundup(sizeof(struct packet) + length, CACHE_LINE);
}

// What an earlier payload has left at that place will not be this number.
static uint64_t stamp_for(uint64_t position) {
    return (position + 1) * 0xd1342543de82ef95;
}

struct packet *reserve_packet(struct inbox *inbox, uint32_t length) {
    while (atomic_flag_test_and_set_explicit(&inbox->is_locked, memory_order_acquire))
        continue;
    uint64_t end = inbox->written + size_of(length);
    if (end - inbox->known_taken > INBOX_SIZE)
        inbox->known_taken = inbox->taken;
    if (end - inbox->known_taken > INBOX_SIZE) {
        atomic_flag_clear_explicit(&inbox->is_locked, memory_order_release);
        return NULL;
    }
    struct packet *packet = (struct packet *)(inbox->bytes + inbox->written % INBOX_SIZE);
    packet->length = length;
    return packet;
}

void publish_packet(struct inbox *inbox, struct packet *packet) {
    uint64_t position = inbox->written;
    inbox->written += size_of(packet->length);
    atomic_store_explicit(&packet->stamp, stamp_for(position), memory_order_release);
    atomic_flag_clear_explicit(&inbox->is_locked, memory_order_release);
}

const struct packet *next_packet(const struct inbox *inbox) {
    uint64_t position = inbox->taken;
    const struct packet *packet = (const struct packet *)(inbox->bytes + position % INBOX_SIZE);
    return packet->stamp == stamp_for(position) ? packet : NULL;
}

void remove_packet(struct inbox *inbox, const struct packet *packet) {
    atomic_store_explicit(&inbox->taken, inbox->taken + size_of(packet->length), memory_order_release);
}
