#include "scenario.h"

static int ranks_per_host;

void use_standin(int ranks_on_each_host) {
    ranks_per_host = ranks_on_each_host;
}

bool is_on_standin(void) {
    return ranks_per_host > 0;
}

struct standin_device device_of(int other, int adapter) {
    CHECK(is_on_standin());
    return (struct standin_device){other / ranks_per_host, adapter};
}

size_t total_at(int other, size_t offset) {
    size_t total = 0;
    for (int adapter = 0; adapter < STANDIN_ADAPTERS; adapter++) {
        struct standin_counts counts = standin_counts(other, adapter);
        total += *(const size_t *)((const char *)&counts + offset);
    }
    return total;
}

// A RoCE port is a network interface too, and the provider learns its subnet from there.
static void add_addresses(int host) {
    for (int adapter = 0; adapter < standin_adapter_count(host); adapter++) {
        struct standin_description port = standin_describe((struct standin_device){host, adapter});
        if (*port.address && strcmp(port.address, address_of(host)) != 0)
            configure_host("ip address add %s/16 dev eth0", port.address);
    }
}

void enter_standin_host(void) {
    int host = rank / ranks_per_host, local_rank = rank % ranks_per_host;
    enter_host(host);
    standin_set_rank(rank);
    if (local_rank == 0)
        add_addresses(host);
    char text[16];
    snprintf(text, sizeof text, "%d", local_rank);
    OK(setenv("MPI_LOCALRANKID", text, true));
    // Naming the device spares each scenario the notice that Omni-Path has providers of its own.
    if (strcmp(standin_profile(), "hfi1") == 0)
        OK(setenv("FI_RSFAB_DEVICE", "hfi*", false));
    OK(setenv("FI_RSFAB_PATHS", "verbs,udp", false));
}
