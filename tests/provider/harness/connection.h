// Connected endpoints. Rank 0 is the server, and each connection is a node that shares its queues with its
// rank's first.
#pragma once

#include "node.h"

enum { PRIVATE_DATA = 256 };

// An event of a connection, or an error, in one shape.
struct cm_event {
    uint32_t kind;
    int error;
    fid_t fid;
    struct fi_info *info;
    char data[PRIVATE_DATA];
    size_t length;
};

// What a rank has before it has any connection: a node without an endpoint, and on the server a listener.
struct site {
    struct node *node;
    struct fid_pep *listener;
};

// Every rank calls this. When it returns, the server listens, and its address is in name slot 0.
#define MEET_TO_CONNECT(...) site_open((struct options){__VA_ARGS__})
struct site site_open(struct options options);
// Closes once every rank is ready to.
void site_leave(struct site site);
// Opens a passive endpoint on the node's queue, which does not listen yet.
struct fid_pep *listener_open(struct node *node);

// With a wait object this sleeps. Otherwise it reads the event queue and nothing else.
struct cm_event next_cm_event(struct node *node);
// The next event must be of this kind, and the connection's.
struct cm_event expect_cm_event(struct node *connection, uint32_t kind);
void expect_no_cm_event(struct node *node);

// An endpoint that is bound but not enabled. It is for a request if `request` is not NULL, which it frees.
struct node *connection_open(const struct node *node, struct fi_info *request);
// These two do not wait for FI_CONNECTED.
struct node *start_connecting(const struct node *node, const void *data, size_t length);
struct node *start_accepting(struct node *node);
// The server and one client call this. It returns once the connection is made.
struct node *connect_pair(struct site site);
// A connection is closed by sibling_close(). This is for both sides of one, and takes the event of the
// peer's.
void disconnect_pair(struct node *connection);
