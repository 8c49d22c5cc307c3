#include <fcntl.h>
#include <linux/ethtool.h>
#include <linux/if_tun.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/ioctl.h>

#include "scenario.h"

// Indexes differ between the ends of a cable, or the kernel takes up to a second to report it as running. An
// eth0 has a high one, so that it is listed last.
enum { CABLE_INDEX = 100, PORT_INDEX = 200, ETH0_INDEX = 1000 };

// As on eth0, bursts are cut into packets before the wire, and there is no link-local address.
static void bring_up(const char *name, int mtu) {
    configure_host("ip link set %1$s addrgenmode none gso_max_segs 1 mtu %2$d; ip link set %1$s up", name,
                   mtu);
}

// What the addresses on one side of the router start with.
static const char *prefix_of_side(enum ip_version version, int side) {
    const char *prefixes[][2] = {
        [IPV4] = {"192.0.2.", "198.51.100."}, [IPV6] = {"2001:db8:a::", "2001:db8:b::"}};
    return prefixes[version][side];
}

const char *subnet_of_side(enum ip_version version, int side) {
    static _Thread_local char text[32];
    snprintf(text, sizeof text, "%s0/%d", prefix_of_side(version, side), version == IPV4 ? 24 : 64);
    return text;
}

void add_router(enum ip_version version, int mtu) {
    const char *prefix = prefix_of_side(version, rank), *suffix = version == IPV4 ? "/24" : "/64 nodad";
    char side[16];
    snprintf(side, sizeof side, "side%d", rank);
    configure_host(
        "ip link delete eth0; ip link add eth0 index %d type veth peer name %s index %d netns host-%c",
        ETH0_INDEX + rank, side, PORT_INDEX + rank, 'a' + ROUTER);
    bring_up("eth0", mtu);
    ON_HOST (ROUTER) {
        bring_up(side, mtu);
        await_running(side);
        configure_host("ip address add %s254%s dev %s; echo 1 > /proc/sys/net/ipv%d/conf/all/forwarding",
                       prefix, suffix, side, version == IPV4 ? 4 : 6);
        // Without this it could not look for a neighbour on behalf of a packet that it forwards.
        if (version == IPV6)
            configure_host("ip address add fe80::254/64 dev %s nodad", side);
    }
    await_running("eth0");
    configure_host("ip address add %1$s1%2$s dev eth0; ip route add default via %1$s254", prefix, suffix);
    barrier(NULL);
}

static void add_cable(const char *name) {
    if (rank == 0)
        configure_host("ip link add %1$s index %2$d type veth peer name %1$s index %3$d netns host-b", name,
                       CABLE_INDEX, CABLE_INDEX + 1);
    barrier(NULL);
    bring_up(name, 1500);
    await_running(name);
}

static void add_second_address(const char *name) {
    configure_host("ip address add 203.0.113.%d/24 broadcast + dev %s", rank + 1, name);
    barrier(NULL);
}

void add_second_link(const char *name) {
    add_cable(name);
    add_second_address(name);
}

// A tap is the one virtual interface whose speed can be set. It lasts until this process ends.
static void add_tap(const char *name, int megabits) {
    int tap = open("/dev/net/tun", O_RDWR | O_CLOEXEC);
    if (tap < 0)
        skip("/dev/net/tun");
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    OK(ioctl(tap, TUNSETIFF, &request));

    int any = socket(AF_INET, SOCK_DGRAM, 0);
    struct ethtool_cmd settings = {.cmd = ETHTOOL_GSET};
    request.ifr_data = (void *)&settings;
    OK(ioctl(any, SIOCETHTOOL, &request));
    settings.cmd = ETHTOOL_SSET;
    ethtool_cmd_speed_set(&settings, megabits);
    OK(ioctl(any, SIOCETHTOOL, &request));
    OK(close(any));
}

void add_second_link_of_speed(const char *name, int megabits) {
    add_cable(CABLE);
    add_tap(name, megabits);
    configure_host("for end in %1$s " CABLE "; do"
                   "  ip link set $end address 02:00:00:00:00:0%2$d; tc qdisc add dev $end clsact; done;"
                   "all='u32 match u32 0 0 action mirred';"
                   "tc filter add dev %1$s egress $all egress redirect dev " CABLE ";"
                   "tc filter add dev " CABLE " ingress $all ingress redirect dev %1$s",
                   name, rank + 1);
    bring_up(name, 1500);
    add_second_address(name);
}

void add_card_on_the_switch(const char *name) {
    configure_host("ip link add %1$s index %2$d type veth peer name card%3$d index %4$d netns /run/switch;"
                   "nsenter --net=/run/switch ip link set card%3$d master switch up",
                   name, CABLE_INDEX + rank, rank, PORT_INDEX + rank);
    bring_up(name, 1500);
    await_running(name);
    barrier(NULL);
}
