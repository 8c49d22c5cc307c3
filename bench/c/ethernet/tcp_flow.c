#include "tcp_flow.h"

#include "../support.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { RECEIVING_HOST = 0, SENDING_HOST = 2, PORT = 5001, CHUNK = 64 * 1024 };

static struct sockaddr_in receivers_address(void) {
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(PORT), .sin_addr.s_addr = inet_addr("198.18.0.1")};
}

static int open_socket(void) {
    int opened = socket(AF_INET, SOCK_STREAM, 0);
    require(opened >= 0, "socket");
    return opened;
}

static _Noreturn void receive_flow(struct tcp_flow *flow) {
    const struct sockaddr_in address = receivers_address();
    const int listener = open_socket();
    require(bind(listener, (const struct sockaddr *)&address, sizeof address) == 0, "bind");
    require(listen(listener, 1) == 0, "listen");
    flow->is_listening = true;
    const int connection = accept(listener, NULL, NULL);
    require(connection >= 0, "accept");
    char *chunk = allocate(CHUNK);
    ssize_t length;
    while ((length = recv(connection, chunk, CHUNK, MSG_WAITALL)) > 0)
        flow->received_bytes += (uint64_t)length;
    require(length == 0, "recv");
    exit(0);
}

static _Noreturn void send_flow(const struct crowd *crowd, const struct tcp_flow *flow) {
    const struct sockaddr_in address = receivers_address();
    const char *control = crowd->settings.congestion_control;
    const int connection = open_socket();
    if (setsockopt(connection, IPPROTO_TCP, TCP_CONGESTION, control, (socklen_t)strlen(control)) != 0)
        quit(STATUS_UNSUPPORTED, "the kernel does not offer the congestion control \"%s\"", control);
    while (!flow->is_listening)
        usleep(1000);
    require(connect(connection, (const struct sockaddr *)&address, sizeof address) == 0, "connect");
    const char *chunk = allocate(CHUNK);
    crowd_await_phase(crowd, WARMING);
    while (crowd->phase != ENDING)
        require(send(connection, chunk, CHUNK, MSG_NOSIGNAL) >= 0, "send");
    exit(0);
}

struct tcp_flow *tcp_flow_start(const struct crowd *crowd) {
    struct tcp_flow *flow = allocate_shared(sizeof *flow);
    if (crowd_fork(crowd, RECEIVING_HOST, 0))
        receive_flow(flow);
    if (crowd_fork(crowd, SENDING_HOST, 1))
        send_flow(crowd, flow);
    return flow;
}
