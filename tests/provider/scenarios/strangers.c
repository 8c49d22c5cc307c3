// What someone without the auth_key, or with only a job's output, can learn of an endpoint or do to it. Each
// mock speaks only to the endpoints of its own scenario.
#include <arpa/inet.h>
#include <errno.h>
#include <inttypes.h>
#include <sys/un.h>

#include "../harness/scenario.h"
#include "../harness/wire.h"

#define KEY "open sesame"
enum { GREETING_HELLO = 1, GREETING_REFUSAL = 3, WRONG_KEY = 2, MOCK_PORT = 7001 };

struct __attribute__((packed)) greeting {
    char from[NAME_SIZE];
    uint64_t to, nonce;
    uint32_t pid, detail;
    uint8_t kind, proof[16];
};

struct __attribute__((packed)) datagram {
    struct datagram_header header;
    uint8_t body[400];
};

// The abstract socket of this process's one endpoint.
static struct sockaddr_un own_socket(void) {
    struct sockaddr_storage found;
    CHECK_EQ(bound_sockets(AF_UNIX, &found, 1), 1);
    struct sockaddr_un address;
    memcpy(&address, &found, sizeof address);
    return address;
}

static socklen_t length_of(const struct sockaddr_un *address) {
    return offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address->sun_path + 1);
}

// To this rank's endpoint, which is at `to`, in the name of the one in the slot `from`. It has no proof.
static void greet(struct sockaddr_un to, int from, uint8_t kind, uint64_t nonce) {
    struct greeting greeting = {.to = id_in(rank), .nonce = nonce, .detail = EACCES, .kind = kind};
    memcpy(greeting.from, name_slot(from), NAME_SIZE);
    int sender = socket(AF_UNIX, SOCK_DGRAM, 0);
    CHECK_EQ(sendto(sender, &greeting, sizeof greeting, 0, &to, length_of(&to)), sizeof greeting);
    OK(close(sender));
}

static size_t await_datagram(struct node *node, int mock, void *bytes, size_t room,
                             struct sockaddr_in *from) {
    ssize_t length;
    socklen_t from_length = sizeof *from;
    WHILE_WAITING ((length = recvfrom(mock, bytes, room, MSG_DONTWAIT, from, from ? &from_length : NULL)) < 0)
        progress(node);
    return length;
}

static struct sockaddr_in on_own_host(uint16_t port) {
    return (struct sockaddr_in){AF_INET, htons(port), {inet_addr(address_of(rank))}, {0}};
}

static int open_udp_mock(void) {
    struct sockaddr_in address = on_own_host(MOCK_PORT);
    int mock = socket(AF_INET, SOCK_DGRAM, 0);
    OK(bind(mock, &address, sizeof address));
    return mock;
}

static void send_datagram(int mock, struct sockaddr_in to, struct datagram *datagram, size_t length) {
    datagram->header.length = length;
    CHECK_EQ(sendto(mock, datagram, length, 0, &to, sizeof to), length);
}

// The mock takes the name and the socket of an endpoint that has closed, so that the answer comes to it.
SCENARIO(a_wrong_key_gets_no_proof_on_one_host, .ranks = 1, .path = "none") {
    enum { MOCK = 1, NONCE = 0x1234567 };
    struct node *node = OPEN();
    publish_name(node, MOCK);
    struct sockaddr_un address = own_socket();
    node_close(node);
    node = JOIN(.auth_key = KEY);
    int mock = socket(AF_UNIX, SOCK_DGRAM, 0);
    struct sockaddr_un to = own_socket();
    OK(bind(mock, &address, length_of(&address)));
    greet(to, MOCK, GREETING_HELLO, NONCE);

    struct greeting answer = {0};
    await_datagram(node, mock, &answer, sizeof answer, NULL);
    CHECK_EQ(answer.kind, GREETING_REFUSAL);
    CHECK_EQ(answer.nonce, NONCE);
    OK(memcmp(answer.proof, (uint8_t[sizeof answer.proof]){0}, sizeof answer.proof));
    node_close(node);
}

// A client with the key has called a port at which the mock listens, and so has shown it a real proof.
SCENARIO(a_proof_serves_in_no_other_datagram, .ranks = 1, .placement = OWN_HOSTS, .path = "none") {
    int mock = open_udp_mock();
    struct node *owner = JOIN(.auth_key = KEY),
                *client = OPEN(.auth_key = KEY, .addr_format = FI_SOCKADDR_IN);
    struct sockaddr_in address = on_own_host(MOCK_PORT), from;
    CHECK_EQ(fi_av_insert(client->av, &address, 1, NULL, 0, NULL), 1);
    struct transfer *out = send_to_be_delivered(client, 0, TINY);
    struct datagram query, answer;
    size_t length = await_datagram(client, mock, &query, sizeof query, &from);
    CHECK_EQ(query.header.kind, QUERY_KIND);
    node_close(client);
    release(out);

    query.header.kind = HELLO_KIND;
    query.header.to = id_in(rank);
    send_datagram(mock, on_own_host(port_in(rank)), &query, length);
    do
        length = await_datagram(owner, mock, &answer, sizeof answer, &from);
    while (ntohs(from.sin_port) != port_in(rank));
    CHECK_EQ(answer.header.kind, RESET_KIND);
    CHECK_EQ(answer.body[0], WRONG_KEY);
    CHECK_EQ(length, sizeof answer.header + 1);
    node_close(owner);
}

static void refuse_in_the_peers_name(struct node *node) {
    greet(own_socket(), 1 - rank, GREETING_REFUSAL, 0);
    progress_for(node, 0.3);
}

SCENARIO(a_forged_refusal_ends_nothing, .ranks = 2, .needs_real_speed = true) {
    struct node *node = JOIN(.auth_key = KEY);
    if (rank == 0) {
        stop_rank(1);
        struct transfer *out = send_to_be_delivered(node, 1, TINY);
        refuse_in_the_peers_name(node);
        resume_rank(1);
        finish(node, out);
    } else {
        RUN(node, RECEIVE, .peer = 0, .size = TINY);
    }
    refuse_in_the_peers_name(node);
    converse(node, 1 - rank);
    node_leave(node);
}

// The mock knows both names, and tries positions all over their range.
SCENARIO(a_forged_reset_ends_nothing, ON_TWO_HOSTS) {
    struct node *node = JOIN(.auth_key = KEY);
    converse(node, 1 - rank);
    int mock = open_udp_mock();
    struct datagram reset = {
        .header = {
            .version = version_in(rank), .kind = RESET_KIND, .to = id_in(rank), .from = id_in(1 - rank)}};
    for (unsigned guess = 0; rank == 0 && guess <= UINT16_MAX; guess++) {
        reset.header.acknowledged[4] = guess;
        reset.header.acknowledged[5] = guess >> 8;
        send_datagram(mock, on_own_host(port_in(rank)), &reset, sizeof reset.header + 1);
        progress(node);
    }
    converse(node, 1 - rank);
    node_leave(node);
}

static void check_hides_ids(const char *text) {
    for (int slot = 0; slot < ranks; slot++) {
        char id[17];
        snprintf(id, sizeof id, "%016" PRIx64, id_in(slot));
        if (strstr(text, id))
            fail("\"%s\" gives away an id", text);
        snprintf(id, sizeof id, "%016" PRIx64, __builtin_bswap64(id_in(slot)));
        if (strstr(text, id))
            fail("\"%s\" gives away an id", text);
    }
}

// `text` has the sixteen digits that fi_av_straddr() shows for `slot`, after `label`.
static void check_shows(const struct node *node, const char *text, const char *label, int slot) {
    char shown[128], digits[17], wanted[64];
    size_t length = sizeof shown;
    check_hides_ids(fi_av_straddr(node->av, name_slot(slot), shown, &length));
    CHECK_EQ(sscanf(shown, "rsfab://%16[0-9a-f]@", digits), 1);
    CHECK_EQ(strlen(digits), 16);
    snprintf(wanted, sizeof wanted, "%s%s ", label, digits);
    check_contains(text, wanted);
    check_hides_ids(text);
}

SCENARIO(output_shows_one_digest_and_never_the_id, .ranks = 2, .may_warn = PEER_CLOSED) {
    struct node *node = JOIN();
    struct sockaddr_un address = own_socket();
    check_hides_ids(address.sun_path + 1);
    if (rank == 1) {
        RUN(node, SEND, .peer = 0, .size = SMALL);
        await_turn(node);
        node_close(node);
        return;
    }
    struct transfer *in = POST(node, RECEIVE, .peer = 1, .size = SMALL, .slack = -1);
    check_shows(node, await(node, in)->explanation, "peer ", 1);
    finish(node, in);
    struct transfer *unmatched = POST(node, SEND, .peer = 1, .size = LARGE, .flags = FI_MATCH_COMPLETE);
    give_turn(1);
    check_shows(node, await(node, unmatched)->explanation, "peer ", 1);
    release(unmatched);
    capture_stderr();
    OK(fi_close(&node->ep->fid));
    const char *stats = captured_stderr();
    fputs(stats, stderr);
    check_shows(node, stats, "endpoint=", 0);
    node->ep = NULL;
    node_close(node);
}

static void check_names_both_versions(const char *text, int theirs) {
    char wanted[96];
    snprintf(wanted, sizeof wanted, "speaks rsfab wire version %d and this build %d; run the same", theirs,
             version_in(0));
    check_contains(text, wanted);
}

SCENARIO(a_name_of_version_one_is_a_clear_error, .ranks = 1, .path = "none") {
    struct node *node = JOIN();
    memcpy(name_slot(1), name_slot(0), NAME_SIZE);
    name_slot(1)[NAME_VERSION_AT] = 1;
    capture_stderr();
    int inserted = fi_av_insert(node->av, name_slot(1), 1, NULL, 0, NULL);
    check_names_both_versions(captured_stderr(), 1);
    CHECK(inserted <= 0);
    node_close(node);
}

// With socket addresses no name is exchanged beforehand. The mock is a server of the next version, and then
// a client of version 1.
SCENARIO(a_server_or_client_of_another_version_is_a_clear_error, .ranks = 1, .placement = OWN_HOSTS,
         .path = "none", .may_warn = "^rsfab: the peer at .* speaks rsfab wire version") {
    node_close(JOIN());
    int mock = open_udp_mock();
    struct node *node = OPEN(.addr_format = FI_SOCKADDR_IN);
    struct sockaddr_in address = on_own_host(MOCK_PORT), from;
    CHECK_EQ(fi_av_insert(node->av, &address, 1, NULL, 0, NULL), 1);
    struct transfer *out = send_to_be_delivered(node, 0, TINY);
    struct datagram query;
    size_t length = await_datagram(node, mock, &query, sizeof query, &from);
    struct datagram answer = {
        .header = {.version = version_in(0) + 1, .kind = IDENTITY_KIND, .to = query.header.from}};
    memcpy(answer.header.acknowledged, query.header.position, sizeof query.header.position);
    send_datagram(mock, from, &answer, sizeof answer.header);
    check_names_both_versions(await(node, out)->explanation, answer.header.version);
    finish_with_error(node, out, FI_EHOSTUNREACH);

    query.header.version = query.body[NAME_VERSION_AT] = 1;
    capture_stderr();
    send_datagram(mock, from, &query, length);
    do
        length = await_datagram(node, mock, &answer, sizeof answer, NULL);
    while (answer.header.kind == QUERY_KIND);
    check_names_both_versions(captured_stderr(), 1);
    CHECK_EQ(answer.header.version, version_in(0));
    CHECK_EQ(answer.header.kind, IDENTITY_KIND);
    CHECK_EQ(length, sizeof answer.header);
    node_close(node);
}
