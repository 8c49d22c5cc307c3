// Peers that fall silent, as under a debugger or a batch system's suspend.
#include "../harness/scenario.h"

// Rank 2 stops and resumes the others while they talk.
SCENARIO(resume_at_random_moments, .ranks = 3) {
    struct node *node = JOIN();
    if (rank == 2) {
        for (int round = 0; round < 100; round++) {
            int other = (int)random_below(2);
            sleep_for(1e-6 * (double)random_below(3000));
            stop_rank(other);
            sleep_for(1e-6 * (double)random_below(10000));
            resume_rank(other);
        }
        RUN(node, SEND, .peer = 0);
    } else {
        // Rank 0 passes the word on in one more message after each conversation.
        struct transfer *enough = rank == 0 ? POST(node, RECEIVE, .peer = 2) : NULL;
        for (bool more = true; more;) {
            converse(node, 1 - rank);
            if (enough) {
                more = !enough->done;
                RUN(node, SEND, .peer = 1, .tag = more);
            } else {
                struct transfer *word = POST(node, RECEIVE, .peer = 0, .ignore = 1);
                word->op.tag = await(node, word)->cq.tag;
                more = word->op.tag != 0;
                finish(node, word);
            }
        }
        if (enough)
            finish(node, enough);
    }
    node_leave(node);
}

// The stopped rank has asked for far more than the sender's staging memory, and must not tie it all up.
SCENARIO(do_not_hold_up_other_pairs, .ranks = 3) {
    enum { STOPPED = 2, MESSAGES = 400 };
    static struct transfer *transfers[MESSAGES];
    struct node *node = JOIN();
    for (size_t i = 0; rank != 1 && i < MESSAGES; i++)
        transfers[i] = POST(node, rank == 0 ? SEND : RECEIVE, .peer = STOPPED - rank, .seed = i,
                            .size = protocol_sizes[i % PROTOCOLS]);
    if (rank == STOPPED) {
        await(node, transfers[PROTOCOLS - 1]);
        stop_rank(rank);
    } else {
        await_stop(node, STOPPED);
        for (int round = 0; round < 20; round++)
            converse(node, 1 - rank);
        if (rank == 0)
            resume_rank(STOPPED);
    }
    for (size_t i = 0; rank != 1 && i < MESSAGES; i++)
        finish(node, transfers[i]);
    node_leave(node);
}

SCENARIO(first_contact_waits_for_them, .ranks = 2) {
    struct node *node = JOIN();
    if (rank == 0) {
        stop_rank(1);
        struct transfer *out = send_to_be_delivered(node, 1, SMALL);
        progress_for(node, 1);
        CHECK(stays_pending(node, out));
        resume_rank(1);
        finish(node, out);
    } else {
        RUN(node, RECEIVE, .peer = 0, .size = SMALL);
    }
    node_leave(node);
}

// Rank 2 is just as silent, but nothing waits on it, so there is only one warning.
SCENARIO(are_named_after_ten_seconds, .ranks = 3, .heavy = true) {
    struct node *node = JOIN();
    for (int other = 1; other < ranks; other++)
        if (rank == 0 || rank == other)
            converse(node, other - rank);
    barrier(node);
    if (rank == 0) {
        stop_rank(1);
        stop_rank(2);
        struct transfer *out = send_to_be_delivered(node, 1, SMALL);
        capture_stderr();
        progress_for(node, 9);
        CHECK_EQ(strlen(captured_stderr()), 0);
        capture_stderr();
        progress_for(node, 5);
        const char *warning = captured_stderr();
        char process[32];
        snprintf(process, sizeof process, "(pid %d on ", pid_of(1));
        check_contains(warning, process);
        check_contains(warning, "silent");
        CHECK_EQ(strcspn(warning, "\n") + 1, strlen(warning));
        CHECK(stays_pending(node, out));
        resume_rank(1);
        resume_rank(2);
        finish(node, out);
    } else if (rank == 1) {
        RUN(node, RECEIVE, .peer = 0, .size = SMALL);
    }
    node_leave(node);
}

SCENARIO(fail_after_the_timeout, .ranks = 2, .setting = "FI_RSFAB_PEER_TIMEOUT= 2 S",
         .may_warn = PEER_TIMED_OUT) {
    struct node *node = JOIN();
    converse(node, 1 - rank);
    barrier(node);
    if (rank == 1)
        for (;;)
            pause();
    stop_rank(1);
    double started = now();
    struct transfer *waiting[] = {send_to_be_delivered(node, 1, TINY), send_to_be_delivered(node, 1, LARGE),
                                  POST(node, READ, .peer = 1, .size = TINY), POST(node, RECEIVE, .peer = 1)};
    for (size_t i = 0; i < COUNT(waiting); i++)
        finish_with_lost_peer(node, waiting[i], FI_ETIMEDOUT);
    CHECK(now() - started >= 1);
    kill_rank(1);
    node_close(node);
}

// A long send is pending while the whole job is suspended for longer than the timeout.
SCENARIO(a_suspended_job_does_not_time_out, .ranks = 3, .setting = "FI_RSFAB_PEER_TIMEOUT=2") {
    struct node *node = JOIN();
    struct transfer *out = rank == 0 ? send_to_be_delivered(node, 1, LARGE) : NULL;
    catch_up(node, 0, 1);
    barrier(node);
    if (rank == 2) {
        stop_rank(1);
        stop_rank(0);
        sleep_for(4);
        resume_rank(0);
        sleep_for(0.2);
        resume_rank(1);
    }
    barrier(node);
    if (rank < 2)
        finish(node, out ? out : POST(node, RECEIVE, .peer = 0, .size = LARGE));
    node_leave(node);
}

SCENARIO(a_busy_peer_is_not_silent, .ranks = 2, .setting = "FI_RSFAB_PEER_TIMEOUT=2s") {
    struct node *node = JOIN();
    if (rank == 1)
        sleep_for(4);
    converse(node, 1 - rank);
    node_leave(node);
}

// The receive makes first contact only to watch the peer, so the 30 s for a first contact do not apply.
SCENARIO(that_never_spoke_fail_a_receive_after_the_timeout, .ranks = 2, .path = "none",
         .setting = "FI_RSFAB_PEER_TIMEOUT=2", .may_warn = PEER_NEVER_ANSWERED) {
    struct node *node = JOIN();
    if (rank == 1)
        for (;;)
            pause();
    stop_rank(1);
    double started = now();
    struct transfer *in = POST(node, RECEIVE, .peer = 1);
    CHECK(await(node, in)->cq.err);
    CHECK(now() - started < 25);
    release(in);
    kill_rank(1);
    node_close(node);
}
