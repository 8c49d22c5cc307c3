// What scenarios know of names, datagrams and an endpoint's sockets. docs/protocol.md draws the layouts.
#pragma once

#include <netinet/in.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>

// Where things are in a name.
enum { NAME_VERSION_AT = 3, NAME_ID_AT = 4, NAME_HOST_AT = 12, NAME_PORT_AT = 16 };

enum datagram_kind { DATA_KIND, HELLO_KIND = 2, WELCOME_KIND, RESET_KIND = 5, QUERY_KIND, IDENTITY_KIND };

struct __attribute__((packed)) datagram_header {
    uint8_t version, kind;
    uint64_t to, from;
    uint8_t position[6], acknowledged[6];
    uint16_t serial, echo, window, length, ack_delay, congested_count;
    uint8_t ecn_capable_count, idle_window;
};

// These read the name in a slot.
uint64_t id_in(int slot);
uint8_t version_in(int slot);
uint16_t port_in(int slot);

// The addresses of this process's datagram sockets of one family that are bound. Returns how many.
size_t bound_sockets(int family, struct sockaddr_storage *found, size_t room);
