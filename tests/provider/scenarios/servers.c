// Endpoints named by host and port. Rank 0 is the server.
#include <arpa/inet.h>
#include <malloc.h>
#include <signal.h>
#include <sys/wait.h>

#include "../harness/scenario.h"

#define PORT "7000"
enum { PORT_NUMBER = 7000, REQUEST_TAG = 1 };

static struct node *open_server(const char *host) {
    return OPEN(.host = host, .port = PORT, .listens = true);
}

// The server has address 0.
static struct node *open_client(const char *host) {
    struct node *node = OPEN(.host = host, .port = PORT);
    fi_addr_t server;
    CHECK_EQ(fi_av_insert(node->av, node->info->dest_addr, 1, &server, 0, NULL), 1);
    CHECK_EQ(server, 0);
    return node;
}

// A request holds the client's name, as in RPC libraries.
static void send_request(struct node *client) {
    char name[NAME_SIZE] = {0};
    size_t length = sizeof name;
    OK(fi_getname(&client->ep->fid, name, &length));
    WHILE_WAITING (fi_tinject(client->ep, name, sizeof name, 0, REQUEST_TAG) == -FI_EAGAIN)
        progress(client);
}

static fi_addr_t accept_request(struct node *server) {
    struct transfer *request =
        POST(server, RECEIVE, .any_source = true, .tag = REQUEST_TAG, .size = NAME_SIZE);
    OK(await(server, request)->cq.err);
    fi_addr_t client;
    CHECK_EQ(fi_av_insert(server->av, request->buffer.pieces[0].iov_base, 1, &client, 0, NULL), 1);
    release(request);
    return client;
}

static void request_and_converse(struct node *node) {
    fi_addr_t other = 0;
    if (rank == 0)
        other = accept_request(node);
    else
        send_request(node);
    converse(node, other);
}

static void serve_one_client(const char *host, int family) {
    struct node *node = rank == 0 ? open_server(host) : open_client(host);
    struct sockaddr_in6 name;
    size_t length = sizeof name;
    OK(fi_getname(&node->ep->fid, &name, &length));
    CHECK_EQ(name.sin6_family, family);
    CHECK_EQ(length, family == AF_INET ? sizeof(struct sockaddr_in) : sizeof name);
    // Both families keep the port in the same place.
    CHECK(rank != 0 || ntohs(name.sin6_port) == PORT_NUMBER);
    request_and_converse(node);
    node_leave(node);
}

SCENARIO(over_ipv4, ON_TWO_HOSTS) {
    serve_one_client(address_of(0), AF_INET);
}

SCENARIO(over_ipv6, ON_TWO_HOSTS) {
    use_only_ipv6();
    serve_one_client("2001:db8::1", AF_INET6);
}

SCENARIO(that_start_late_are_waited_for, ON_TWO_HOSTS) {
    if (rank == 0)
        sleep_for(2);
    serve_one_client(address_of(0), AF_INET);
}

SCENARIO(on_every_interface_are_found_by_host_and_service, ON_TWO_HOSTS) {
    struct node *node = rank == 0 ? open_server(NULL) : OPEN(.addr_format = FI_SOCKADDR_IN);
    if (rank != 0)
        CHECK_EQ(fi_av_insertsvc(node->av, address_of(0), PORT, NULL, 0, NULL), 1);
    request_and_converse(node);
    node_leave(node);
}

SCENARIO(socket_addresses_serve_as_plain_names, .ranks = 2) {
    meet_and_converse((struct options){.addr_format = FI_SOCKADDR_IN});
}

SCENARIO(a_taken_port_is_named, .ranks = 1, .placement = OWN_HOSTS, .path = "none") {
    struct node *node = open_server(address_of(0));
    check_no_endpoint_opens(node->options, PORT);
    node_close(node);
}

// Runs `life` in a child, which ends by closing its endpoint or by SIGKILL.
static void live_once(struct node *(*life)(void), bool is_killed) {
    pid_t child = fork();
    if (child == 0) {
        struct node *node = life();
        if (is_killed)
            raise(SIGKILL);
        node_close(node);
        _exit(EXIT_SUCCESS);
    }
    int status;
    CHECK_EQ(waitpid(child, &status, 0), child);
    CHECK_EQ(status, is_killed ? SIGKILL : 0);
}

static struct node *serve_until_told(void) {
    struct node *node = open_server(address_of(0));
    give_turn(1);
    request_and_converse(node);
    await_turn(node);
    return node;
}

// The client keeps its one address for the server throughout.
SCENARIO(are_reached_again_after_a_restart, ON_TWO_HOSTS, .may_warn = PEER_DIED) {
    bool is_server = rank == 0;
    struct node *client = is_server ? NULL : open_client(address_of(0));
    for (int life = 0; life < 3; life++) {
        bool is_killed = life != 1;
        note("life %d", life);
        if (is_server) {
            live_once(serve_until_told, is_killed);
            give_turn(1);
            continue;
        }
        await_turn(client);
        request_and_converse(client);
        struct transfer *unanswered = is_killed ? POST(client, RECEIVE, .peer = 0) : NULL;
        give_turn(0);
        await_turn(client);
        if (unanswered)
            finish_with_error(client, unanswered, FI_ECONNRESET);
    }
    if (client)
        node_close(client);
}

enum { CLIENT_HOSTS = 10, MOST_WAVES = 4, CLIENTS_IN_A_WAVE = 2500, NOTICE_SECONDS = 12 };

static struct node *call_once(void) {
    struct node *node = open_client(address_of(0));
    send_request(node);
    RUN(node, RECEIVE, .peer = 0, .size = SMALL);
    return node;
}

static void serve_a_wave(struct node *server) {
    for (int i = 0; i < CLIENTS_IN_A_WAVE; i++) {
        fi_addr_t client = accept_request(server);
        RUN(server, SEND, .peer = client, .size = SMALL);
        OK(fi_av_remove(server->av, &client, 1, 0));
    }
}

static void call_in_waves(void) {
    load_provider();
    while (!all_agree(NULL, true))
        for (int i = 0; i < CLIENTS_IN_A_WAVE / CLIENT_HOSTS; i++)
            live_once(call_once, i % 2);
}

// The server's tables take the size of the largest crowd so far, which depends on how fast a wave came. So
// waves follow until one adds next to nothing, whereas a leak would grow with each. Linux sends a host about
// one ICMP error a second, so most of the killed clients are found by their silence.
SCENARIO(stay_flat_over_five_thousand_clients, .ranks = 1 + CLIENT_HOSTS, .placement = OWN_HOSTS,
         .heavy = true, .setting = "FI_RSFAB_PEER_TIMEOUT=5", .may_warn = PEER_DIED "|" PEER_TIMED_OUT) {
    if (rank != 0) {
        call_in_waves();
        return;
    }
    struct node *server = open_server(address_of(0));
    size_t allocated[MOST_WAVES], resident[MOST_WAVES], descriptors[MOST_WAVES];
    bool is_flat = false;
    for (int wave = 0; !all_agree(server, is_flat); wave++) {
        CHECK(wave < MOST_WAVES);
        serve_a_wave(server);
        progress_for(server, NOTICE_SECONDS);
        malloc_trim(0);
        allocated[wave] = allocated_bytes();
        resident[wave] = resident_data_bytes();
        descriptors[wave] = open_descriptors();
        if (wave == 0)
            continue;
        note("allocated %zu then %zu, resident %zu then %zu", allocated[wave - 1], allocated[wave],
             resident[wave - 1], resident[wave]);
        CHECK_EQ(descriptors[wave], descriptors[0]);
        is_flat = allocated[wave] < allocated[wave - 1] + 64 * (size_t)CLIENTS_IN_A_WAVE &&
                  resident[wave] < resident[wave - 1] + MIB;
    }
    node_close(server);
}
