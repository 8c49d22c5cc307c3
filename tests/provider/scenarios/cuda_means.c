// Which of IPC, RDMA and staging moves device memory, and what is kept between transfers.
#include "../harness/scenario.h"

enum { ROUNDS = 5, KEY = 3, LONG = (1 << 20) + 9 };

// Rank 0 sends, writes and reads the same device buffers over and over. All those bytes must go by `means`.
static void check_means(const char *means, const char *path) {
    struct node *node = join_and_greet((struct options){DECLARING_DEVICE_MEMORY});
    struct region region = region_open_in(DEVICE, node, LONG, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
    struct transfer *transfer =
        prepare((struct op){.peer = 1 - rank, .size = LONG, .key = KEY, .memory = DEVICE});
    barrier(node);
    for (int step = 0; step < 3 * ROUNDS; step++) {
        transfer->op.verb = rank == 1 ? RECEIVE : (enum verb[]){SEND, WRITE, READ}[step % 3];
        transfer->done = false;
        if (rank == 1 && step % 3 != 0)
            continue;
        start(node, transfer);
        OK(await(node, transfer)->cq.err);
        buffer_check(&transfer->buffer, payload_seed(transfer->op), LONG);
    }
    barrier(node);
    // The last read's target hears of its end after the reader does.
    catch_up(node, 0, 1);
    release(transfer);
    region_close(region);
    const char *stats = node_leave_with_stats(node);
    const char *all_means[] = {"ipc_bytes", "staged_bytes", "rdma_bytes"};
    for (size_t i = 0; i < COUNT(all_means); i++) {
        note("%s in %s", all_means[i], stats);
        CHECK_EQ(stat_of(stats, "cuda", all_means[i]),
                 strcmp(all_means[i], means) == 0 ? 3 * ROUNDS * LONG : 0);
    }
    CHECK(stat_of(stats, path, "sent_bytes") + stat_of(stats, path, "received_bytes") >=
          (size_t)3 * ROUNDS * LONG);
}

SCENARIO(one_host_uses_ipc, .ranks = 2, .placement = ONE_HOST, .driver = ANY_DRIVER) {
    check_means("ipc_bytes", "shm");
    if (cuda()->standin_count) {
        // Rank 0 has opened the region, and rank 1 the send's buffer.
        CHECK_EQ(cuda()->standin_count("cuIpcOpenMemHandle_v2"), 1);
        CHECK_EQ(cuda()->standin_count("cuIpcGetMemHandle"), 1);
    }
}

SCENARIO(udp_stages, ON_TWO_HOSTS, .driver = ANY_DRIVER) {
    check_means("staged_bytes", "udp");
}

SCENARIO(verbs_uses_a_dmabuf, ON_STANDIN, .profiles = "mlx5,roce,irdma,bnxt_re", .driver = STANDIN_DRIVER) {
    check_means("rdma_bytes", "verbs");
    // There is one for each kind of access to each buffer, however many rounds there are.
    CHECK(cuda()->standin_count("cuMemGetHandleForAddressRange") <= 3);
    CHECK_EQ(count_lines("/proc/self/maps", "gpu-memory"), 0);
}

SCENARIO(an_adapter_without_dmabuf_stages, ON_STANDIN, .profiles = "hfi1", .driver = STANDIN_DRIVER) {
    check_means("staged_bytes", "verbs");
    CHECK(cuda()->standin_count("cuMemGetHandleForAddressRange") <= 2);
}

SCENARIO(a_gpu_without_dmabuf_stages, ON_STANDIN, .profiles = "mlx5", .driver = STANDIN_DRIVER) {
    if (rank == 1)
        OK(setenv("RSFAB_STANDIN_CUDA", "no-dmabuf", true));
    check_means("staged_bytes", "verbs");
}

SCENARIO(gpus_that_cannot_reach_each_other_stage, .ranks = 2, .placement = ONE_HOST,
         .driver = STANDIN_DRIVER) {
    cuda()->standin_fail("cuIpcOpenMemHandle_v2", 0);
    check_means("staged_bytes", "shm");
}

SCENARIO(memory_without_a_handle_is_staged, .ranks = 2, .placement = ONE_HOST, .driver = STANDIN_DRIVER) {
    cuda()->standin_fail("cuIpcGetMemHandle", 0);
    check_means("staged_bytes", "shm");
}

SCENARIO(libfabrics_setting_turns_ipc_off, .ranks = 2, .placement = ONE_HOST, .driver = ANY_DRIVER,
         .setting = "FI_HMEM_DISABLE_P2P=1") {
    check_means("staged_bytes", "shm");
}

SCENARIO(rsfab_stat_shows_the_means, .ranks = 2, .placement = ONE_HOST, .driver = ANY_DRIVER) {
    struct node *node = JOIN(DECLARING_DEVICE_MEMORY);
    RUN(node, rank ? RECEIVE : SEND, .peer = 1 - rank, .size = SMALL, .memory = DEVICE);
    RUN(node, rank ? RECEIVE : SEND, .peer = 1 - rank, .size = LARGE, .memory = DEVICE);
    char report[4096] = "";
    FILE *command = popen("\"$FI_PROVIDER_PATH/rsfab\" stat $PPID", "re");
    CHECK(command && fread(report, 1, sizeof report - 1, command) > 0);
    OK(pclose(command));
    check_contains(report, "Device memory: 300001 bytes by IPC, 3000 staged, 0 by RDMA");
    node_leave(node);
}

// Each buffer is freed before the next is allocated, which then has the same address.
SCENARIO(an_address_that_is_reused_is_new_memory, .ranks = 2, .profiles = "mlx5", .driver = ANY_DRIVER) {
    struct node *node = JOIN(DECLARING_DEVICE_MEMORY);
    void *first = NULL;
    size_t reuses = 0;
    for (uint64_t round = 0; round < 40; round++) {
        struct transfer *transfer = POST(node, rank ? RECEIVE : SEND, .peer = 1 - rank, .size = LONG,
                                         .seed = round, .memory = DEVICE);
        reuses += transfer->buffer.blocks[0] == first;
        first = transfer->buffer.blocks[0];
        finish(node, transfer);
    }
    CHECK(rank == 1 || reuses > 0);
    node_leave(node);
}

SCENARIO(freed_memory_goes_back_to_the_gpu, .ranks = 2, .placement = ONE_HOST, .driver = ANY_DRIVER,
         .greedy = true) {
    const size_t size = 64 * MIB;
    struct node *node = JOIN(DECLARING_DEVICE_MEMORY);
    RUN(node, rank ? RECEIVE : SEND, .peer = 1 - rank, .size = LONG, .memory = DEVICE);
    barrier(node);
    size_t before = free_gpu_bytes();
    barrier(node);
    struct transfer *transfer =
        POST(node, rank ? RECEIVE : SEND, .peer = 1 - rank, .size = size, .memory = DEVICE);
    OK(await(node, transfer)->cq.err);
    if (rank == 1) {
        finish(node, transfer);
        // The handle is kept for as long as its memory is.
        progress_for(node, 1.5);
        CHECK(free_gpu_bytes() < before - size / 2);
    }
    barrier(node);
    if (rank == 0)
        finish(node, transfer);
    WHILE_WAITING (free_gpu_bytes() < before - size / 2)
        continue;
    node_leave(node);
}

SCENARIO(freed_memory_loses_its_registration, ON_STANDIN, .profiles = "mlx5", .driver = STANDIN_DRIVER) {
    struct node *node = JOIN(DECLARING_DEVICE_MEMORY);
    RUN(node, rank ? RECEIVE : SEND, .peer = 1 - rank, .size = LONG, .memory = DEVICE);
    CHECK_EQ(cuda()->standin_count("cuMemGetHandleForAddressRange"), 1);
    // An idle registration would end by itself after ten seconds.
    double deadline = now() + 8;
    WHILE_WAITING (count_lines("/proc/self/maps", "gpu-memory") > 0)
        CHECK(now() < deadline);
    node_leave(node);
}

// There are more than a connection keeps handles for, and at first all are in use.
SCENARIO(more_allocations_than_handles, .ranks = 2, .placement = ONE_HOST, .driver = ANY_DRIVER) {
    enum { BUFFERS = 300 };
    struct node *node = JOIN(DECLARING_DEVICE_MEMORY);
    struct transfer *transfers[BUFFERS];
    for (size_t i = 0; i < BUFFERS; i++)
        transfers[i] = prepare(
            (struct op){rank ? RECEIVE : SEND, .peer = 1 - rank, .size = 40000, .tag = i, .memory = DEVICE});
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < BUFFERS; i++) {
            transfers[i]->done = false;
            start(node, transfers[i]);
        }
        for (size_t i = 0; i < BUFFERS; i++) {
            OK(await(node, transfers[i])->cq.err);
            buffer_check(&transfers[i]->buffer, payload_seed(transfers[i]->op), 40000);
            if (rank == 1)
                buffer_blank(&transfers[i]->buffer);
        }
    }
    for (size_t i = 0; i < BUFFERS; i++)
        release(transfers[i]);
    node_leave(node);
}
