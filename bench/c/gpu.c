/* Times messages between two processes in device memory, beside the ways that a program has without FI_HMEM.
 * It prints a line for each size, method and pattern: SIZE METHOD PATTERN MICROSECONDS_A_MESSAGE.
 *
 * usage: gpu SECONDS_FOR_EACH [FIRST_NAMESPACE SECOND_NAMESPACE] */
#include "../../tests/cuda/driver.h"
#include "endpoint.h"
#include "support.h"

#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define CUDA(call) require_cuda(cuda.call, #call)

enum { MIB = 1 << 20, ARENA = 256 * MIB, MOST_IN_FLIGHT = 32 };

enum method {
    /* rsfab is given device memory. */
    DEVICE,
    /* The program copies to pinned memory, sends that, and copies it on at the other end. */
    BY_HAND,
    /* The data is in host memory to begin with. */
    HOST,
    /* The receiver copies from the sender's memory through an IPC handle, and nothing is sent. */
    BARE,
    METHODS
};

static const char *const method_names[] = {"device", "by-hand", "host", "bare"};
static const size_t sizes[] = {8, 512, 8 << 10, 64 << 10, 256 << 10, MIB, 4L * MIB, 16L * MIB, 64L * MIB};

static struct cuda cuda;

struct side {
    struct pair pair;
    struct endpoint endpoint;
    struct cuda_stream *stream;
    /* Each message in flight has its own part of these. The last is NULL between hosts. */
    char *device, *pinned, *host, *peers_device;
    void *descriptor;
};

static void require_cuda(int status, const char *call) {
    if (status != 0)
        quit(STATUS_FAILED, "%s: CUDA error %d", call, status);
}

static void await_completions(const struct side *side, size_t count) {
    for (size_t done = 0; done < count;)
        done += endpoint_poll(&side->endpoint);
}

static char *buffer_of(const struct side *side, enum method method) {
    return method == DEVICE ? side->device : method == HOST ? side->host : side->pinned;
}

static void send_all(const struct side *side, enum method method, size_t size, size_t count) {
    for (size_t at = 0; at < size * count; at += size) {
        if (method == BY_HAND) {
            CUDA(cuMemcpyDtoHAsync_v2(side->pinned + at, side->device + at, size, side->stream));
            CUDA(cuStreamSynchronize(side->stream));
        }
        void *descriptor = method == DEVICE ? side->descriptor : NULL;
        TRY(fi_tsend(side->endpoint.ep, buffer_of(side, method) + at, size, descriptor, side->endpoint.peer,
                     0, NULL));
    }
    await_completions(side, count);
}

static void receive_all(const struct side *side, enum method method, size_t size, size_t count) {
    void *descriptor = method == DEVICE ? side->descriptor : NULL;
    for (size_t at = 0; at < size * count; at += size)
        TRY(fi_trecv(side->endpoint.ep, buffer_of(side, method) + at, size, descriptor, side->endpoint.peer,
                     0, 0, NULL));
    /* Messages of one size from one peer complete in order. */
    for (size_t done = 0, copied = 0; done < count;)
        for (done += endpoint_poll(&side->endpoint); method == BY_HAND && copied < done; copied++)
            CUDA(cuMemcpyHtoDAsync_v2(side->device + copied * size, side->pinned + copied * size, size,
                                      side->stream));
    if (method == BY_HAND)
        CUDA(cuStreamSynchronize(side->stream));
}

static void move(const struct side *side, enum rank sender, enum method method, size_t size, size_t count) {
    if (method != BARE) {
        (side->pair.rank == sender ? send_all : receive_all)(side, method, size, count);
        return;
    }
    for (size_t at = 0; side->pair.rank == FOLLOWER && at < size * count; at += size)
        CUDA(cuMemcpyDtoDAsync_v2(side->device + at, side->peers_device + at, size, side->stream));
    if (side->pair.rank == FOLLOWER)
        CUDA(cuStreamSynchronize(side->stream));
}

/* With a count of 0 this is a ping-pong, and otherwise a stream whose every window is answered. */
static double time_rounds(const struct side *side, enum method method, size_t size, size_t count,
                          size_t rounds) {
    pair_barrier(&side->pair);
    double start = seconds_now();
    for (size_t round = 0; round < rounds; round++) {
        move(side, LEADER, method, size, MAX(count, 1));
        if (count == 0)
            move(side, FOLLOWER, method, size, 1);
        else if (method != BARE)
            move(side, FOLLOWER, HOST, 1, 1);
    }
    double seconds = seconds_now() - start;
    double theirs = pair_exchange_number(&side->pair, seconds);
    return MAX(seconds, theirs);
}

static void measure(const struct side *side, enum method method, size_t size, size_t count, double seconds) {
    time_rounds(side, method, size, count, 2);
    size_t rounds = 1 + (size_t)(seconds / time_rounds(side, method, size, count, 2) * 2);
    double each = time_rounds(side, method, size, count, rounds) / (double)(rounds * (count ? count : 2));
    if (side->pair.rank == LEADER)
        printf("%zu %s %s %.3f\n", size, method_names[method], count ? "stream" : "ping-pong", each * 1e6);
}

/* The leader's device memory has the pattern, and a stream must bring it to the follower's. */
static void check_stream(const struct side *side, size_t size, size_t count) {
    size_t length = size * count;
    for (size_t i = 0; i < length; i++)
        side->host[i] = (char)((i + size) % 251);
    memset(side->pinned, 0, length);
    CUDA(cuMemcpyHtoD_v2(side->device, side->pair.rank == LEADER ? side->host : side->pinned, length));
    CUDA(cuCtxSynchronize());
    move(side, LEADER, DEVICE, size, count);
    CUDA(cuMemcpyDtoH_v2(side->pinned, side->device, length));
    if (memcmp(side->pinned, side->host, length) != 0)
        quit(STATUS_FAILED, "messages of %zu bytes arrived changed", size);
}

/* The two take different GPUs where there are several. */
static void open_gpu(struct side *side, bool is_on_one_host) {
    int gpus;
    struct cuda_context *context;
    char name[128];
    if (!cuda_load(&cuda) || cuda.cuInit(0) != 0)
        quit(STATUS_UNSUPPORTED, "needs a CUDA driver with a GPU");
    CUDA(cuDeviceGetCount(&gpus));
    CUDA(cuDeviceGetName(name, sizeof name, 0));
    if (side->pair.rank == LEADER)
        printf("# %s %s\n", gpus > 1 ? "two of" : "one", name);
    CUDA(cuDevicePrimaryCtxRetain(&context, (int)side->pair.rank % gpus));
    CUDA(cuCtxSetCurrent(context));
    CUDA(cuStreamCreateWithPriority(&side->stream, CUDA_NON_BLOCKING_STREAM, 0));
    CUDA(cuMemAlloc_v2((void **)&side->device, ARENA));
    side->host = allocate(ARENA);
    side->pinned = allocate(ARENA);
    CUDA(cuMemHostRegister_v2(side->pinned, ARENA, 0));
    struct cuda_ipc_handle own, theirs;
    CUDA(cuIpcGetMemHandle(&own, side->device));
    pair_exchange(&side->pair, &own, &theirs, sizeof own);
    if (is_on_one_host)
        CUDA(cuIpcOpenMemHandle_v2((void **)&side->peers_device, theirs, CUDA_LAZY_PEER_ACCESS));
}

/* No operation is in flight meanwhile, so this loses no completion. */
static void keep_progressing(void *side) {
    endpoint_poll(&((struct side *)side)->endpoint);
}

int main(int argc, char **argv) {
    static struct plan plan = {.cpus = {ANY_CPU, ANY_CPU}};
    double seconds = argc == 2 || argc == 4 ? strtod(argv[1], NULL) : 0;
    if (!(seconds > 0))
        quit(STATUS_USAGE, "usage: gpu SECONDS_FOR_EACH [FIRST_NAMESPACE SECOND_NAMESPACE]");
    if (argc == 4)
        memcpy(plan.namespaces, argv + 2, sizeof plan.namespaces);
    struct side side = {.pair = pair_start(&plan)};
    open_gpu(&side, argc == 2);
    side.endpoint = endpoint_open(endpoint_find(DEVICE_MESSAGES), DEVICE_MESSAGES, side.host, ARENA);
    struct fi_mr_attr attributes = {.mr_iov = &(struct iovec){side.device, ARENA},
                                    .iov_count = 1,
                                    .access = FI_SEND | FI_RECV,
                                    .iface = FI_HMEM_CUDA};
    TRY(fi_mr_regattr(side.endpoint.domain, &attributes, 0, &side.endpoint.region));
    side.descriptor = fi_mr_desc(side.endpoint.region);
    endpoint_exchange_names(&side.endpoint, &side.pair);
    side.pair.idle = keep_progressing;
    side.pair.idle_context = &side;
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        size_t count = MIN(ARENA / sizes[i], MOST_IN_FLIGHT);
        check_stream(&side, sizes[i], count);
        for (enum method method = DEVICE; method < (side.peers_device ? METHODS : BARE); method++) {
            measure(&side, method, sizes[i], 0, seconds);
            measure(&side, method, sizes[i], count, seconds);
        }
    }
    pair_barrier(&side.pair);
    endpoint_close(&side.endpoint);
    return 0;
}
