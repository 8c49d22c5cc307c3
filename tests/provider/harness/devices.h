// The two soft-RoCE devices of scripts/rdma-guest: rxe0 on veth0, and rxe1 on veth1.
#pragma once

#include <stdbool.h>

// Has this rank take one of them by turns, and use no shared memory. UDP is left for it to fall back on.
void use_own_device(void);
// Runs shell commands that change the link. It is restored after the scenario.
void configure_link(const char *commands);
void lose_on_link(int percent);
// While this is on, the device accepts this process's RC requests and never runs them.
void ignore_rdma_requests(bool on);
// From now on this process finds no RDMA device.
void hide_devices(void);
