/* The program's own definitions of libibverbs's functions take precedence for every library that it loads.
 * Posting and polling go through a table in the device's context instead, which is patched as it opens. */
#define _GNU_SOURCE
#include "verbs_tap.h"

#include "support.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

#undef ibv_reg_mr

static atomic_size_t counts[TAP_COUNTS];
static uintptr_t own_start, peers_start;
static size_t watched_bytes;
static atomic_uchar payload_byte = 0xa0;
/* Every device has the same driver. */
static struct ibv_context_ops driver;

void tap_watch(const void *own, const void *peers, size_t bytes) {
    own_start = (uintptr_t)own;
    peers_start = (uintptr_t)peers;
    watched_bytes = bytes;
}

unsigned char tap_next_payload(void) {
    return ++payload_byte;
}

double tap_read(enum tap_count count) {
    return (double)counts[count];
}

static size_t bytes_in_application(const struct ibv_sge *pieces, int count) {
    size_t bytes = 0;
    for (int i = 0; i < count; i++)
        if (pieces[i].addr - own_start < watched_bytes)
            bytes += pieces[i].length;
    return bytes;
}

/* Returns the bytes in runs of the payload byte that are too long to be part of a header. */
static size_t payload_in(const struct ibv_sge *piece) {
    enum { SHORTEST_RUN = 8 };
    const unsigned char *bytes = (const unsigned char *)piece->addr; // NOLINT(performance-no-int-to-ptr)
    const unsigned char wanted = payload_byte;
    size_t total = 0;
    for (size_t i = 0, run = 0; i < piece->length; i++) {
        run = bytes[i] == wanted ? run + 1 : 0;
        total += run == SHORTEST_RUN ? SHORTEST_RUN : run > SHORTEST_RUN;
    }
    return total;
}

static void count_request(const struct ibv_send_wr *request) {
    const bool reads = request->opcode == IBV_WR_RDMA_READ;
    const bool writes = request->opcode == IBV_WR_RDMA_WRITE || request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    const size_t local = bytes_in_application(request->sg_list, request->num_sge);
    const bool is_in_peers = (reads || writes) && request->wr.rdma.remote_addr - peers_start < watched_bytes;
    size_t payload = local;
    for (int i = 0; local == 0 && i < request->num_sge; i++)
        payload += is_in_peers ? request->sg_list[i].length : reads ? 0 : payload_in(&request->sg_list[i]);
    const size_t remote = is_in_peers ? payload : 0;

    counts[payload == 0 ? TAP_CONTROL_MESSAGES : reads ? TAP_READS : writes ? TAP_WRITES : TAP_SENDS]++;
    counts[TAP_BYTES_TO_APPLICATION] += reads ? local : remote;
    if (request->send_flags & IBV_SEND_INLINE && !reads)
        counts[TAP_INLINE_BYTES] += payload;
    else
        counts[TAP_BYTES_FROM_APPLICATION] += reads ? remote : local;
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *requests, struct ibv_send_wr **refused) {
    int result = driver.post_send(pair, requests, refused);
    for (const struct ibv_send_wr *each = requests; each != (result ? *refused : NULL); each = each->next)
        count_request(each);
    return result;
}

static void count_receives(const struct ibv_recv_wr *first, const struct ibv_recv_wr *end) {
    for (; first != end; first = first->next)
        counts[TAP_BYTES_TO_APPLICATION] += bytes_in_application(first->sg_list, first->num_sge);
}

static int post_recv(struct ibv_qp *pair, struct ibv_recv_wr *requests, struct ibv_recv_wr **refused) {
    int result = driver.post_recv(pair, requests, refused);
    count_receives(requests, result ? *refused : NULL);
    return result;
}

static int post_srq_recv(struct ibv_srq *queue, struct ibv_recv_wr *requests, struct ibv_recv_wr **refused) {
    int result = driver.post_srq_recv(queue, requests, refused);
    count_receives(requests, result ? *refused : NULL);
    return result;
}

/* The two processes share a processor. A whole time slice for each message would let timers add traffic. */
static int poll_cq(struct ibv_cq *queue, int room, struct ibv_wc *completions) {
    int count = driver.poll_cq(queue, room, completions);
    if (count == 0)
        sched_yield();
    return count;
}

static void *real(const char *name) {
    void *function = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), name);
    require(function != NULL, name);
    return function;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = ((typeof(&ibv_open_device))real("ibv_open_device"))(device);
    if (context) {
        driver = context->ops;
        context->ops.post_send = post_send;
        context->ops.post_recv = post_recv;
        context->ops.post_srq_recv = post_srq_recv;
        context->ops.poll_cq = poll_cq;
    }
    return context;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned access) {
    counts[TAP_REGISTRATIONS]++;
    return ((typeof(&ibv_reg_mr_iova2))real("ibv_reg_mr_iova2"))(pd, addr, length, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access) {
    return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, (unsigned)access);
}

/* rsfab looks its functions up in libibverbs's own handle, which would pass by the ones above. */
void *dlvsym(void *handle, const char *name, const char *version) {
    void *found = ((typeof(&dlvsym))dlsym(RTLD_NEXT, "dlvsym"))(handle, name, version);
    if (found && strcmp(name, "ibv_open_device") == 0)
        return ibv_open_device;
    if (found && strcmp(name, "ibv_reg_mr") == 0)
        return ibv_reg_mr;
    if (found && strcmp(name, "ibv_reg_mr_iova2") == 0)
        return ibv_reg_mr_iova2;
    return found;
}
