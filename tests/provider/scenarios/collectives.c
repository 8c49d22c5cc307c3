// Address-vector sets, groups, and the operations on them.
#include "../harness/scenario.h"

#include <fcntl.h>
#include <rdma/fi_collective.h>
#include <sched.h>

#define JOIN_FOR_COLLECTIVES() JOIN(.with_caps = FI_COLLECTIVE, .events = true)
#define MEMBERS(...)                                                                                         \
    (struct members) {                                                                                       \
        {__VA_ARGS__}, COUNT(((int[]){__VA_ARGS__}))                                                         \
    }

static const uint64_t COMPLETION_FLAGS = FI_COLLECTIVE | FI_SEND;

// Ranks, in the group's order.
struct members {
    int ranks[8];
    size_t count;
};

struct group {
    struct members members;
    struct fid_av_set *set;
    struct fid_mc *mc;
};

static struct fid_av_set *range(struct node *node, fi_addr_t first, fi_addr_t last, uint64_t stride) {
    struct fi_av_set_attr attributes = {
        .count = ranks, .start_addr = first, .end_addr = last, .stride = stride};
    attributes.flags = FI_ALLTOALL_SET | FI_REDUCE_SCATTER_SET;
    struct fid_av_set *set;
    OK(fi_av_set(node->av, &attributes, &set, NULL));
    return set;
}

static struct fid_av_set *set_of(struct node *node, struct members members) {
    struct fid_av_set *set = range(node, FI_ADDR_NOTAVAIL, FI_ADDR_NOTAVAIL, 0);
    for (size_t i = 0; i < members.count; i++)
        OK(fi_av_set_insert(set, members.ranks[i]));
    return set;
}

// -1 if this rank is no member.
static int own_index(struct members members) {
    for (size_t i = 0; i < members.count; i++)
        if (members.ranks[i] == rank)
            return (int)i;
    return -1;
}

// The group takes the set over.
static struct group join_set(struct node *node, struct fid_av_set *set, struct members members) {
    struct group group = {members, set, NULL};
    fi_addr_t parent;
    OK(fi_av_set_addr(set, &parent));
    OK(fi_join_collective(node->ep, parent, set, 0, &group.mc, &parent));
    struct fi_eq_entry event = next_event(node, FI_JOIN_COMPLETE);
    CHECK(event.fid == &group.mc->fid && event.context == &parent);
    return group;
}

static struct group join(struct node *node, struct members members) {
    return join_set(node, set_of(node, members), members);
}

static void leave(struct group group) {
    OK(fi_close(&group.mc->fid));
    OK(fi_close(&group.set->fid));
}

// An operation on `count` elements of uint32_t for each member. The part of the member at index i is the
// pattern of seed + i, and a reduction adds them. Where each member gives a part for every member, its
// pattern runs on through those.
struct collective {
    enum fi_collective_op kind;
    size_t root, count;
    uint64_t seed;
    const struct group *group;
    struct buffer given, got;
    struct transfer *call;
};

static bool gets_a_result(struct collective c) {
    bool is_root = own_index(c.group->members) == (int)c.root;
    return is_root || (c.kind != FI_REDUCE && c.kind != FI_GATHER);
}

static struct collective begin(struct node *node, const struct group *group, struct collective c) {
    size_t part = c.count * sizeof(uint32_t), size = group->members.count, own = own_index(group->members);
    c.group = group;
    bool gives_to_each = c.kind == FI_SCATTER || c.kind == FI_REDUCE_SCATTER || c.kind == FI_ALLTOALL;
    bool gets_from_each = c.kind == FI_GATHER || c.kind == FI_ALLGATHER || c.kind == FI_ALLTOALL;
    size_t given = gives_to_each ? size * part : part;
    c.given = buffer_new(given, 1);
    c.got = buffer_new(gets_from_each ? size * part : part, 1);
    c.call = new_call();
    char *in = c.given.pieces[0].iov_base, *out = c.got.pieces[0].iov_base;
    if (c.kind != FI_SCATTER)
        pattern_fill(c.kind == FI_BROADCAST && own == c.root ? out : in, given, c.seed + own, 0);
    for (size_t i = 0; c.kind == FI_SCATTER && own == c.root && i < size; i++)
        pattern_fill(in + i * part, part, c.seed + i, 0);

    struct fid_ep *ep = node->ep;
    fi_addr_t all = fi_mc_addr(group->mc), root = group->members.ranks[c.root];
    switch (c.kind) {
    case FI_BARRIER:
        OK(fi_barrier(ep, all, c.call));
        break;
    case FI_BROADCAST:
        OK(fi_broadcast(ep, out, c.count, NULL, all, root, FI_UINT32, 0, c.call));
        break;
    case FI_ALLREDUCE:
        OK(fi_allreduce(ep, in, c.count, NULL, out, NULL, all, FI_UINT32, FI_SUM, 0, c.call));
        break;
    case FI_ALLGATHER:
        OK(fi_allgather(ep, in, c.count, NULL, out, NULL, all, FI_UINT32, 0, c.call));
        break;
    case FI_ALLTOALL:
        OK(fi_alltoall(ep, in, c.count, NULL, out, NULL, all, FI_UINT32, 0, c.call));
        break;
    case FI_REDUCE_SCATTER:
        OK(fi_reduce_scatter(ep, in, c.count, NULL, out, NULL, all, FI_UINT32, FI_SUM, 0, c.call));
        break;
    case FI_REDUCE:
        OK(fi_reduce(ep, in, c.count, NULL, out, NULL, all, root, FI_UINT32, FI_SUM, 0, c.call));
        break;
    case FI_SCATTER:
        OK(fi_scatter(ep, in, c.count, NULL, out, NULL, all, root, FI_UINT32, 0, c.call));
        break;
    default:
        OK(fi_gather(ep, in, c.count, NULL, out, NULL, all, root, FI_UINT32, 0, c.call));
    }
    return c;
}

static void check_sums(struct collective c, const char *sums, size_t offset) {
    for (size_t at = 0; at < c.count * sizeof(uint32_t); at += sizeof(uint32_t)) {
        uint32_t sum = 0, element;
        for (size_t i = 0; i < c.group->members.count; i++) {
            pattern_fill(&element, sizeof element, c.seed + i, offset + at);
            sum += element;
        }
        memcpy(&element, sums + at, sizeof element);
        CHECK_EQ(element, sum);
    }
}

static void end(struct node *node, struct collective c, int error) {
    size_t part = c.count * sizeof(uint32_t), size = c.group->members.count;
    note("collective %d of %zu members, root %zu, count %zu", c.kind, size, c.root, c.count);
    finish_call(node, c.call, COMPLETION_FLAGS, error);
    const char *out = c.got.pieces[0].iov_base;
    size_t own = own_index(c.group->members);
    if (c.kind == FI_BROADCAST && !error)
        pattern_check(out, part, c.seed + c.root, 0);
    else if (error || c.kind == FI_BARRIER || !gets_a_result(c))
        buffer_check(&c.got, 0, 0);
    else if (c.kind == FI_SCATTER)
        pattern_check(out, part, c.seed + own, 0);
    else if (c.kind == FI_REDUCE || c.kind == FI_ALLREDUCE)
        check_sums(c, out, 0);
    else if (c.kind == FI_REDUCE_SCATTER)
        check_sums(c, out, own * part);
    else
        for (size_t i = 0; i < size; i++)
            pattern_check(out + i * part, part, c.seed + i, c.kind == FI_ALLTOALL ? own * part : 0);
    buffer_free(&c.given);
    buffer_free(&c.got);
}

#define BEGIN(node, group, ...) begin(node, group, (struct collective){.kind = __VA_ARGS__})

// All but the first keep to the group's tree.
static const enum fi_collective_op KINDS[] = {FI_ALLTOALL,  FI_BROADCAST, FI_ALLREDUCE,
                                              FI_ALLGATHER, FI_BARRIER,   FI_REDUCE,
                                              FI_SCATTER,   FI_GATHER,    FI_REDUCE_SCATTER};

// They are all outstanding at once, with one element and with more than a frame holds.
static void kinds_from(size_t first, struct node *node, const struct group *group, size_t root) {
    struct collective all[2 * COUNT(KINDS)];
    for (size_t i = 2 * first; i < COUNT(all); i++)
        all[i] = BEGIN(node, group, KINDS[i / 2], .root = root, .count = i % 2 ? 1 : 2100,
                       .seed = 1000 * root + 10 * i);
    for (size_t i = 2 * first; i < COUNT(all); i++)
        end(node, all[i], 0);
}

static void every_kind(struct node *node, const struct group *group, size_t root) {
    kinds_from(0, node, group, root);
}

static void every_root(struct node *node, struct members members) {
    if (own_index(members) < 0)
        return;
    struct group group = join(node, members);
    for (size_t root = 0; root < members.count; root++)
        every_kind(node, &group, root);
    leave(group);
}

// The orders differ from the address vector's, and the groups overlap.
SCENARIO(on_seven_ranks_and_subgroups, .ranks = 7, .needs_real_speed = true) {
    struct node *node = JOIN_FOR_COLLECTIVES();
    every_root(node, MEMBERS(3, 0, 6, 1, 5, 2, 4));
    every_root(node, MEMBERS(4));
    every_root(node, MEMBERS(6, 2));
    every_root(node, MEMBERS(5, 0, 2));
    node_leave(node);
}

SCENARIO(on_three_ranks, .ranks = 3, .lossy = true) {
    struct node *node = JOIN_FOR_COLLECTIVES();
    every_root(node, MEMBERS(0, 1, 2));

    // Two groups of the same members are distinct, so their operations may begin in either order.
    struct group groups[2];
    struct collective both[2];
    for (int i = 0; i < 2; i++)
        groups[i] = join(node, MEMBERS(0, 1, 2));
    for (int i = 0; i < 2; i++) {
        int which = (i + rank) % 2;
        both[which] = BEGIN(node, &groups[which], FI_ALLREDUCE, .count = 20000, .seed = 100 * which);
    }
    for (int i = 0; i < 2; i++)
        end(node, both[i], 0);

    for (int late = 0; late < ranks; late++) {
        if (rank == late)
            barrier(node);
        struct collective c = BEGIN(node, &groups[0], FI_BARRIER);
        if (rank != late) {
            CHECK(stays_pending(node, c.call));
            barrier(node);
        }
        end(node, c, 0);
    }
    leave(groups[0]);
    leave(groups[1]);
    node_leave(node);
}

// Rank 0 begins them all while rank 1 sleeps, whose helper thread must not take in more than the budget.
static void begin_long_before_the_other(enum fi_collective_op kind, size_t count) {
    struct node *node = JOIN_FOR_COLLECTIVES();
    struct group group = join(node, MEMBERS(0, 1));
    struct collective all[3];
    size_t before = resident_data_bytes();
    barrier(node);
    if (rank == 1) {
        await_turn(NULL);
        sleep_for(1);
        note("grown by %zu MiB", (resident_data_bytes() - before) / MIB);
        CHECK(resident_data_bytes() < before + 16 * MIB);
    }
    for (size_t i = 0; i < COUNT(all); i++)
        all[i] = BEGIN(node, &group, kind, .count = count, .seed = 10 * i);
    if (rank == 0)
        give_turn(1);
    for (size_t i = 0; i < COUNT(all); i++)
        end(node, all[i], 0);
    leave(group);
    node_leave(node);
}

SCENARIO(early_parts_stay_within_the_budget, .ranks = 2, .needs_real_speed = true,
         .setting = "FI_RSFAB_UNEXPECTED_LIMIT=1M", .may_warn = BUDGET_WARNING) {
    begin_long_before_the_other(FI_ALLGATHER, 5 * MIB);
}

SCENARIO(early_sums_stay_within_the_budget, .ranks = 2, .needs_real_speed = true,
         .setting = "FI_RSFAB_UNEXPECTED_LIMIT=1M", .may_warn = BUDGET_WARNING) {
    begin_long_before_the_other(FI_REDUCE_SCATTER, 2 * MIB);
}

SCENARIO(an_all_to_all_sends_no_part_early, .ranks = 2, .needs_real_speed = true,
         .setting = "FI_RSFAB_UNEXPECTED_LIMIT=1M") {
    begin_long_before_the_other(FI_ALLTOALL, 2 * MIB);
}

// An allgather shows who is in a set, and in what order. Ranks outside it join too, and may do no more.
static void check_members(struct node *node, struct fid_av_set *set, struct members members) {
    struct group group = join_set(node, set, members);
    if (own_index(members) >= 0)
        end(node, BEGIN(node, &group, FI_ALLGATHER, .count = 1), 0);
    else
        CHECK_EQ(fi_barrier(node->ep, fi_mc_addr(group.mc), NULL), -FI_EINVAL);
    leave(group);
}

SCENARIO(set_algebra, .ranks = 5, .placement = ONE_HOST, .may_warn = "^rsfab: .*(not a member|in the set)") {
    struct node *node = JOIN_FOR_COLLECTIVES();
    struct fid_av_set *set, *even = range(node, 0, 4, 2);
    struct fi_av_set_attr universe = {
        .start_addr = FI_ADDR_NOTAVAIL, .end_addr = FI_ADDR_NOTAVAIL, .flags = FI_UNIVERSE};
    OK(fi_av_set(node->av, &universe, &set, NULL));
    check_members(node, set, MEMBERS(0, 1, 2, 3, 4));
    check_members(node, range(node, 1, 4, 2), MEMBERS(1, 3));

    set = set_of(node, MEMBERS(3, 2));
    OK(fi_av_set_union(set, even));
    check_members(node, set, MEMBERS(3, 2, 0, 4));

    set = set_of(node, MEMBERS(4, 1, 0, 3));
    OK(fi_av_set_intersect(set, even));
    check_members(node, set, MEMBERS(4, 0));

    set = set_of(node, MEMBERS(4, 3, 0, 1));
    OK(fi_av_set_diff(set, even));
    check_members(node, set, MEMBERS(3, 1));

    OK(fi_av_set_union(even, even));
    OK(fi_av_set_remove(even, 0));
    CHECK_EQ(fi_av_set_remove(even, 0), -FI_EINVAL);
    OK(fi_av_set_insert(even, 1));
    CHECK_EQ(fi_av_set_insert(even, 1), -FI_EINVAL);
    check_members(node, even, MEMBERS(2, 4, 1));
    node_leave(node);
}

SCENARIO(queries_and_refusals, .ranks = 1, .path = "none", .may_warn = "^rsfab: .*(collective|event queue)") {
    struct node *node = JOIN_FOR_COLLECTIVES();
    for (enum fi_collective_op kind = FI_BARRIER; kind <= FI_GATHER; kind++) {
        bool reduces = kind == FI_REDUCE || kind == FI_ALLREDUCE || kind == FI_REDUCE_SCATTER;
        struct fi_collective_attr attributes = {.op = reduces ? FI_MAX : FI_NOOP,
                                                .datatype = kind == FI_BARRIER ? FI_VOID : FI_DOUBLE};
        note("collective %d", kind);
        OK(fi_query_collective(node->domain, kind, &attributes, 0));
        CHECK(attributes.max_members >= MAX_RANKS);
        CHECK(kind == FI_BARRIER || attributes.datatype_attr.size == sizeof(double));
    }
    struct fi_collective_attr bits_of_a_real = {.op = FI_BOR, .datatype = FI_DOUBLE};
    CHECK_EQ(fi_query_collective(node->domain, FI_ALLREDUCE, &bits_of_a_real, 0), -FI_EOPNOTSUPP);
    CHECK_EQ(fi_query_collective(node->domain, FI_REDUCE_SCATTER, &bits_of_a_real, 0), -FI_EOPNOTSUPP);

    struct group group = join(node, MEMBERS(0));
    fi_addr_t all = fi_mc_addr(group.mc);
    double in = 1, out = 0;
    CHECK_EQ(fi_allreduce(node->ep, &in, 1, NULL, &out, NULL, all, FI_DOUBLE, FI_BOR, 0, NULL),
             -FI_EOPNOTSUPP);
    CHECK_EQ(fi_allreduce(node->ep, &in, 1, NULL, NULL, NULL, all, FI_DOUBLE, FI_SUM, 0, NULL), -FI_EINVAL);
    CHECK_EQ(fi_alltoall(node->ep, &in, 1, NULL, NULL, NULL, all, FI_DOUBLE, 0, NULL), -FI_EINVAL);
    CHECK_EQ(fi_reduce_scatter(node->ep, &in, 1, NULL, &out, NULL, all, FI_DOUBLE, FI_BOR, 0, NULL),
             -FI_EOPNOTSUPP);
    CHECK_EQ(fi_broadcast(node->ep, &in, 1, NULL, all, 1, FI_DOUBLE, 0, NULL), -FI_EINVAL);
    CHECK_EQ(fi_barrier(node->ep, FI_ADDR_NOTAVAIL, NULL), -FI_EINVAL);
    CHECK_EQ(fi_close(&node->ep->fid), -FI_EBUSY);
    every_kind(node, &group, 0);
    leave(group);
    node_leave(node);

    node = JOIN(.with_caps = FI_COLLECTIVE);
    struct fid_av_set *set = set_of(node, MEMBERS(0));
    CHECK_EQ(fi_join_collective(node->ep, FI_ADDR_NOTAVAIL, set, 0, &group.mc, NULL), -FI_ENOEQ);
    OK(fi_close(&set->fid));
    node_leave(node);
}

// Of very different sizes, so that the order of adding shows in the sum.
static double term(int member, size_t index) {
    uint64_t bits = mix(1000 * member + index);
    return (double)(int32_t)bits / 3 / (double)(1ULL << (bits >> 59));
}

SCENARIO(sums_have_the_same_bits_however_members_arrive, .ranks = 7, .placement = ONE_HOST) {
    enum { ELEMENTS = 64, ROUNDS = 14 };
    struct node *node = JOIN_FOR_COLLECTIVES();
    double in[ELEMENTS];
    uint64_t first[ELEMENTS], sums[ELEMENTS], everyones[7][ELEMENTS];
    for (size_t i = 0; i < ELEMENTS; i++)
        in[i] = term(rank, i);
    for (int round = 0; round < ROUNDS; round++) {
        struct group group = join(node, MEMBERS(0, 1, 2, 3, 4, 5, 6));
        fi_addr_t all = fi_mc_addr(group.mc);
        // Seven is prime, so any step visits every rank.
        int step = 1 + round % 6, opener = round % ranks, next = (rank + step) % ranks;
        if (rank != opener)
            await_turn(node);
        struct transfer *call = new_call();
        OK(fi_allreduce(node->ep, in, ELEMENTS, NULL, sums, NULL, all, FI_DOUBLE, FI_SUM, 0, call));
        if (next != opener)
            give_turn(next);
        finish_call(node, call, COMPLETION_FLAGS, 0);
        if (round == 0)
            memcpy(first, sums, sizeof first);
        uint64_t slice[ELEMENTS / 7];
        call = new_call();
        OK(fi_reduce_scatter(node->ep, in, COUNT(slice), NULL, slice, NULL, all, FI_DOUBLE, FI_SUM, 0, call));
        finish_call(node, call, COMPLETION_FLAGS, 0);
        OK(memcmp(slice, first + rank * COUNT(slice), sizeof slice));
        call = new_call();
        OK(fi_allgather(node->ep, sums, ELEMENTS, NULL, everyones, NULL, all, FI_UINT64, 0, call));
        finish_call(node, call, COMPLETION_FLAGS, 0);
        for (int other = 0; other < ranks; other++)
            OK(memcmp(everyones[other], first, sizeof first));
        leave(group);
    }
    for (size_t i = 0; i < ELEMENTS; i++) {
        double error;
        memcpy(&error, &first[i], sizeof error);
        for (int other = 0; other < ranks; other++)
            error -= term(other, i);
        CHECK(error > -1e-4 && error < 1e-4);
    }
    node_leave(node);
}

// Each member in turn is the odd one: in its kind, its count, then its root. The group stays usable.
SCENARIO(mismatched_calls_fail_on_every_member, .ranks = 5, .placement = ONE_HOST) {
    struct node *node = JOIN_FOR_COLLECTIVES();
    struct group group = join(node, MEMBERS(0, 1, 2, 3, 4));
    for (int odd = 0; odd < ranks; odd++) {
        end(node, BEGIN(node, &group, rank == odd ? FI_BARRIER : FI_ALLREDUCE, .count = 1), FI_EINVAL);
        end(node, BEGIN(node, &group, FI_ALLGATHER, .count = rank == odd ? 3000 : 2), FI_EINVAL);
        end(node, BEGIN(node, &group, FI_REDUCE, .count = 1, .root = rank == odd), FI_EINVAL);
        end(node, BEGIN(node, &group, rank == odd ? FI_ALLTOALL : FI_BARRIER), FI_EINVAL);
        end(node, BEGIN(node, &group, rank == odd ? FI_REDUCE_SCATTER : FI_ALLTOALL, .count = 1), FI_EINVAL);
        end(node, BEGIN(node, &group, FI_ALLTOALL, .count = rank == odd ? 3000 : 2), FI_EINVAL);
        end(node, BEGIN(node, &group, FI_REDUCE_SCATTER, .count = rank == odd ? 3000 : 2), FI_EINVAL);
        end(node, BEGIN(node, &group, FI_ALLREDUCE, .count = 1, .seed = odd), 0);
        end(node, BEGIN(node, &group, FI_ALLTOALL, .count = 1, .seed = odd), 0);
    }
    if (rank == 0) {
        struct collective alone[COUNT(KINDS)];
        for (size_t i = 0; i < COUNT(KINDS); i++)
            alone[i] = BEGIN(node, &group, KINDS[i], .root = 1, .count = 1);
        leave(group);
        for (size_t i = 0; i < COUNT(KINDS); i++)
            end(node, alone[i], FI_ECANCELED);
    } else {
        leave(group);
    }
    node_leave(node);
}

static void end_with_death(struct node *node, struct collective c, int victim) {
    char process[32];
    snprintf(process, sizeof process, "(pid %d on ", pid_of(victim));
    check_contains(await(node, c.call)->explanation, process);
    end(node, c, FI_ECONNRESET);
}

// The victim is a leaf in one tree and inside the other, and most survivors have never exchanged a word with
// it. Those first try to when they call off an all-to-all, and find it absent.
SCENARIO(a_death_fails_every_survivor_by_name, .ranks = 5, .needs_real_speed = true,
         .may_warn = PEER_DIED "|" PEER_ABSENT) {
    enum { VICTIM = 4 };
    struct node *node = JOIN_FOR_COLLECTIVES();
    struct group groups[2];
    struct collective pending[2];
    groups[0] = join(node, MEMBERS(0, 1, 2, 3, VICTIM));
    groups[1] = join(node, MEMBERS(0, 1, 2, VICTIM, 3));
    for (int i = 0; rank != VICTIM && i < 2; i++)
        pending[i] = BEGIN(node, &groups[i], FI_ALLREDUCE, .count = 1);
    barrier(node);
    if (rank == VICTIM) {
        kill_rank(VICTIM);
        return;
    }
    for (int i = 0; i < 2; i++) {
        end_with_death(node, pending[i], VICTIM);
        end_with_death(node, BEGIN(node, &groups[i], FI_BARRIER), VICTIM);
        end_with_death(node, BEGIN(node, &groups[i], FI_ALLTOALL, .count = 1), VICTIM);
        end_with_death(node, BEGIN(node, &groups[i], FI_REDUCE_SCATTER, .count = 1), VICTIM);
        leave(groups[i]);
    }
    struct group survivors = join(node, MEMBERS(0, 1, 2, 3));
    every_kind(node, &survivors, 0);
    leave(survivors);
    node_leave(node);
}

// The victim has passed on its child's call, so the first three members go on to exchange their parts. The
// child never does, and they wait for it before they wait for the victim.
SCENARIO(a_death_halfway_through_an_all_to_all_fails_every_survivor, .ranks = 5, .needs_real_speed = true,
         .may_warn = PEER_DIED) {
    enum { VICTIM = 3, CHILD = 4 };
    struct node *node = JOIN_FOR_COLLECTIVES();
    struct group group = join(node, MEMBERS(0, 1, 2, VICTIM, CHILD));
    end(node, BEGIN(node, &group, FI_ALLTOALL, .count = 1), 0);
    prepare_for_a_death(node);
    if (rank < VICTIM)
        await_stop(node, VICTIM);
    struct collective c = BEGIN(node, &group, FI_ALLTOALL, .count = 2100);
    if (rank == CHILD)
        give_turn(VICTIM);
    if (rank == VICTIM) {
        await_turn(node);
        progress_for(node, 0.2);
        stop_rank(VICTIM);
        return;
    }
    if (rank == 0) {
        progress_for(node, 0.2);
        kill_rank(VICTIM);
    }
    end_with_death(node, c, VICTIM);
    barrier(node);
    leave(group);
    node_leave(node);
}

// Each survivor tells the other of every failure, in a message that no round takes. Some of those come before
// their round has ended, and some after.
SCENARIO(failed_all_to_alls_leave_nothing_behind, .ranks = 3, .placement = ONE_HOST, .needs_real_speed = true,
         .may_warn = PEER_DIED) {
    enum { VICTIM = 2, ROUNDS = 40000, WARM_UP = 10000 };
    struct node *node = JOIN_FOR_COLLECTIVES();
    struct group group = join(node, MEMBERS(0, VICTIM, 1));
    end(node, BEGIN(node, &group, FI_ALLTOALL, .count = 1), 0);
    barrier(node);
    if (rank == VICTIM) {
        kill_rank(VICTIM);
        return;
    }
    size_t before = 0;
    for (int round = 0; round < ROUNDS; round++) {
        if (round == WARM_UP)
            before = resident_data_bytes();
        struct transfer *call = new_call();
        OK(fi_alltoall(node->ep, NULL, 0, NULL, NULL, NULL, fi_mc_addr(group.mc), FI_UINT32, 0, call));
        finish_call(node, call, COMPLETION_FLAGS, FI_ECONNRESET);
    }
    note("grown by %zd KiB", (ssize_t)(resident_data_bytes() - before) / 1024);
    CHECK(resident_data_bytes() < before + MIB);
    barrier(node);
    leave(group);
    node_leave(node);
}

// The members sleep, and a join is driven by nothing but the wait for its event.
static void join_and_work_asleep(uint32_t addr_format) {
    struct node *node = JOIN(.with_caps = FI_COLLECTIVE, .events = true, .wait_obj = FI_WAIT_UNSPEC,
                             .addr_format = addr_format);
    struct group group = {MEMBERS(0, 1, 2), range(node, 0, 2, 1), NULL};
    uint32_t kind;
    struct fi_eq_entry event;
    sleep_for(0.02 * rank);
    OK(fi_join_collective(node->ep, FI_ADDR_NOTAVAIL, group.set, 0, &group.mc, NULL));
    CHECK_EQ(fi_eq_sread(node->eq, &kind, &event, sizeof event, 20000, 0), sizeof event);
    CHECK_EQ(kind, FI_JOIN_COMPLETE);
    sleep_for(0.02 * rank);
    every_kind(node, &group, 1);
    leave(group);
    node_leave(node);
}

SCENARIO(members_may_sleep_and_have_socket_addresses, .ranks = 3, .needs_real_speed = true) {
    join_and_work_asleep(FI_FORMAT_UNSPEC);
    join_and_work_asleep(FI_SOCKADDR_IN);
}

// The hosts have three members, two and one, and no two neighbours in the group's order share one.
SCENARIO(on_hosts_with_several_members, .ranks = 6, .placement = OWN_HOSTS, .path = "any") {
    const int host_of[] = {0, 1, 0, 3, 0, 1};
    enter_host(host_of[rank]);
    struct node *node = JOIN_FOR_COLLECTIVES();
    struct group group = join(node, MEMBERS(0, 1, 2, 3, 4, 5));
    for (int root = 0; root < ranks; root++)
        kinds_from(1, node, &group, root);

    // Each host combines first, so only its first member uses the network.
    barrier(node);
    CHECK_EQ(counters_of(node, FI_RSFAB_PATH_UDP).sent_messages > 0, host_of[rank] == rank);
    CHECK_EQ(counters_of(node, FI_RSFAB_PATH_SHM).sent_messages > 0, rank != 3);

    // An all-to-all sends each part straight to its member, so nobody carries a part for another.
    enum { ELEMENTS = 25000, PART = ELEMENTS * sizeof(uint32_t) };
    const size_t on_other_hosts[] = {3, 4, 3, 5, 3, 4};
    size_t before = counters_of(node, FI_RSFAB_PATH_UDP).sent_bytes;
    end(node, BEGIN(node, &group, FI_ALLTOALL, .count = ELEMENTS), 0);
    barrier(node);
    CHECK_EQ((counters_of(node, FI_RSFAB_PATH_UDP).sent_bytes - before) / PART, on_other_hosts[rank]);
    leave(group);
    node_leave(node);
}

// A vector states only its whole length, and its pieces need not end where the parts do.
SCENARIO(parts_in_vectors_and_in_place, .ranks = 3, .may_warn = "^rsfab: .*collective") {
    enum { PART = 2, WHOLE = 3 * PART };
    struct node *node = JOIN_FOR_COLLECTIVES();
    struct group group = join(node, MEMBERS(0, 1, 2));
    uint32_t in[WHOLE], out[WHOLE + 1] = {0};
    for (int i = 0; i < WHOLE; i++)
        in[i] = 100 * rank + i;
    struct fi_ioc given[] = {{in, 1}, {in + 1, WHOLE - 1}}, got[] = {{out, 3}, {out + 3, WHOLE - 3}};
    struct fi_msg_collective message = {.msg_iov = given,
                                        .iov_count = COUNT(given),
                                        .coll_addr = fi_mc_addr(group.mc),
                                        .coll = FI_ALLTOALL,
                                        .datatype = FI_UINT32,
                                        .op = FI_SUM,
                                        .context = new_call()};
    OK(node->ep->collective->msg(node->ep, &message, got, NULL, COUNT(got), FI_COMPLETION));
    finish_call(node, message.context, COMPLETION_FLAGS, 0);
    for (int i = 0; i <= WHOLE; i++)
        CHECK_EQ(out[i], i < WHOLE ? 100 * (i / PART) + rank * PART + i % PART : 0);

    // A second all-to-all puts everything back.
    message.context = new_call();
    OK(fi_alltoall(node->ep, out, PART, NULL, out, NULL, message.coll_addr, FI_UINT32, 0, message.context));
    finish_call(node, message.context, COMPLETION_FLAGS, 0);
    OK(memcmp(out, in, sizeof in));

    // The result is too short, and then one element does not divide among three members.
    CHECK_EQ(node->ep->collective->msg(node->ep, &message, got, NULL, 1, FI_COMPLETION), -FI_EINVAL);
    message.iov_count = 1;
    CHECK_EQ(node->ep->collective->msg(node->ep, &message, given, NULL, 1, FI_COMPLETION), -FI_EINVAL);

    message.iov_count = COUNT(given);
    message.coll = FI_REDUCE_SCATTER;
    message.context = new_call();
    OK(node->ep->collective->msg(node->ep, &message, &(struct fi_ioc){out, PART}, NULL, 1, FI_COMPLETION));
    finish_call(node, message.context, COMPLETION_FLAGS, 0);
    for (int i = 0; i < WHOLE; i++)
        CHECK_EQ(out[i], i < PART ? 300 + 3 * (rank * PART + i) : (int)in[i]);
    leave(group);
    node_leave(node);
}

SCENARIO(of_a_megabyte_and_of_nothing, .ranks = 3, .needs_real_speed = true) {
    struct node *node = JOIN_FOR_COLLECTIVES();
    struct group group = join(node, MEMBERS(2, 0, 1));
    for (size_t i = 0; i < 2 * COUNT(KINDS); i++)
        end(node,
            BEGIN(node, &group, KINDS[i / 2], .root = i % 3, .count = i % 2 ? 0 : MIB / 4 + 1,
                  .seed = 10 * i),
            0);
    leave(group);
    node_leave(node);
}
