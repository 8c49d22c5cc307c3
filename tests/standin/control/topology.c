// Gives the hosts their adapters, each with its addresses and its folder of sysfs.
#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "../common/routes.h"
#include "profiles.h"

__attribute__((format(printf, 3, 4))) static void write_attribute(const struct adapter *adapter,
                                                                  const char *name, const char *format, ...) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, SYSFS_FORMAT "/%s", adapter->host, adapter->name, name);
    for (char *slash = path + strlen(WORLD_FOLDER); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        MUST(mkdir(path, 0755) == 0 || errno == EEXIST);
    }
    FILE *file = fopen(path, "we");
    MUST(file);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(file, format, arguments);
    va_end(arguments);
    MUST(fclose(file) == 0);
}

static void write_sysfs(const struct adapter *adapter, const struct standin_adapter *wanted) {
    int gigabits = adapter->profile.gigabits;
    write_attribute(adapter, "ports/1/rate", "%d Gb/sec (4X %s)\n", gigabits, gigabits > 100 ? "HDR" : "EDR");
    write_attribute(adapter, "device/numa_node", "%d\n", wanted->numa_node);
    // Where no class has been set, the vendor's driver leaves this file empty.
    char class[32] = "";
    if (wanted->traffic_class)
        snprintf(class, sizeof class, "Global tclass=%d\n", wanted->traffic_class);
    write_attribute(adapter, "tc/1/traffic_class", "%s", class);
}

static void give_addresses(struct adapter *adapter, int place_on_fabric) {
    union ibv_gid link_local = {
        .raw = {0xfe, 0x80, [8] = 0x02, [11] = 0xff, 0xfe, 0x5a, adapter->host + 1, adapter->index + 1}};
    memcpy(adapter->pkeys, adapter->profile.pkeys, sizeof adapter->profile.pkeys);
    if (adapter->profile.is_ethernet) {
        add_address(adapter, link_local);
        add_address(adapter, address_of(adapter));
    } else {
        adapter->gids[0] = (struct gid_entry){true, IBV_GID_TYPE_IB, link_local};
        adapter->lid = 1 + adapter->host * STANDIN_ADAPTERS + place_on_fabric;
    }
}

static void install(int host, int index, const struct standin_adapter *wanted) {
    struct adapter *adapters = world->adapters[host], *adapter = &adapters[index];
    *adapter = (struct adapter){.profile = *find_profile(wanted->profile ? wanted->profile : world->profile),
                                .host = host,
                                .index = index,
                                .fabric = wanted->fabric,
                                .subnet = wanted->subnet,
                                .has_router = wanted->has_router,
                                .needs_grh = wanted->needs_grh,
                                .qps = allocate_shared(QP_NUMBERS * sizeof(void *))};
    struct profile *profile = &adapter->profile;
    profile->mtu = wanted->mtu ? wanted->mtu : profile->mtu;
    profile->gigabits = wanted->gigabits ? wanted->gigabits : profile->gigabits;
    MUST(profile->mtu >= 256 && profile->mtu <= 4096 && __builtin_popcount(profile->mtu) == 1);
    int namesakes = 0, place_on_fabric = 0;
    for (const struct adapter *other = adapters; other < adapter; other++) {
        namesakes += strcmp(other->profile.device_prefix, profile->device_prefix) == 0;
        place_on_fabric += other->fabric == adapter->fabric;
    }
    snprintf(adapter->name, sizeof adapter->name, "%s%d", profile->device_prefix, namesakes);
    give_addresses(adapter, place_on_fabric);
    write_sysfs(adapter, wanted);
}

void standin_set_adapters(int host, const struct standin_adapter *adapters, int count) {
    MUST(enter_world() && !world->has_been_opened && host < world->host_count && count <= STANDIN_ADAPTERS);
    for (int each = 0; each < world->host_count; each++) {
        if (host != STANDIN_EVERY && host != each)
            continue;
        for (int index = 0; index < count; index++)
            install(each, index, &adapters[index]);
        world->adapter_counts[each] = count;
    }
}

void standin_pretend_old_kernel(void) {
    MUST(enter_world());
    world->has_old_kernel = true;
}

void standin_hide_devices(void) {
    MUST(setenv(HIDING_VARIABLE, "1", true) == 0);
}

const char *standin_profile(void) {
    MUST(enter_world());
    return world->profile;
}

int standin_adapter_count(int host) {
    MUST(enter_world() && host >= 0 && host < world->host_count);
    return world->adapter_counts[host];
}

struct standin_description standin_describe(struct standin_device device) {
    MUST(device.adapter >= 0 && device.adapter < standin_adapter_count(device.host));
    const struct adapter *adapter = &world->adapters[device.host][device.adapter];
    const struct profile *profile = &adapter->profile;
    struct standin_description description = {.lid = adapter->lid,
                                              .mtu = profile->mtu,
                                              .gigabits = profile->gigabits,
                                              .max_inline = profile->max_inline,
                                              .has_srq = profile->has_srq};
    memcpy(description.name, adapter->name, sizeof adapter->name);
    union ibv_gid gid = address_of(adapter);
    if (profile->is_ethernet)
        snprintf(description.address, sizeof description.address, "%u.%u.%u.%u", gid.raw[12], gid.raw[13],
                 gid.raw[14], gid.raw[15]);
    return description;
}
