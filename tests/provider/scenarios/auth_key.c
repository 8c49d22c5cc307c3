// Only endpoints with the same auth_key talk to each other.
#include "../harness/scenario.h"

enum { OWNER, FRIEND, OTHER_KEY, NO_KEY, ROLES };

static void turn_strangers_away(uint32_t addr_format) {
    const struct options keys[ROLES] = {[OWNER] = {.auth_key = "open sesame"},
                                        [FRIEND] = {.domain_auth_key = "open sesame"},
                                        [OTHER_KEY] = {.auth_key = "open sesamf"}};
    struct options options = keys[rank];
    options.addr_format = addr_format;
    struct node *node = node_join(options);
    // A stranger's message would match this.
    struct transfer *anything = POST(node, RECEIVE, .any_source = true, .size = TINY);
    // The friend calls a stranger too, so that a key is refused in both directions.
    if (rank != OWNER) {
        struct transfer *out = send_to_be_delivered(node, rank == FRIEND ? NO_KEY : OWNER, TINY);
        check_contains(await(node, out)->explanation, "auth_key");
        finish_with_error(node, out, FI_EACCES);
    }
    barrier(node);
    if (rank <= FRIEND)
        converse(node, 1 - rank);
    CHECK(stays_pending(node, anything));
    node_leave(node);
    release(anything);
}

SCENARIO(keeps_strangers_out, .ranks = ROLES, .may_warn = "^rsfab: .*auth_key") {
    turn_strangers_away(FI_FORMAT_UNSPEC);
}

SCENARIO(keeps_strangers_from_a_known_port, .ranks = ROLES, .may_warn = "^rsfab: .*auth_key") {
    turn_strangers_away(FI_SOCKADDR_IN);
}
