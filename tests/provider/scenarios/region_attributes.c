// A region's auth_key, flags and iface are honoured or refused, and never ignored.
#include <sys/mman.h>

#include "../harness/scenario.h"

static int try_register(struct node *node, struct fi_mr_attr attributes, struct iovec memory, uint64_t flags,
                        struct fid_mr **mr) {
    attributes.mr_iov = &memory;
    attributes.iov_count = 1;
    attributes.access = FI_REMOTE_READ | FI_REMOTE_WRITE;
    return fi_mr_regattr(node->domain, &attributes, flags, mr);
}

static void try_access(struct node *node, fi_addr_t target, uint64_t key, int error) {
    for (size_t i = 0; i < 2 * PROTOCOLS; i++) {
        struct transfer *transfer = POST(node, i % 2 ? READ : WRITE, .peer = target, .key = key,
                                         .size = protocol_sizes[i / 2], .flags = FI_DELIVERY_COMPLETE);
        if (error)
            finish_with_error(node, transfer, error);
        else
            finish(node, transfer);
    }
    uint64_t zero = 0, before;
    struct transfer *call = new_call();
    OK(fi_fetch_atomic(node->ep, &zero, 1, NULL, &before, NULL, target, 0, key, FI_UINT64, FI_SUM, call));
    finish_call(node, call, FI_ATOMIC | FI_READ, error);
}

// Rank 0 has an endpoint with its domain's key, for rank 1, and one with another key, for rank 2. Each of
// those may use the region with its own key, and only the first the region that was given none.
SCENARIO(an_auth_key_admits_only_its_own_peers, .ranks = 3) {
    const char *keys[] = {NULL, "the domain's", "another"};
    struct node *node = JOIN(.with_caps = FI_ATOMIC, .domain_auth_key = keys[rank == 0 ? 1 : rank]);
    if (rank != 0) {
        barrier(NULL);
        fi_addr_t target = rank == 1 ? 0 : insert_name(node, ranks);
        for (int key = 0; key < (int)COUNT(keys); key++) {
            note("region %d", key);
            try_access(node, target, key, rank == (key == 0 ? 1 : key) ? 0 : FI_EACCES);
        }
        node_leave(node);
        return;
    }
    node->info->ep_attr->auth_key = (uint8_t *)strdup(keys[2]);
    node->info->ep_attr->auth_key_size = strlen(keys[2]);
    struct node *second = sibling_open(node);
    publish_name(second, ranks);
    struct region regions[COUNT(keys)];
    for (size_t key = 0; key < COUNT(keys); key++) {
        struct fi_mr_attr attributes = {.requested_key = key,
                                        .auth_key = (uint8_t *)keys[key],
                                        .auth_key_size = keys[key] ? strlen(keys[key]) : 0};
        regions[key].buffer = buffer_new(LARGE + sizeof(uint64_t), 1);
        // An atomic needs its natural alignment.
        char *start = regions[key].buffer.pieces[0].iov_base;
        struct iovec memory = {start + -(uintptr_t)start % sizeof(uint64_t), LARGE};
        OK(try_register(node, attributes, memory, 0, &regions[key].mr));
    }
    barrier(NULL);
    barrier(node);
    for (size_t key = 0; key < COUNT(keys); key++)
        region_close(regions[key]);
    sibling_close(second);
    node_close(node);
}

SCENARIO(what_cannot_be_honoured_is_refused, .ranks = 1, .path = "none") {
    static const struct {
        struct fi_mr_attr attributes;
        uint64_t flags;
        int error;
        const char *reason;
    } cases[] = {
        {{.iface = FI_HMEM_CUDA}, 0, FI_ENOSYS, "device memory"},
        {{.iface = FI_HMEM_ZE}, FI_HMEM_DEVICE_ONLY, FI_ENOSYS, "device memory"},
        {{.auth_key_size = 8}, 0, FI_EINVAL, "auth_key"},
        {{0}, FI_HMEM_DEVICE_ONLY, FI_EBADFLAGS, "FI_HMEM_DEVICE_ONLY"},
        {{0}, FI_RMA_PMEM, FI_EBADFLAGS, "FI_RMA_PMEM"},
        {{0}, 1ULL << 40, FI_EBADFLAGS, "FI_MR_DMABUF"},
        {{0}, 1ULL << 41, FI_EBADFLAGS, "FI_MR_SINGLE_USE"},
        {{0}, FI_RMA_EVENT | 2, FI_EBADFLAGS, "the flags 0x2"},
    };
    struct node *node = OPEN();
    // As with device memory, the processor cannot touch it.
    struct iovec memory = {mmap(NULL, MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), MIB};
    struct fid_mr *mr;
    for (size_t i = 0; i < COUNT(cases); i++) {
        note("case %zu", i);
        capture_stderr();
        int result = try_register(node, cases[i].attributes, memory, cases[i].flags, &mr);
        int plain_result = cases[i].error != FI_EBADFLAGS ? result
                                                          : fi_mr_regv(node->domain, &memory, 1, FI_SEND, 0,
                                                                       0, cases[i].flags, &mr, NULL);
        const char *said = captured_stderr();
        CHECK_EQ(result, -cases[i].error);
        CHECK_EQ(plain_result, result);
        check_contains(said, cases[i].reason);
    }
    OK(try_register(node, (struct fi_mr_attr){0}, memory, FI_RMA_EVENT, &mr));
    OK(fi_close(&mr->fid));
    node_close(node);
}
