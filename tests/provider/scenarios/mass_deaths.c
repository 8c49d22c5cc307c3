// Many ranks of one host are killed together, while its kernel sends the other host about one ICMP error a
// second. The survivors are the last ranks, on that other host.
#include "../harness/scenario.h"

enum { FULL_HOST = 32, NOTICE_SECONDS = 10, UNSENT_TAG = 1 };

#define ON_A_HOST_OF(crowd, survivors)                                                                       \
    .ranks = (crowd) + (survivors), .ranks_per_host = (crowd), .placement = OWN_HOSTS

// Each survivor greets each of the crowd, and has time to learn how their host shows a death.
static struct node *meet_the_crowd(int crowd) {
    struct node *node = JOIN();
    for (int survivor = crowd; survivor < ranks; survivor++)
        for (int member = 0; member < crowd; member++) {
            catch_up(node, survivor, member);
            catch_up(node, member, survivor);
        }
    barrier(node);
    if (rank < crowd)
        sleep_for(1.5);
    else
        progress_for(node, 1.5);
    barrier(node);
    return node;
}

static _Noreturn void die_with_the_others(void) {
    die_after(0.2);
    for (;;)
        pause();
}

static void notice_deaths(struct node *node, int first, int end) {
    struct transfer *waiting[FULL_HOST];
    for (int victim = first; victim < end; victim++)
        waiting[victim] = POST(node, RECEIVE, .peer = victim, .tag = UNSENT_TAG, .size = TINY);
    for (int victim = first; victim < end; victim++)
        await_end(node, victim);
    double killed = now();
    for (int victim = first; victim < end; victim++) {
        WHILE_WAITING (!waiting[victim]->done)
            if (!collect(node) && now() - killed > NOTICE_SECONDS)
                fail("the death of rank %d is still unnoticed after %d s", victim, NOTICE_SECONDS);
        finish_with_lost_peer(node, waiting[victim], FI_ECONNRESET);
    }
}

static void outlive_a_full_host(void) {
    struct node *node = meet_the_crowd(FULL_HOST);
    if (rank < FULL_HOST)
        die_with_the_others();
    notice_deaths(node, 0, FULL_HOST);
    node_leave(node);
}

SCENARIO(one_survivor_notices_them_all, ON_A_HOST_OF(FULL_HOST, 1), .greedy = true, .may_warn = PEER_DIED) {
    outlive_a_full_host();
}

SCENARIO(eight_survivors_notice_them_all, ON_A_HOST_OF(FULL_HOST, 8), .greedy = true, .may_warn = PEER_DIED) {
    outlive_a_full_host();
}

// Rank 0 is stopped while the rest of its host dies, and for longer than a death may take to show.
static void spare_the_stopped_rank(void) {
    int survivor = ranks - 1;
    struct node *node = meet_the_crowd(survivor);
    if (rank == 0) {
        stop_rank(0);
        RUN(node, RECEIVE, .peer = survivor, .size = SMALL);
    } else if (rank == survivor) {
        await_stop(node, 0);
        double stopped = now();
        struct transfer *out = send_to_be_delivered(node, 0, SMALL);
        notice_deaths(node, 1, survivor);
        progress_for(node, stopped + NOTICE_SECONDS + 1 - now());
        resume_rank(0);
        finish(node, out);
    } else {
        die_with_the_others();
    }
    converse(node, survivor - rank);
    node_leave(node);
}

SCENARIO(a_stopped_neighbour_is_not_among_them, ON_A_HOST_OF(5, 1), .heavy = true,
         .may_warn = PEER_DIED "|" PEER_IS_SILENT) {
    spare_the_stopped_rank();
}

// Here a refused connection says nothing about the rank that was called.
SCENARIO(nor_behind_a_firewall_that_resets_all_tcp, ON_A_HOST_OF(2, 1), .heavy = true,
         .may_warn = PEER_DIED "|" PEER_IS_SILENT) {
    if (rank == 0)
        filter_arrivals("meta l4proto tcp", "reject with tcp reset");
    spare_the_stopped_rank();
}
