// What the kernel says about this process, and ways to confine it.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

// A "Name: value" line of a file in /proc, parsed in the given base.
unsigned long long proc_number(const char *path, const char *name, int base);
// Without pages of files, which the kernel may drop and read again at any time.
size_t resident_data_bytes(void);
size_t allocated_bytes(void);
size_t peak_resident_bytes(void);
double processor_seconds(void);
// Keeps this process and its children on the processor that it is on, and returns the NUMA node of that.
int stay_on_numa_node(void);
// How many paths match a shell pattern.
size_t count_paths(const char *pattern);
size_t count_lines(const char *path, const char *containing);
size_t open_descriptors(void);
// Returns the id of a thread of this process whose name has `name`, or 0.
pid_t thread_named(const char *name);
// Calls `visit` with each writable segment of shared memory whose name has `name`. Fails if there is none.
void visit_segments(const char *name, void (*visit)(struct iovec segment, uint64_t argument),
                    uint64_t argument);
// Lets the core load the plugin, so that what follows is the endpoint's doing.
void load_provider(void);

// Whether a stop signal has taken effect, so that none of the process's threads runs its own code.
bool is_stopped(pid_t process);
// Fails unless the child exits with status 0.
void await_child(pid_t child);

// Gives up root, which is exempt from the limit on descriptors in flight, and sets `ulimit -n 1024`.
void become_ordinary_user(void);
// Makes RLIMIT_MEMLOCK apply to root.
void give_up_unlimited_pinning(void);
// Enters new namespaces, or skips the scenario.
void enter_namespaces(int kinds);
// Goes on in a child, which is process 1 of a namespace of its own.
void enter_pid_namespace(void);
// Mounts an empty file system of 1 MiB. Needs a mount namespace.
void cover_with_tmpfs(const char *path);

// Between these two calls, what is written to stderr is kept from the driver and returned instead.
void capture_stderr(void);
const char *captured_stderr(void);
