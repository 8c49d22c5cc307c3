// A third host, which lacks the auth_key, repeats a session's datagrams from its own address. The session
// must not move there. The mock speaks only to the two endpoints of its own scenario.
#include <arpa/inet.h>
#include <linux/if_packet.h>
#include <net/ethernet.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <netinet/udp.h>

#include "../harness/scenario.h"
#include "../harness/wire.h"

enum { THIRD_HOST = 2, KIND_MASK = 0xf, MOST_KEPT = 64, BATCH = 16 };

struct __attribute__((packed)) packet {
    struct iphdr ip;
    struct udphdr udp;
    struct datagram_header header;
    uint8_t body[1500];
};

static int taps[2], mock;
// The first datagrams, other than data and acknowledgements, to reach either host.
static struct packet kept[MOST_KEPT];
static size_t kept_count, replayed[KIND_MASK + 1];

static int kind_of(const struct datagram_header *header) {
    return header->kind & KIND_MASK;
}

// A tap sees what arrives at a host, even if a filter then drops it.
static void open_taps_and_mock(void) {
    for (int host = 0; host < 2; host++)
        ON_HOST (host) {
            struct sockaddr_ll link = {AF_PACKET, htons(ETH_P_IP),
                                       .sll_ifindex = (int)if_nametoindex("eth0")};
            taps[host] = socket(AF_PACKET, SOCK_DGRAM | SOCK_NONBLOCK, 0);
            OK(bind(taps[host], (struct sockaddr *)&link, sizeof link));
        }
    ON_HOST (THIRD_HOST)
        mock = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0);
    CHECK(mock >= 0);
}

static bool capture(int host, struct packet *packet) {
    while (recv(taps[host], packet, sizeof *packet, 0) >= 0)
        if (packet->ip.protocol == IPPROTO_UDP && packet->ip.saddr == inet_addr(address_of(1 - host)) &&
            packet->ip.daddr == inet_addr(address_of(host)))
            return true;
    return false;
}

static void replay(const struct packet *packet) {
    struct sockaddr_in to = {AF_INET, packet->udp.dest, {packet->ip.daddr}, {0}};
    size_t length = ntohs(packet->udp.len) - sizeof packet->udp;
    if (sendto(mock, (const char *)packet + offsetof(struct packet, header), length, 0, &to, sizeof to) > 0)
        replayed[kind_of(&packet->header)]++;
}

static void check_mock_has_no_data(void) {
    struct datagram_header header;
    for (ssize_t length; (length = recv(mock, &header, sizeof header, MSG_TRUNC)) >= 0;)
        if (length > (ssize_t)sizeof header && kind_of(&header) == DATA_KIND)
            fail("the third host has been sent %zd bytes of data", length);
}

static void replay_for(double seconds) {
    double end = now() + seconds;
    for (size_t round = 0; now() < end; round++) {
        struct packet packet;
        for (int host = 0; host < 2; host++)
            for (int i = 0; i < BATCH && capture(host, &packet); i++) {
                replay(&packet);
                if (kind_of(&packet.header) >= HELLO_KIND && kept_count < MOST_KEPT)
                    kept[kept_count++] = packet;
            }
        if (kept_count > 0)
            replay(&kept[round % kept_count]);
        sleep_for(0.002);
        check_mock_has_no_data();
    }
}

static void stream_beside_a_mock(void (*events)(void)) {
    limit_rate("eth0", 100);
    if (rank == 0)
        open_taps_and_mock();
    struct node *node = join_and_greet((struct options){.auth_key = "open sesame"});
    run_stream(node, (struct stream){TWO_WAY, .events = events});
    node_leave(node);
    if (rank == 0) {
        check_mock_has_no_data();
        CHECK(replayed[DATA_KIND] > 0 && replayed[HELLO_KIND] > 0 && replayed[WELCOME_KIND] > 0);
    }
}

static void replay_behind_the_originals(void) {
    replay_for(3);
    await_streamed(4 * MIB);
}

SCENARIO(do_not_move_a_session, WITH_A_THIRD_HOST) {
    stream_beside_a_mock(replay_behind_the_originals);
}

static void replay_in_place_of_the_originals(void) {
    replay_for(0.5);
    for (int host = 0; host < 2; host++)
        ON_HOST (host) {
            char match[48];
            snprintf(match, sizeof match, "ip saddr %s", address_of(1 - host));
            filter_arrivals(match, "drop");
        }
    replay_for(3);
    for (int host = 0; host < 2; host++)
        ON_HOST (host)
            remove_filters();
    replay_for(0.5);
    await_streamed(4 * MIB);
}

// Now both sides look for another way, and the copies are new to them. Nothing sent to the mock is passed on.
SCENARIO(do_not_move_a_session_that_has_lost_its_way, WITH_A_THIRD_HOST, .may_warn = LINK_LOST) {
    stream_beside_a_mock(replay_in_place_of_the_originals);
}
