/* Times traffic on a network that loses packets, where one window says nothing of how long the next will
 * take. */
#pragma once

#include "traffic.h"

struct deadline;

/* This is called on another thread of the leader, while the traffic is still stuck. It must end the process.
 */
typedef void stall_handler(const struct traffic *traffic, double seconds_per_message);

/* Call this before pair_start, so that both processes share its memory. */
struct deadline *deadline_create(stall_handler *on_stall);

/* Makes contact, runs until `seconds` have passed, checks the payloads, and returns the mean seconds per
 * message. A window that takes a second longer than that is a stall, and counts as if it had just arrived. */
double deadline_time_messages(struct deadline *deadline, struct traffic *traffic, double seconds);
