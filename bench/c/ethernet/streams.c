#include "streams.h"

#include "../payload.h"
#include "../support.h"

/* Each slot of a window has its own run of tags, so that the slots may complete in any order. A tag also
 * seeds its message's contents. */
static struct transfer *make_slots(const struct settings *settings, size_t first_sender, size_t senders) {
    const size_t count = senders * settings->window;
    struct transfer *slots = allocate(count * sizeof *slots);
    for (size_t index = 0; index < count; index++)
        slots[index] = (struct transfer){.buffer = allocate(settings->size),
                                         .size = settings->size,
                                         .peer = first_sender + index / settings->window,
                                         .tag = first_sender * settings->window + index};
    return slots;
}

static void advance(struct transfer *slot, const struct settings *settings) {
    slot->tag += MAX_HOSTS * settings->window;
}

static void send_stream(struct member *member, void *shared) {
    struct streams *streams = shared;
    const struct settings *settings = &member->crowd->settings;
    struct transfer *slots = make_slots(settings, member->number, 1);
    crowd_await_phase(member->crowd, WARMING);
    uint64_t sent = 0;
    for (; member->crowd->phase != ENDING; sent++) {
        struct transfer *slot = &slots[sent % settings->window];
        member_finish(member, slot);
        slot->peer = 0;
        advance(slot, settings);
        payload_write(slot->buffer, slot->size, slot->tag);
        member_send(member, slot);
    }
    for (size_t index = 0; index < settings->window; index++)
        member_finish(member, &slots[index]);
    streams->sent_bytes += sent * settings->size;
    streams->stopped_senders++;
}

static void receive_streams(struct member *member, void *shared) {
    struct streams *streams = shared;
    const struct settings *settings = &member->crowd->settings;
    struct transfer *slots = make_slots(settings, 1, streams->senders);
    const struct transfer *end = slots + streams->senders * settings->window;
    for (struct transfer *slot = slots; slot < end; slot++) {
        advance(slot, settings);
        member_receive(member, slot);
    }
    while (streams->stopped_senders < streams->senders || streams->received_bytes < streams->sent_bytes) {
        member_progress(member);
        for (struct transfer *slot = slots; slot < end; slot++) {
            if (slot->is_pending)
                continue;
            payload_check(slot->buffer, slot->size, slot->tag);
            streams->received_bytes += slot->size;
            member->crowd->messages++;
            advance(slot, settings);
            member_receive(member, slot);
        }
    }
}

struct streams *streams_start(struct crowd *crowd, size_t senders) {
    struct streams *streams = allocate_shared(sizeof *streams);
    streams->senders = senders;
    crowd_add(crowd, 0, 0, 0, receive_streams, streams);
    for (size_t sender = 1; sender <= senders; sender++)
        crowd_add(crowd, sender, sender, 1, send_stream, streams);
    return streams;
}
