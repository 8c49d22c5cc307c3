// A route on which the kernel refuses segmentation offload, as it does under IPsec.
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/udp.h>
#include <sys/syscall.h>

#include "../harness/scenario.h"

enum { REFUSED = 1, OTHER = 2 };

static in_addr_t refused_address;
static atomic_int refusals;

static bool is_segmented(const struct msghdr *message) {
    struct msghdr copy = *message;
    for (struct cmsghdr *part = CMSG_FIRSTHDR(&copy); part; part = CMSG_NXTHDR(&copy, part))
        if (part->cmsg_level == SOL_UDP && part->cmsg_type == UDP_SEGMENT)
            return true;
    return false;
}

static bool is_for_refused_address(const struct msghdr *message) {
    const struct sockaddr_in *ipv4 = message->msg_name;
    const struct sockaddr_in6 *mapped = message->msg_name;
    return ipv4 && refused_address ==
                       (ipv4->sin_family == AF_INET ? ipv4->sin_addr.s_addr : mapped->sin6_addr.s6_addr32[3]);
}

// The plugin finds this before the C library's.
ssize_t sendmsg(int fd, const struct msghdr *message, int flags) {
    if (refused_address && is_segmented(message) && is_for_refused_address(message)) {
        refusals++;
        errno = EIO;
        return -1;
    }
    return syscall(SYS_sendmsg, fd, message, flags);
}

SCENARIO(refused_for_one_peer_stays_on_for_another, .ranks = 3, .placement = OWN_HOSTS) {
    if (rank == 0) {
        char match[96];
        snprintf(match, sizeof match, SEGMENTED_BURSTS " ip daddr %s", address_of(OTHER));
        count_departures("bursts", match);
        refused_address = inet_addr(address_of(REFUSED));
    }
    struct node *node = JOIN();
    for (int other = REFUSED; other <= OTHER; other++) {
        if (rank == 0 || rank == other)
            converse(node, other - rank);
        barrier(node);
    }
    node_leave(node);
    if (rank == 0) {
        CHECK(refusals > 0);
        CHECK(departures_of("bursts").bytes > LARGE / 2);
    }
}
