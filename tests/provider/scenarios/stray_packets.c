// Datagrams that belong to no conversation. Rank 0 sends them to its own endpoint while it talks to rank 1.
#include <arpa/inet.h>
#include <netinet/ip.h>
#include <netinet/udp.h>

#include "../harness/scenario.h"

enum { DEPARTED = 2, SAMPLES = 60, MAX_DATAGRAM = 1500 };
// Where things are in a datagram and in a name.
enum { KIND_AT = 1, RECEIVER_AT = 2, SENDER_AT = 10, HEADER_SIZE = 44, PORT_AT = 16 };
enum { KIND_MASK = 0xf, HELLO = 2 };

struct datagram {
    uint8_t bytes[MAX_DATAGRAM];
    size_t length;
};

static struct datagram samples[SAMPLES];
static size_t sample_count, sent;

// Keeps real datagrams of a conversation with a rank that then closes its endpoint.
static void record_samples(struct node *node) {
    int tap = socket(AF_INET, SOCK_RAW | SOCK_NONBLOCK, IPPROTO_UDP);
    CHECK(tap >= 0);
    give_turn(DEPARTED);
    converse(node, DEPARTED);
    await_end(node, DEPARTED);
    const size_t headers = sizeof(struct iphdr) + sizeof(struct udphdr);
    uint8_t packet[MAX_DATAGRAM];
    for (ssize_t length; sample_count < SAMPLES && (length = recv(tap, packet, sizeof packet, 0)) > 0;) {
        struct datagram *sample = &samples[sample_count];
        sample->length = length - headers;
        memcpy(sample->bytes, packet + headers, sample->length);
        // A hello is an offer to talk, however old it is.
        sample_count += (sample->bytes[KIND_AT] & KIND_MASK) != HELLO;
    }
    CHECK(sample_count > SAMPLES / 4);
    OK(close(tap));
}

static void send_to_own_endpoint(struct node *node, const struct datagram *datagram) {
    uint16_t port;
    memcpy(&port, name_slot(rank) + PORT_AT, sizeof port);
    struct sockaddr_in to = {AF_INET, htons(le16toh(port)), {inet_addr(address_of(rank))}, {0}};
    int stranger = socket(AF_INET, SOCK_DGRAM, 0);
    CHECK_EQ(sendto(stranger, datagram->bytes, datagram->length, 0, &to, sizeof to), datagram->length);
    OK(close(stranger));
    sent++;
    progress(node);
}

static void leave_stale(struct datagram *datagram) {
    (void)datagram;
}

static void misaddress(struct datagram *datagram) {
    datagram->bytes[RECEIVER_AT + random_below(SENDER_AT - RECEIVER_AT)] ^= 1 + random_below(255);
}

static void cut_off(struct datagram *datagram) {
    datagram->length = random_below(random_below(2) ? HEADER_SIZE : datagram->length);
}

static void randomise(struct datagram *datagram) {
    datagram->length = 1 + random_below(MAX_DATAGRAM - 100);
    pattern_fill(datagram->bytes, datagram->length, random_below(UINT64_MAX), 0);
}

// This gets past the checks of version and receiver, as every kind there is and some that there are not.
static void randomise_the_rest(struct datagram *datagram) {
    datagram->bytes[KIND_AT] = random_below(KIND_MASK + 1);
    pattern_fill(datagram->bytes + SENDER_AT, datagram->length - SENDER_AT, random_below(UINT64_MAX), 0);
}

static void drop_and_count(void (*spoil)(struct datagram *)) {
    enum { ROUNDS = 10 };
    struct node *node = JOIN();
    if (rank == DEPARTED) {
        await_turn(node);
        converse(node, 0);
        node_close(node);
        return;
    }
    if (rank == 0)
        record_samples(node);
    barrier(node);
    for (int round = 0; round < ROUNDS; round++) {
        for (size_t i = 0; i < sample_count; i++) {
            struct datagram datagram = samples[i];
            spoil(&datagram);
            send_to_own_endpoint(node, &datagram);
        }
        converse(node, 1 - rank);
    }
    // A real packet can be late too, such as a repeated goodbye.
    size_t dropped = node_leave_with_udp_counters(node).dropped_packets;
    note("%zu sent, %zu dropped", sent, dropped);
    CHECK(dropped >= sent && dropped < sent + 50);
}

SCENARIO(stale, .ranks = 3, .placement = OWN_HOSTS) {
    drop_and_count(leave_stale);
}

SCENARIO(for_another_endpoint, .ranks = 3, .placement = OWN_HOSTS) {
    drop_and_count(misaddress);
}

SCENARIO(cut_short, .ranks = 3, .placement = OWN_HOSTS) {
    drop_and_count(cut_off);
}

SCENARIO(all_random, .ranks = 3, .placement = OWN_HOSTS) {
    drop_and_count(randomise);
}

SCENARIO(random_after_the_receivers_id, .ranks = 3, .placement = OWN_HOSTS) {
    drop_and_count(randomise_the_rest);
}
