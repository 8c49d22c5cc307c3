/* Measures what goes on while a process computes, and so does not poll. */
#pragma once

#include "traffic.h"

/* The follower computes for 20 ms, after posting its send if it has one. Returns the median of the seconds
 * that the leader's receive, write or read takes meanwhile. */
double computing_time_overlap(struct traffic *traffic);

/* Both processes compute for 2 ms and then swap a message, over and over. Returns the share of that time for
 * which this process's other threads ran. */
double computing_share_of_threads(struct traffic *traffic, double seconds);
