// Device memory when something ends early: an endpoint, a region, a peer, a context or a copy.
#include "../harness/scenario.h"

enum { KEY = 5, HUGE = 9 << 20 };

static struct node *join_with_a_connection(void) {
    struct node *node = JOIN(DECLARING_DEVICE_MEMORY);
    RUN(node, rank ? RECEIVE : SEND, .peer = 1 - rank, .size = LARGE, .memory = DEVICE);
    barrier(node);
    return node;
}

// Once a close has returned the buffer is the application's, which no copy may then change.
static void check_is_left_alone(struct node *node, const struct buffer *buffer) {
    buffer_blank(buffer);
    barrier(node);
    OK(cuda()->cuCtxSynchronize());
    buffer_check(buffer, 0, 0);
}

static void poll_a_little(struct node *node, int round) {
    double end = now() + 20e-6 * (1 << round);
    while (now() < end)
        progress(node);
}

SCENARIO(a_region_closes_under_a_write, .ranks = 2, .profiles = "mlx5", .driver = ANY_DRIVER) {
    struct node *node = join_with_a_connection();
    for (int round = 0; round < 16; round++) {
        note("round %d", round);
        if (rank == 0) {
            struct transfer *write = prepare(
                (struct op){WRITE, .peer = 1, .size = HUGE, .key = KEY, .memory = round % 2 ? HOST : DEVICE});
            await_turn(node);
            start(node, write);
            give_turn(1);
            // The stand-in's copy then stays under way while the region closes.
            poll_a_little(node, round / 4);
            sleep_for(0.02);
            int error = await(node, write)->cq.err;
            CHECK(error == 0 || error == FI_ENOKEY);
            release(write);
            barrier(node);
            continue;
        }
        struct region region = region_open_in(DEVICE, node, HUGE, FI_REMOTE_WRITE, KEY);
        give_turn(0);
        await_turn(node);
        poll_a_little(node, round / 2);
        OK(fi_close(&region.mr->fid));
        check_is_left_alone(node, &region.buffer);
        buffer_free(&region.buffer);
    }
    node_leave(node);
}

// Nothing can take back a copy that a stopped process has started, so a close outwaits the timeout.
SCENARIO(a_close_waits_for_a_stopped_writer, .ranks = 3, .placement = ONE_HOST, .driver = STANDIN_DRIVER,
         .setting = "FI_RSFAB_PEER_TIMEOUT=1", .may_warn = PEER_CLOSED) {
    for (int closes_endpoint = 0; closes_endpoint < 2; closes_endpoint++) {
        struct node *node = JOIN(DECLARING_DEVICE_MEMORY);
        struct region region = region_open_in(DEVICE, node, LARGE, FI_REMOTE_WRITE, KEY);
        barrier(node);
        if (rank == 0) {
            struct op write = {WRITE, .peer = 1, .size = LARGE, .key = KEY, .memory = DEVICE};
            // The first opens the connection, and is over before the second starts.
            finish(node, post(node, write));
            size_t copies = cuda()->standin_count("cuMemcpyDtoDAsync_v2");
            struct transfer *transfer = post(node, write);
            while (cuda()->standin_count("cuMemcpyDtoDAsync_v2") == copies)
                progress(node);
            give_turn(1);
            await_turn(NULL);
            await(node, transfer);
            release(transfer);
        } else if (rank == 1) {
            await_turn(node);
            stop_rank(0);
            give_turn(2);
            if (closes_endpoint) {
                OK(fi_close(&node->ep->fid));
                node->ep = NULL;
            }
        } else {
            await_turn(NULL);
            sleep_for(3.5);
            resume_rank(0);
            give_turn(0);
        }
        OK(fi_close(&region.mr->fid));
        check_is_left_alone(NULL, &region.buffer);
        buffer_free(&region.buffer);
        node_close(node);
    }
}

SCENARIO(a_region_outlasts_its_memory, .ranks = 2, .profiles = "mlx5", .driver = STANDIN_DRIVER,
         .may_warn = "it has been freed") {
    struct node *node = join_with_a_connection();
    static char arrived[LARGE];
    void *bytes = memory_new(DEVICE, LARGE);
    struct fid_mr *mr;
    OK(register_on_gpu(node, (struct iovec){bytes, LARGE}, FI_REMOTE_WRITE, KEY, &mr));
    struct op write = {WRITE, .peer = 1, .size = LARGE, .key = KEY, .memory = DEVICE};
    for (write.seed = 0; write.seed < 2; write.seed++) {
        barrier(node);
        if (rank == 0)
            finish(node, post(node, write));
        barrier(node);
        if (rank == 0)
            continue;
        memory_read(DEVICE, arrived, bytes, LARGE);
        pattern_check(arrived, LARGE, payload_seed(write), 0);
        memory_free(DEVICE, bytes);
        CHECK(write.seed == 1 || memory_new(DEVICE, LARGE) == bytes);
    }
    barrier(node);
    if (rank == 0) {
        struct transfer *transfer = post(node, write);
        CHECK_EQ(await(node, transfer)->cq.err, FI_EIO);
        release(transfer);
    }
    barrier(node);
    OK(fi_close(&mr->fid));
    node_leave(node);
}

// The receiver has the handle before the close, and reads only after it.
SCENARIO(a_sender_closes_and_reuses_its_buffer, .ranks = 2, .profiles = "mlx5", .driver = ANY_DRIVER,
         .may_warn = PEER_CLOSED) {
    for (int round = 0; round < 6; round++) {
        note("round %d", round);
        struct node *node = join_with_a_connection();
        struct transfer *transfer =
            prepare((struct op){rank ? RECEIVE : SEND, .peer = 1 - rank, .size = HUGE, .memory = DEVICE});
        if (rank == 0)
            start(node, transfer);
        catch_up(node, 0, 1);
        barrier(node);
        if (rank == 0) {
            await_turn(node);
            OK(fi_close(&node->ep->fid));
            node->ep = NULL;
            buffer_blank(&transfer->buffer);
            for (struct entry entry; poll_entry(node, &entry);)
                CHECK(entry.cq.op_context == transfer);
            release(transfer);
        } else {
            start(node, transfer);
            poll_a_little(node, round);
            give_turn(0);
            sleep_for(0.03);
            if (await(node, transfer)->cq.err)
                finish_with_error(node, transfer, FI_ESHUTDOWN);
            else
                finish(node, transfer);
        }
        barrier(NULL);
        node_close(node);
    }
}

SCENARIO(a_receiver_closes_while_its_buffer_fills, .ranks = 2, .profiles = "mlx5", .driver = ANY_DRIVER,
         .may_warn = PEER_CLOSED) {
    for (int round = 0; round < 8; round++) {
        note("round %d", round);
        struct node *node = join_with_a_connection();
        enum memory memory = rank == 0 && round % 2 ? HOST : DEVICE;
        struct transfer *transfer =
            prepare((struct op){rank ? RECEIVE : SEND, .peer = 1 - rank, .size = HUGE, .memory = memory});
        barrier(node);
        start(node, transfer);
        if (rank == 0) {
            int error = await(node, transfer)->cq.err;
            CHECK(error == 0 || error == FI_ESHUTDOWN);
            barrier(node);
        } else {
            poll_a_little(node, round);
            OK(fi_close(&node->ep->fid));
            node->ep = NULL;
            for (struct entry entry; poll_entry(node, &entry);)
                CHECK(entry.cq.op_context == transfer);
            check_is_left_alone(NULL, &transfer->buffer);
        }
        release(transfer);
        node_close(node);
    }
}

SCENARIO(a_sender_is_killed, .ranks = 2, .profiles = "mlx5", .driver = ANY_DRIVER, .breaks_rdma = true,
         .may_warn = PEER_DIED "|" RDMA_FAILED) {
    struct node *node = join_with_a_connection();
    prepare_for_a_death(node);
    if (rank == 0)
        die_after(0.3);
    for (uint64_t tag = 0;; tag++) {
        struct transfer *transfer = POST(node, rank ? RECEIVE : SEND, .peer = 1 - rank, .tag = tag,
                                         .size = 3 * MIB, .memory = DEVICE);
        if (await(node, transfer)->cq.err) {
            finish_with_lost_peer(node, transfer, FI_ECONNRESET);
            break;
        }
        finish(node, transfer);
    }
    // The context has come to no harm.
    OK(cuda()->cuCtxSynchronize());
    node_close(node);
}

// Many programs call cudaDeviceReset before MPI_Finalize.
SCENARIO(the_gpu_is_reset_while_the_endpoint_is_open, .ranks = 2, .profiles = "mlx5", .driver = ANY_DRIVER) {
    struct node *node = JOIN(DECLARING_DEVICE_MEMORY);
    for (int round = 0; round < 2; round++) {
        struct region region = region_open_in(DEVICE, node, LARGE, FI_REMOTE_READ, KEY);
        struct transfer *kept[PROTOCOLS];
        for (size_t i = 0; i < PROTOCOLS; i++) {
            kept[i] = POST(node, rank ? RECEIVE : SEND, .peer = 1 - rank, .size = protocol_sizes[i],
                           .seed = round, .memory = DEVICE);
            OK(await(node, kept[i])->cq.err);
            buffer_check(&kept[i]->buffer, payload_seed(kept[i]->op), protocol_sizes[i]);
        }
        barrier(node);
        OK(cuda()->cuDevicePrimaryCtxReset_v2(own_gpu()));
        OK(fi_close(&region.mr->fid));
        for (size_t i = 0; i < PROTOCOLS; i++)
            OK(fi_close(&kept[i]->buffer.regions[0]->fid));
        if (round == 0) {
            progress_for(node, 1.2);
            use_own_gpu();
        }
    }
    node_leave(node);
}

static void expect_failure(struct node *node, struct transfer *transfer, const char *reason) {
    check_contains(await(node, transfer)->explanation, reason);
    finish_with_error(node, transfer, FI_EIO);
}

// Rank 0 has the device memory, and each of its copies of this kind fails after the first `successes`.
static void fail_a_copy(struct node *node, const char *call, int successes) {
    note("%s fails after %d", call ? call : "nothing", successes);
    if (rank == 0)
        cuda()->standin_fail(call, successes);
    barrier(node);
}

SCENARIO(a_copy_that_fails_ends_its_operation_alone, .ranks = 2, .profiles = "hfi1", .driver = STANDIN_DRIVER,
         .warns = "^rsfab: cannot copy the device memory of a region") {
    const char *own = "cannot copy device memory: cuMemcpy", *peers = "could not copy its device memory";
    struct node *node = join_and_greet((struct options){DECLARING_DEVICE_MEMORY});
    enum memory memory = rank == 0 ? DEVICE : HOST;
    for (int successes = 0; successes < 4; successes += 3) {
        struct region region = region_open_in(memory, node, HUGE, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
        struct op op = {.peer = 1 - rank, .size = HUGE, .key = KEY, .memory = memory};
        for (int is_outgoing = 0; is_outgoing < 2; is_outgoing++) {
            const char *call = is_outgoing ? "cuMemcpyDtoHAsync_v2" : "cuMemcpyHtoDAsync_v2";
            fail_a_copy(node, call, successes);
            op.verb = (rank == 0) == is_outgoing ? SEND : RECEIVE;
            if (op.verb == SEND && rank == 1)
                finish(node, post(node, op));
            else
                expect_failure(node, post(node, op), rank == 0 ? own : peers);
            for (int initiator = 0; initiator < ranks; initiator++) {
                barrier(node);
                fail_a_copy(node, call, successes);
                op.verb = (rank == 0) == is_outgoing ? WRITE : READ;
                if (rank == initiator)
                    expect_failure(node, post(node, op), rank == 0 ? own : peers);
            }
            barrier(node);
        }
        fail_a_copy(node, NULL, 0);
        RUN(node, rank ? RECEIVE : SEND, .peer = 1 - rank, .size = HUGE, .memory = memory);
        barrier(node);
        region_close(region);
    }
    node_leave(node);
}
