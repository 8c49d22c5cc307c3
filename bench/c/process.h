/* Starts processes, and chooses their networks and CPUs. */
#pragma once

#include <stdbool.h>

/* Forks, and returns true in the child, which ends when its parent does. */
bool process_fork(void);

/* Enters the network namespace that ip-netns knows by this name. */
void process_enter_network(const char *name);

/* Returns the CPU at `index` among those that this process may use, or ANY_CPU if there are too few. */
int process_allowed_cpu(int index);

void process_pin(int cpu);

/* Gives back the CPUs that process_pin took from this process or its parent. */
void process_unpin(void);
