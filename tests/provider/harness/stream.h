// An unbroken stream of messages between ranks 0 and 1, for scenarios that change the network under it.
#pragma once

#include <stddef.h>

#include "node.h"

// One way, rank 0 sends only messages that need no answer, so rank 1 only acknowledges.
enum direction { ONE_WAY, TWO_WAY };

// A session that must move has 2 s for it. The rest is for a busy machine.
#define SECONDS_TO_MOVE 3.0

struct stream {
    enum direction direction;
    // Runs in a thread of its own, which starts on rank 0's host. The stream ends once it has returned.
    void (*events)(void);
    // It fails if no message completes in a direction for so many seconds. 0 means 10.
    double longest_gap;
};

// Both ranks call this. Every message must come once, whole and in order.
void run_stream(struct node *node, struct stream stream);
// The same, between joining and leaving.
#define STREAM(...) join_and_stream((struct stream){__VA_ARGS__})
void join_and_stream(struct stream stream);

// For the events: returns once rank 1 has acknowledged so many further bytes.
void await_streamed(size_t bytes);
// For the events: of the next so many bytes, returns the share that leaves by one of two interfaces.
double share_of(const char *interface, const char *other, size_t bytes);
// For the events: fails unless that share reaches `least` within some seconds.
void await_share(const char *interface, const char *other, double least);
