// What was reported complete is delivered, however its sender ends.
#include "../harness/scenario.h"

enum { COMPLETES_AT_ONCE = 200000 };

static void run_injects(struct node *node, enum verb verb, uint64_t count) {
    for (uint64_t i = 0; i < count; i++)
        RUN(node, verb, .form = verb == SEND ? INJECT : PLAIN, .peer = 1 - rank, .seed = i,
            .size = INJECT_SIZE);
}

// Tells the other rank how many were accepted before the first that stays refused.
static void inject_until_refused(struct node *node) {
    uint64_t count = 0;
    for (;; count++) {
        CHECK(count < 10000);
        struct transfer *inject =
            prepare((struct op){SEND, INJECT, .peer = 1, .seed = count, .size = INJECT_SIZE});
        ssize_t result;
        for (int tries = 0; (result = submit(node, inject)) == -FI_EAGAIN && tries < 50; tries++)
            progress_for(node, 0.01);
        release(inject);
        if (result == -FI_EAGAIN)
            break;
        OK(result);
    }
    memcpy(name_slot(ranks), &count, sizeof count);
}

static void receive_what_was_accepted(struct node *node) {
    uint64_t count;
    memcpy(&count, name_slot(ranks), sizeof count);
    CHECK(count > 0);
    run_injects(node, RECEIVE, count);
}

// A scenario that returns calls exit(0).
SCENARIO(a_completed_send_survives_exit, ON_TWO_HOSTS) {
    struct node *node = JOIN();
    if (rank == 1)
        await_end(NULL, 0);
    RUN(node, rank == 0 ? SEND : RECEIVE, .peer = 1 - rank, .size = COMPLETES_AT_ONCE);
    if (rank == 1)
        node_close(node);
}

// The first of them is the first contact too.
SCENARIO(injects_survive_exit, .ranks = 2, .path = "any") {
    struct node *node = JOIN();
    if (rank == 1)
        await_end(NULL, 0);
    run_injects(node, rank == 0 ? SEND : RECEIVE, 200);
    if (rank == 1)
        node_close(node);
}

SCENARIO(an_exit_resends, .ranks = 2, .lossy = true, .path = "any") {
    struct node *node = JOIN();
    // Only a rank that closes prints the counts that show the loss.
    run_injects(node, rank == 1 ? SEND : RECEIVE, 1000);
    if (rank == 1)
        await_end(NULL, 0);
    run_injects(node, rank == 0 ? SEND : RECEIVE, 200);
    if (rank == 1)
        node_close(node);
}

static struct node *late_sender;

static void send_late(void) {
    run_injects(late_sender, SEND, 200);
}

// The handler is older than the endpoint, so it runs after any that the provider could have registered.
SCENARIO(an_exit_handler_can_still_send, .ranks = 2, .needs_real_speed = true) {
    if (rank == 0)
        OK(atexit(send_late));
    late_sender = JOIN();
    if (rank == 1) {
        await_end(NULL, 0);
        run_injects(late_sender, RECEIVE, 200);
        node_close(late_sender);
    }
}

// The receiver has told the sender to stop, and does not poll again before the sender has gone.
static void end_while_held_back(bool closes) {
    struct node *node = join_and_greet((struct options){0});
    if (rank == 0) {
        await_turn(node);
        inject_until_refused(node);
    } else {
        give_turn(0);
        await_end(NULL, 0);
        receive_what_was_accepted(node);
    }
    if (closes || rank == 1)
        node_close(node);
}

SCENARIO(close_does_not_wait_for_receives, .ranks = 2, .setting = "FI_RSFAB_UNEXPECTED_LIMIT=1M",
         .warns = BUDGET_WARNING, .needs_real_speed = true) {
    end_while_held_back(true);
}

SCENARIO(exit_does_not_wait_for_receives, .ranks = 2, .setting = "FI_RSFAB_UNEXPECTED_LIMIT=1M",
         .warns = BUDGET_WARNING, .needs_real_speed = true) {
    end_while_held_back(false);
}

// Rank 0 closes while rank 1 is stopped, and rank 2 resumes that much later.
SCENARIO(close_outwaits_a_stopped_peer, .ranks = 3, .heavy = true, .may_warn = PEER_IS_SILENT) {
    struct node *node = JOIN();
    if (rank < 2)
        converse(node, 1 - rank);
    barrier(node);
    if (rank == 0) {
        stop_rank(1);
        inject_until_refused(node);
        give_turn(2);
    } else if (rank == 1) {
        await_end(NULL, 0);
        receive_what_was_accepted(node);
    } else {
        await_turn(NULL);
        sleep_for(12);
        resume_rank(1);
    }
    node_close(node);
}

SCENARIO(close_gives_up_after_the_timeout, .ranks = 2, .path = "any", .setting = "FI_RSFAB_PEER_TIMEOUT=3",
         .needs_real_speed = true) {
    struct node *node = join_and_greet((struct options){0});
    if (rank == 1)
        for (;;)
            progress_for(node, 1);
    stop_rank(1);
    inject_until_refused(node);
    capture_stderr();
    OK(fi_close(&node->ep->fid));
    check_contains(captured_stderr(), "peer ");
    kill_rank(1);
}

// The message is past the sender's queue, so only the path knows that it has not arrived.
SCENARIO(exit_gives_up_after_the_timeout, .ranks = 3, .placement = OWN_HOSTS, .path = "any",
         .setting = "FI_RSFAB_PEER_TIMEOUT=2",
         .warns = "^rsfab: closing an endpoint drops .*peer [0-9a-f]{16}") {
    struct node *node = JOIN();
    if (rank < 2)
        converse(node, 1 - rank);
    barrier(node);
    if (rank == 0) {
        stop_rank(1);
        RUN(node, SEND, .peer = 1, .size = SMALL);
    } else if (rank == 1) {
        for (;;)
            progress_for(node, 1);
    } else {
        await_end(NULL, 0);
        kill_rank(1);
    }
}
