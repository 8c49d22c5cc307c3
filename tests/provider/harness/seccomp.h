// Refuses system calls, as a container's or a service's filter does.
#pragma once

#include <sys/syscall.h>

// From now on the call with this number fails with `error`, in every thread and child of the process.
void deny_system_call(long number, int error);
// The same for socket(), with one address family.
void deny_sockets(int family, int error);
