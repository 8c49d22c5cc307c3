// Endpoints of one domain, which share its sockets and its shared memory but are separate to their peers.
#include "../harness/scenario.h"

enum { MANY = 64, FEW = 4 };

// The endpoints of this rank. They share one address vector, in which address_in() finds those of all ranks.
struct family {
    int count;
    struct node *members[MANY];
};

static fi_addr_t address_in(const struct family *family, int other, int member) {
    return other * family->count + member;
}

// `keys` has each member's auth_key, unless it is NULL.
static struct family join_family(struct node *first, int count, const char *const *keys) {
    struct family family = {.count = count, .members = {first}};
    for (int member = 1; member < count; member++) {
        struct fi_ep_attr *attributes = first->info->ep_attr;
        if (keys) {
            free(attributes->auth_key);
            attributes->auth_key = (uint8_t *)strdup(keys[member]);
            attributes->auth_key_size = strlen(keys[member]);
        }
        family.members[member] = sibling_open(first);
    }
    for (int member = 0; member < count; member++)
        publish_name(family.members[member], (int)address_in(&family, rank, member));
    barrier(NULL);
    for (int slot = 0; slot < ranks * count; slot++)
        CHECK_EQ(insert_name(first, slot), slot);
    barrier(NULL);
    return family;
}

static void leave_family(const struct family *family) {
    barrier(family->members[0]);
    for (int member = 1; member < family->count; member++)
        if (family->members[member])
            sibling_close(family->members[member]);
    node_close(family->members[0]);
}

// The payload differs for each pair of endpoints, so one that goes astray cannot pass.
static struct transfer *post_between(const struct family *family, enum verb verb, int member, fi_addr_t other,
                                     size_t size) {
    fi_addr_t own = address_in(family, rank, member);
    uint64_t seed = verb == SEND ? own << 16 | other : other << 16 | own;
    return POST(family->members[member], verb, .peer = other, .seed = seed, .size = size);
}

// Each member from `first` up to `end` exchanges a message with its counterpart on the other rank, all at
// once.
static void exchange_with_counterparts(const struct family *family, int first, int end, size_t size) {
    struct transfer *transfers[2 * MANY];
    size_t count = 0;
    for (int member = first; member < end; member++) {
        fi_addr_t other = address_in(family, 1 - rank, member);
        transfers[count++] = post_between(family, RECEIVE, member, other, size);
        transfers[count++] = post_between(family, SEND, member, other, size);
    }
    for (size_t i = 0; i < count; i++)
        finish(family->members[0], transfers[i]);
}

SCENARIO(sixty_three_more_cost_no_descriptor, .ranks = 2) {
    struct node *node = JOIN();
    converse(node, 1 - rank);
    barrier(node);
    size_t descriptors = open_descriptors();
    node_leave(node);
    struct family family = join_family(OPEN(), MANY, NULL);
    exchange_with_counterparts(&family, 0, MANY, SMALL);
    // First contact holds a few for a moment, and the helper thread may be in the middle of one.
    WHILE_WAITING (open_descriptors() > descriptors)
        progress(family.members[0]);
    leave_family(&family);
}

// Each member exchanges a message with every member on both ranks, all at once.
static void exchange_with_all(const struct family *family, size_t size) {
    static struct transfer *transfers[MANY * 2 * MANY * 2];
    size_t count = 0;
    for (int member = 0; member < family->count; member++)
        for (int other = 0; other < 2 * family->count; other++) {
            transfers[count++] = post_between(family, SEND, member, other, size);
            transfers[count++] = post_between(family, RECEIVE, member, other, size);
        }
    for (size_t i = 0; i < count; i++)
        finish(family->members[0], transfers[i]);
}

SCENARIO(all_talk_to_all, .ranks = 2, .lossy = true, .path = "any") {
    struct family family = join_family(OPEN(), FEW, NULL);
    for (size_t size = 0; size < PROTOCOLS; size++)
        exchange_with_all(&family, protocol_sizes[size]);
    leave_family(&family);
}

// Hundreds of greetings must pass through two sockets, each of which holds about ten. In the slow guest, they
// also fall due again faster than their answers come. The stand-in's fabric needs a processor to keep up,
// or it rightly passes for a rail that has failed.
SCENARIO(many_make_first_contact_at_once, .ranks = 2, .path = "any", .greedy = true) {
    struct family family = join_family(OPEN(), MANY / 3, NULL);
    exchange_with_all(&family, TINY);
    leave_family(&family);
}

// Rank 0 closes its last member right after that has sent, while the others' long messages are under way.
SCENARIO(one_closes_under_the_traffic_of_the_others, .ranks = 2, .lossy = true,
         .may_warn = PEER_CLOSED "|" PEER_ABSENT) {
    enum { CLOSING = FEW - 1, UNMATCHED_TAG = 99 };
    struct family family = join_family(OPEN(), FEW, NULL);
    struct node *node = family.members[0];
    fi_addr_t counterpart = address_in(&family, 1 - rank, CLOSING);
    exchange_with_counterparts(&family, 0, FEW, TINY);
    struct transfer *unmatched = NULL, *transfers[2 * CLOSING];
    if (rank == 1)
        unmatched = POST(family.members[CLOSING], SEND, .peer = counterpart, .tag = UNMATCHED_TAG,
                         .size = TINY, .flags = FI_MATCH_COMPLETE);
    barrier(node);
    for (int i = 0; i < 2 * CLOSING; i++)
        transfers[i] =
            post_between(&family, i % 2 ? SEND : RECEIVE, i / 2, address_in(&family, 1 - rank, i / 2), MIB);
    if (rank == 0) {
        finish(node, post_between(&family, SEND, CLOSING, counterpart, MEDIUM));
        sibling_close(family.members[CLOSING]);
        family.members[CLOSING] = NULL;
    }
    for (size_t i = 0; i < COUNT(transfers); i++)
        finish(node, transfers[i]);
    barrier(node);
    if (rank == 1) {
        check_contains(await(node, unmatched)->explanation, "closed its endpoint");
        release(unmatched);
        finish(node, post_between(&family, RECEIVE, CLOSING, counterpart, MEDIUM));
        // The first member has never spoken to it, and is told at once, though its sockets are still open.
        struct transfer *late = send_to_be_delivered(node, counterpart, TINY);
        check_contains(await(node, late)->explanation, "has closed its endpoint or died");
        finish_with_error(node, late, FI_EHOSTUNREACH);
    }
    exchange_with_counterparts(&family, 0, CLOSING, LARGE);
    leave_family(&family);
}

SCENARIO(each_has_its_own_key, .ranks = 2, .may_warn = "^rsfab: " A_PEER " does not have the same auth_key") {
    const char *const keys[] = {"open sesame", "open barley"};
    struct family family = join_family(OPEN(.auth_key = keys[0]), COUNT(keys), keys);
    exchange_with_counterparts(&family, 0, family.count, SMALL);
    // Having a session with one endpoint gives no way into its sibling, nor does being that sibling.
    for (int other = 0; other < ranks; other++) {
        struct transfer *out = send_to_be_delivered(family.members[0], address_in(&family, other, 1), TINY);
        finish_with_error(family.members[0], out, FI_EACCES);
    }
    exchange_with_counterparts(&family, 0, family.count, LARGE);
    leave_family(&family);
}

// Long messages go by RDMA on verbs, which is counted apart from the datagrams.
SCENARIO(each_counts_its_own_traffic, .ranks = 2) {
    const uint32_t paths[] = {FI_RSFAB_PATH_SHM, FI_RSFAB_PATH_UDP, FI_RSFAB_PATH_VERBS};
    struct family family = join_family(OPEN(), 3, NULL);
    exchange_with_counterparts(&family, 1, 2, MIB);
    exchange_with_counterparts(&family, 1, 3, SMALL);
    const uint64_t wanted[] = {0, MIB + SMALL, SMALL};
    for (int member = 0; member < family.count; member++) {
        uint64_t sent = 0, received = 0;
        for (size_t i = 0; i < COUNT(paths); i++) {
            sent += counters_of(family.members[member], paths[i]).sent_bytes;
            received += counters_of(family.members[member], paths[i]).received_bytes;
        }
        // The frames that set up RDMA have a little payload of their own.
        uint64_t extra =
            member == 1 && counters_of(family.members[1], FI_RSFAB_PATH_VERBS).sent_bytes ? 256 : 0;
        CHECK(sent >= wanted[member] && sent <= wanted[member] + extra);
        CHECK(received >= wanted[member] && received <= wanted[member] + extra);
    }
    leave_family(&family);
}

SCENARIO(a_closed_one_gives_its_rings_back, .ranks = 2, .placement = ONE_HOST) {
    struct family family = join_family(OPEN(), FEW, NULL);
    exchange_with_counterparts(&family, 0, FEW, LARGE);
    barrier(family.members[0]);
    CHECK_EQ(count_lines("/proc/self/maps", "rsfab-ring"), 2 * FEW);
    barrier(family.members[0]);
    for (int member = 1; rank == 0 && member < FEW; member++) {
        sibling_close(family.members[member]);
        family.members[member] = NULL;
    }
    WHILE_WAITING (count_lines("/proc/self/maps", "rsfab-ring") > 2)
        progress(family.members[0]);
    leave_family(&family);
}
