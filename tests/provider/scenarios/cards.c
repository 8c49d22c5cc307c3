// The network card that fi_getinfo describes in `nic`.
#include <glob.h>

#include "../harness/scenario.h"

static struct fi_info *offer_at(const char *source) {
    struct fi_info *hints = hints_for((struct options){0}), *info;
    OK(fi_getinfo(API_VERSION, source, NULL, source ? FI_SOURCE : 0, hints, &info));
    fi_freeinfo(hints);
    // What the scenarios check has outlived the answer that it was copied from.
    struct fi_info *copy = fi_dupinfo(info);
    CHECK(copy);
    fi_freeinfo(info);
    return copy;
}

SCENARIO(an_ethernet_interface_is_described, ON_TWO_HOSTS, .path = "none") {
    configure_host("ip link set eth0 mtu 1400 address 02:00:00:00:0a:0%d", rank);
    struct fi_info *info = offer_at(NULL);
    CHECK(info->nic);
    OK(strcmp(info->nic->device_attr->name, "eth0"));
    OK(strcmp(info->nic->device_attr->driver, "veth"));
    CHECK_EQ(info->nic->bus_attr->bus_type, FI_BUS_UNKNOWN);
    CHECK_EQ(info->nic->link_attr->state, FI_LINK_UP);
    CHECK_EQ(info->nic->link_attr->mtu, 1400);
    CHECK_EQ(info->nic->link_attr->speed, 10000000000);
    OK(strcmp(info->nic->link_attr->network_type, "Ethernet"));
    check_contains(info->nic->link_attr->address, "02:00:00:00:0a:0");

    const char *text = fi_tostr(info, FI_TYPE_INFO);
    check_contains(text, "prov_name: rsfab\n");
    check_contains(text, "\n    nic:\n        fi_device_attr:\n            name: eth0\n");
    check_contains(text, "network_type: Ethernet\n");
    enum { ROOM = 40 };
    char cut[ROOM + 1] = {[ROOM] = '!'};
    fi_tostr_r(cut, ROOM, &info->nic->fid, FI_TYPE_FID);
    CHECK(strlen(cut) < ROOM && cut[ROOM] == '!');
    fi_freeinfo(info);
}

SCENARIO(a_source_address_chooses_the_interface, ON_TWO_HOSTS, .path = "none") {
    add_dead_end("other0", "198.51.100.1/24");
    const char *sources[] = {"198.51.100.1", address_of(rank)}, *names[] = {"other0", "eth0"};
    for (size_t i = 0; i < COUNT(sources); i++) {
        struct fi_info *info = offer_at(sources[i]);
        CHECK(info->nic);
        OK(strcmp(info->nic->device_attr->name, names[i]));
        fi_freeinfo(info);
    }
}

static void check_no_card(void) {
    struct fi_info *info = offer_at(NULL);
    CHECK(!info->nic);
    fi_freeinfo(info);
}

SCENARIO(shared_memory_has_none, ON_TWO_HOSTS, .path = "none", .setting = "FI_RSFAB_PATHS=shm") {
    check_no_card();
}

SCENARIO(a_missing_interface_fails_only_the_endpoint, ON_TWO_HOSTS, .path = "none",
         .setting = "FI_RSFAB_IFACE=absent") {
    check_no_card();
}

static void add_a_slow_and_a_fast_adapter(void) {
    ADAPTERS({.gigabits = 100}, {.gigabits = 200, .mtu = 2048});
}

// Says in the adapter's folder of sysfs that it is at this PCI address, and waits until rsfab looks again.
static struct fi_info *offer_with_adapter_at(const char *adapter, const char *address) {
    char path[200];
    snprintf(path, sizeof path, "/run/standin/sys/%d/%s/device/uevent", rank, adapter);
    FILE *file = fopen(path, "we");
    CHECK(file);
    fprintf(file, "DRIVER=mlx5_core\nPCI_SLOT_NAME=%s\n", address);
    OK(fclose(file));
    sleep_for(1.1);
    return offer_at(NULL);
}

SCENARIO(the_first_rail_is_described, ON_STANDIN, .profiles = "mlx5", .path = "none",
         .prepare = add_a_slow_and_a_fast_adapter) {
    struct standin_description adapter = standin_describe(device_of(rank, 1));
    struct fi_info *info = offer_with_adapter_at(adapter.name, "ffff:ff:1f.7");
    CHECK(info->nic);
    OK(strcmp(info->nic->device_attr->name, adapter.name));
    OK(strcmp(info->nic->device_attr->driver, "mlx5_core"));
    OK(strcmp(info->nic->link_attr->network_type, "InfiniBand"));
    CHECK_EQ(info->nic->link_attr->speed, 200000000000);
    CHECK_EQ(info->nic->link_attr->mtu, 2048);
    // MPICH would abort on an address that the host does not list.
    CHECK_EQ(info->nic->bus_attr->bus_type, FI_BUS_UNKNOWN);
    fi_freeinfo(info);

    glob_t devices;
    if (glob("/sys/bus/pci/devices/????:*", 0, NULL, &devices) != 0)
        skip("a PCI device");
    const char *address = strrchr(devices.gl_pathv[devices.gl_pathc - 1], '/') + 1;
    info = offer_with_adapter_at(adapter.name, address);
    CHECK_EQ(info->nic->bus_attr->bus_type, FI_BUS_PCI);
    struct fi_pci_attr pci = info->nic->bus_attr->attr.pci;
    char shown[32];
    snprintf(shown, sizeof shown, "%04x:%02x:%02x.%x", pci.domain_id, pci.bus_id, pci.device_id,
             pci.function_id);
    OK(strcmp(shown, address));
    check_contains(fi_tostr(info, FI_TYPE_INFO), "FI_BUS_PCI\n            fi_pci_attr:\n");
    fi_freeinfo(info);

    // Nor would it find this one now.
    OK(setenv("HWLOC_COMPONENTS", "-pci,-linuxio", true));
    info = offer_at(NULL);
    CHECK_EQ(info->nic->bus_attr->bus_type, FI_BUS_UNKNOWN);
    fi_freeinfo(info);
    globfree(&devices);
}
