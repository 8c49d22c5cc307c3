// SIGKILL at random moments. Rank 0 survives, rank 1 is a bystander, and the rest die in turn.
#include "../harness/scenario.h"

enum { FIRST_VICTIM = 2, VICTIMS = 12, WINDOW = 16, KEY = 1 };
static const double NOTICE_SECONDS = 10;

// Message `number` of an endless stream in which every protocol is always in flight.
static struct transfer *post_numbered(struct node *node, enum verb verb, int other, uint64_t number) {
    struct op op = {verb, .peer = other, .tag = number, .size = protocol_sizes[mix(number) % PROTOCOLS],
                    .key = KEY};
    if (verb == SEND && number % 2)
        op.flags = number % 4 == 1 ? FI_DELIVERY_COMPLETE : FI_MATCH_COMPLETE;
    if (verb == READ)
        op.tag = 0;
    return post(node, op);
}

// Returns once the peer is known to be dead. Each operation was either exactly right or an error.
static void stream(struct node *node, enum verb verb, int other) {
    struct transfer *window[WINDOW];
    uint64_t posted = 0;
    bool lost = false;
    for (uint64_t next = 0; !lost || next < posted; next++) {
        for (; !lost && posted < next + WINDOW; posted++)
            window[posted % WINDOW] = post_numbered(node, verb, other, posted);
        struct transfer *transfer = window[next % WINDOW];
        if (await(node, transfer)->cq.err) {
            finish_with_lost_peer(node, transfer, FI_ECONNRESET);
            lost = true;
        } else {
            finish(node, transfer);
        }
    }
}

static _Noreturn void be_victim(struct node *node, enum verb survivors_verb) {
    struct region region = region_open(node, LARGE, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
    buffer_fill(&region.buffer, payload_seed((struct op){0}));
    await_turn(NULL);
    catch_up(node, 0, rank);
    catch_up(node, rank, 0);
    await_turn(node);
    seed_random(random_below(UINT32_MAX) + rank);
    die_after(1e-6 * (double)random_below(4 << rank));
    if (survivors_verb == SEND || survivors_verb == RECEIVE)
        stream(node, survivors_verb == SEND ? RECEIVE : SEND, 0);
    else
        progress_for(node, NOTICE_SECONDS);
    fail("outlived the survivor");
}

static void outlive_victims(enum verb verb) {
    struct node *node = JOIN();
    if (rank >= FIRST_VICTIM)
        be_victim(node, verb);
    for (int victim = FIRST_VICTIM; victim < ranks; victim++) {
        note("victim %d", victim);
        struct transfer *aside = POST(node, rank == 0 ? RECEIVE : SEND, .peer = 1 - rank, .size = MIB);
        if (rank == 0) {
            give_turn(victim);
            catch_up(node, 0, victim);
            catch_up(node, victim, 0);
            // Each victim has a host of its own there, which must answer by UDP before a death can show.
            if (is_on_standin())
                progress_for(node, 1);
            give_turn(victim);
            double started = now();
            stream(node, verb, victim);
            CHECK(now() - started < NOTICE_SECONDS);
            for (enum verb late = SEND; late <= READ; late++)
                finish_with_lost_peer(node, post_numbered(node, late, victim, UINT32_MAX), FI_ECONNRESET);
        }
        finish(node, aside);
        converse(node, 1 - rank);
    }
    node_leave(node);
}

SCENARIO(senders, .ranks = FIRST_VICTIM + VICTIMS, .heavy = true, .may_warn = PEER_DIED) {
    outlive_victims(RECEIVE);
}

SCENARIO(receivers, .ranks = FIRST_VICTIM + VICTIMS, .heavy = true, .may_warn = PEER_DIED) {
    outlive_victims(SEND);
}

SCENARIO(write_targets, .ranks = FIRST_VICTIM + VICTIMS, .heavy = true, .may_warn = PEER_DIED) {
    outlive_victims(WRITE);
}

SCENARIO(read_targets, .ranks = FIRST_VICTIM + VICTIMS, .heavy = true, .may_warn = PEER_DIED) {
    outlive_victims(READ);
}

SCENARIO(before_first_contact, .needs_real_speed = true, .ranks = 3, .may_warn = PEER_ABSENT) {
    struct node *node = JOIN();
    if (rank == FIRST_VICTIM)
        pause();
    if (rank == 0) {
        kill_rank(FIRST_VICTIM);
        struct transfer *out =
            POST(node, SEND, .peer = FIRST_VICTIM, .size = TINY, .flags = FI_DELIVERY_COMPLETE);
        check_contains(await(node, out)->explanation, "peer ");
        finish_with_error(node, out, FI_EHOSTUNREACH);
    }
    converse(node, 1 - rank);
    node_leave(node);
}

SCENARIO(during_first_contact, .needs_real_speed = true, .ranks = 3, .may_warn = PEER_ABSENT "|" PEER_DIED) {
    struct node *node = JOIN();
    if (rank == FIRST_VICTIM)
        for (;;)
            pause();
    if (rank == 0) {
        stop_rank(FIRST_VICTIM);
        struct transfer *out =
            POST(node, SEND, .peer = FIRST_VICTIM, .size = TINY, .flags = FI_DELIVERY_COMPLETE);
        CHECK(stays_pending(node, out));
        kill_rank(FIRST_VICTIM);
        finish_with_error(node, out,
                          await(node, out)->cq.err == FI_ECONNRESET ? FI_ECONNRESET : FI_EHOSTUNREACH);
    }
    converse(node, 1 - rank);
    node_leave(node);
}

// A poll that uses up the receives leaves the rest in the ring, and the death must wait behind them.
SCENARIO(with_messages_left_in_the_ring, .ranks = 2, .placement = ONE_HOST, .may_warn = PEER_DIED) {
    enum { MESSAGES = 60 };
    struct node *node = JOIN();
    converse(node, 1 - rank);
    barrier(node);
    if (rank == 1) {
        // Until then the receiver may be polling in the barrier.
        await_turn(NULL);
        for (size_t i = 0; i < MESSAGES; i++)
            RUN(node, SEND, INJECT, .peer = 0, .seed = i, .size = TINY);
        give_turn(0);
        await_turn(NULL);
    }
    give_turn(1);
    await_turn(NULL);
    kill_rank(1);
    for (size_t i = 0; i < MESSAGES; i++) {
        RUN(node, RECEIVE, .peer = 1, .seed = i, .size = TINY);
        // Long enough in all for several checks of the peer.
        sleep_for(0.01);
    }
    finish_with_lost_peer(node, POST(node, RECEIVE, .peer = 1, .size = TINY), FI_ECONNRESET);
    node_close(node);
}

// What arrived whole can still be received. A long message was only announced, and fails.
SCENARIO(with_messages_queued, .ranks = 2, .may_warn = PEER_DIED) {
    struct node *node = JOIN();
    for (size_t i = 0; rank == 1 && i < PROTOCOLS; i++)
        POST(node, SEND, .peer = 0, .tag = i, .size = protocol_sizes[i]);
    catch_up(node, 1, 0);
    // On verbs a death shows only once the peer's host has answered by UDP, which follows first contact.
    progress_for(node, rank == 1 ? NOTICE_SECONDS : 1.5);
    struct transfer *anyone = POST(node, RECEIVE, .any_source = true, .tag = PROTOCOLS);
    kill_rank(1);
    finish_with_lost_peer(node, POST(node, RECEIVE, .peer = 1, .tag = PROTOCOLS + 1), FI_ECONNRESET);
    for (size_t i = 0; i < PROTOCOLS; i++) {
        struct transfer *in = POST(node, RECEIVE, .peer = 1, .tag = i, .size = protocol_sizes[i]);
        if (protocol_sizes[i] == LARGE)
            finish_with_lost_peer(node, in, FI_ECONNRESET);
        else
            finish(node, in);
    }
    // Another sender could still match this one.
    CHECK(stays_pending(node, anyone));
    node_close(node);
    release(anyone);
}
