// The ids and limits are those of rdma-core's providers and the kernel's drivers.
#include "profiles.h"

// These are the local route header, the base transport header and both checksums.
enum { INFINIBAND_OVERHEAD = 8 + 12 + 4 + 2 };
// These are Ethernet with its preamble and gap, IPv4, UDP, the base transport header and its checksum.
enum { ROCE_OVERHEAD = 38 + 20 + 8 + 12 + 4 };

#define INFINIBAND .mtu = 4096, .packet_overhead = INFINIBAND_OVERHEAD, .pkey_count = PKEYS
#define ROCE .is_ethernet = true, .packet_overhead = ROCE_OVERHEAD, .pkeys = {0xffff}, .pkey_count = 1

static const struct profile profiles[] = {
    // As on many shared clusters, the default partition has the hosts only as limited members.
    {"mlx5", "mlx5_", 0x02c9, 4123, INFINIBAND, .gigabits = 200, .max_inline = 828, .has_srq = true,
     .has_dmabuf = true, .pkeys = {0x7fff, 0x8012}},
    // This is the same adapter on Ethernet without jumbo frames.
    {"roce", "mlx5_", 0x02c9, 4125, ROCE, .mtu = 1024, .gigabits = 200, .max_inline = 828, .has_srq = true,
     .has_dmabuf = true, .has_roce_v1 = true},
    // This is an E810.
    {"irdma", "irdma", 0x8086, 0x1592, ROCE, .mtu = 4096, .gigabits = 100, .max_inline = 101,
     .has_dmabuf = true, .cannot_recover = true},
    {"bnxt_re", "bnxt_re", 0x14e4, 0x1750, ROCE, .mtu = 4096, .gigabits = 100, .max_inline = 96,
     .has_srq = true, .has_dmabuf = true, .has_roce_v1 = true},
    {"hfi1", "hfi1_", 0x1175, 0x24f0, INFINIBAND, .gigabits = 100, .has_srq = true,
     .pkeys = {0x8001, 0x7fff}},
    {"efa", "efa_", 0x1d0f, 0xefa1, .mtu = 4096, .gigabits = 100, .pkeys = {0xffff}, .pkey_count = 1,
     .is_foreign = true},
};

const struct profile *find_profile(const char *name) {
    for (size_t index = 0; index < COUNT(profiles); index++)
        if (strcmp(profiles[index].name, name) == 0)
            return &profiles[index];
    give_up("there is no profile named %s", name);
}
