// FI_RSFAB_VERIFY: checksums that tell damage in the fabric from mistakes above it.
#include "../harness/scenario.h"

#define VERIFYING .setting = "FI_RSFAB_VERIFY=1"

SCENARIO(finds_nothing_in_sound_traffic, .ranks = 2, VERIFYING, .path = "any", .lossy = true) {
    struct node *node = JOIN();
    struct region region = region_open(node, MIB + 3, FI_REMOTE_READ | FI_REMOTE_WRITE, 0);
    barrier(node);
    for (size_t i = 0; i < edge_size_count; i++) {
        struct op send = {.form = MESSAGE, .peer = 1, .size = edge_sizes[i], .flags = FI_REMOTE_CQ_DATA};
        struct op receive = send;
        receive.peer = 0;
        exchange(node, send, receive, i % 2);
        for (enum verb verb = WRITE; verb <= READ; verb++)
            RUN(node, verb, .peer = 1 - rank, .seed = i, .size = edge_sizes[i],
                .flags = FI_DELIVERY_COMPLETE);
    }
    converse(node, rank);
    barrier(node);
    region_close(region);
    node_leave(node);
}

// Like a switch with bad memory, this leaves UDP's own checksum with nothing to object to.
SCENARIO(damaged_datagrams_are_resent, ON_TWO_HOSTS, VERIFYING, .corrupts_data = true,
         .warns = DATAGRAM_CORRUPT) {
    if (rank == 0)
        filter_arrivals("udp length > 200 numgen inc mod 20 0",
                        "@th,1280,32 set 0x0badf00d udp checksum set 0");
    struct node *node = JOIN();
    for (int round = 0; round < 5; round++)
        converse(node, 1 - rank);
    size_t corrupt = node_leave_with_udp_counters(node).corrupt_packets;
    note("%zu corrupt", corrupt);
    CHECK(rank == 0 ? corrupt > 0 && corrupt <= filtered_packets() : corrupt == 0);
}

static int flipped_bits;

static void flip_a_bit_of_payload(struct iovec segment, uint64_t seed) {
    uint8_t wanted[TINY];
    pattern_fill(wanted, sizeof wanted, seed, 0);
    uint8_t *found = memmem(segment.iov_base, segment.iov_len, wanted, sizeof wanted);
    if (found) {
        *found ^= 1;
        flipped_bits++;
    }
}

// Rank 1 damages its message in its ring or its lane while rank 0 is stopped.
static void damage_in_shared_memory(size_t size) {
    struct node *node = JOIN();
    converse(node, 1 - rank);
    struct op op = {rank == 0 ? RECEIVE : SEND, .peer = 1 - rank, .size = size};
    struct transfer *in = rank == 0 ? post(node, op) : NULL;
    barrier(node);
    if (in) {
        check_contains(await(node, in)->explanation, "checksum");
        finish_with_lost_peer(node, in, FI_EIO);
    } else {
        stop_rank(0);
        finish(node, post(node, op));
        visit_segments("rsfab-", flip_a_bit_of_payload, payload_seed(op));
        CHECK_EQ(flipped_bits, 1);
        resume_rank(0);
    }
    node_leave(node);
}

SCENARIO(a_damaged_tiny_message_fails, .ranks = 2, .placement = ONE_HOST, VERIFYING, .corrupts_data = true,
         .warns = PEER_CORRUPT) {
    damage_in_shared_memory(TINY);
}

SCENARIO(a_damaged_small_message_fails, .ranks = 2, .placement = ONE_HOST, VERIFYING, .corrupts_data = true,
         .warns = PEER_CORRUPT) {
    damage_in_shared_memory(SMALL);
}
