// Peers behind firewalls, and peers that have been replaced. Rank 0 tries to reach rank 1.
#include "../harness/scenario.h"

static void hide_behind_firewall(const char *action, double least_seconds, double most_seconds) {
    if (rank == 1) {
        configure_host("ip address add 198.18.9.9/16 dev eth0");
        filter_arrivals("meta l4proto udp", action);
    }
    struct node *node = JOIN();
    if (rank == 0) {
        double started = now();
        struct transfer *out = send_to_be_delivered(node, 1, TINY);
        const char *explanation = await(node, out)->explanation;
        double waited = now() - started;
        note("waited %.1f s", waited);
        CHECK(waited >= least_seconds && waited < most_seconds);
        const char *parts[] = {"peer ", address_of(1), "198.18.9.9", "firewall"};
        for (size_t i = 0; i < COUNT(parts); i++)
            check_contains(explanation, parts[i]);
        finish_with_error(node, out, FI_EHOSTUNREACH);
        give_turn(1);
    } else {
        await_turn(NULL);
    }
    node_leave(node);
}

SCENARIO(a_firewall_that_drops, ON_TWO_HOSTS, .heavy = true, .path = "any",
         .may_warn = PEER_IS_SILENT "|" PEER_NEVER_ANSWERED) {
    hide_behind_firewall("drop", 25, 60);
}

SCENARIO(a_firewall_that_rejects, ON_TWO_HOSTS, .path = "any", .may_warn = PEER_ABSENT) {
    hide_behind_firewall("reject", 0, 10);
}

// Rank 0 will not hear from the kernel of rank 1's host.
static struct node *connect_without_icmp(void) {
    filter_arrivals("meta l4proto icmp", "drop");
    struct node *node = JOIN();
    converse(node, 1 - rank);
    barrier(node);
    return node;
}

SCENARIO(a_death_without_icmp_is_a_silence, ON_TWO_HOSTS, .setting = "FI_RSFAB_PEER_TIMEOUT=2",
         .may_warn = PEER_TIMED_OUT) {
    struct node *node = connect_without_icmp();
    if (rank == 1)
        kill_rank(rank);
    await_end(node, 1);
    finish_with_lost_peer(node, send_to_be_delivered(node, 1, TINY), FI_ETIMEDOUT);
    node_close(node);
}

// Rank 1 is killed, and its child starts afresh on the same port. The child must not get its parent's mail.
SCENARIO(a_restarted_peer_is_a_new_peer, ON_TWO_HOSTS, .setting = "FI_RSFAB_PORTS=5000",
         .may_warn = PEER_DIED) {
    struct node *node = connect_without_icmp();
    if (rank == 1) {
        if (fork() != 0)
            kill_rank(rank);
        await_end(NULL, 1);
        closefrom(STDERR_FILENO + 1);
        node = OPEN();
        publish_name(node, ranks);
        give_turn(0);
        struct transfer *misdelivered = POST(node, RECEIVE, .any_source = true, .size = TINY);
        converse(node, insert_name(node, 0));
        CHECK(stays_pending(node, misdelivered));
        node_close(node);
        give_turn(0);
        return;
    }
    await_turn(node);
    finish_with_lost_peer(node, send_to_be_delivered(node, 1, TINY), FI_ECONNRESET);
    converse(node, insert_name(node, ranks));
    await_turn(node);
    node_close(node);
}
