// Messages and RMA, to and from device memory.
#include "../harness/scenario.h"

#define WITH_GPUS .ranks = 2, .driver = ANY_DRIVER

// It takes several slots to stage, and two chunks to register.
enum { HUGE = (5 << 20) + 77, KEY = 7 };

static const struct {
    enum memory sender, receiver;
} pairs[] = {{DEVICE, DEVICE}, {HOST, DEVICE}, {DEVICE, HOST}};

static size_t size_number(size_t i) {
    return i < edge_size_count ? edge_sizes[i] : HUGE;
}

static void move(struct node *node, struct op op, enum memory sender, enum memory receiver,
                 enum timing timing) {
    note("%zu bytes from memory %d to %d, form %d, timing %d", op.size, sender, receiver, op.form, timing);
    struct op send = op, receive = op;
    send.peer = ranks - 1;
    send.memory = sender;
    send.slack = 0;
    receive.memory = receiver;
    receive.form = op.form == INJECT ? PLAIN : op.form;
    exchange(node, send, receive, timing);
}

static void every_size(struct node *node) {
    for (size_t i = 0; i <= edge_size_count; i++)
        for (size_t pair = 0; pair < COUNT(pairs); pair++) {
            struct op op = {
                .size = size_number(i), .form = random_below(INJECT), .untagged = random_below(2), .seed = i};
            move(node, op, pairs[pair].sender, pairs[pair].receiver, random_below(2));
        }
    node_leave(node);
}

SCENARIO(declared_messages_of_every_size, WITH_GPUS, .lossy = true) {
    cuda();
    every_size(JOIN(DECLARING_DEVICE_MEMORY));
}

SCENARIO(detected_messages_of_every_size, WITH_GPUS) {
    every_size(JOIN(DETECTING_DEVICE_MEMORY));
}

SCENARIO(messages_with_checksums, WITH_GPUS, .setting = "FI_RSFAB_VERIFY=1") {
    every_size(JOIN(DECLARING_DEVICE_MEMORY));
}

SCENARIO(messages_to_itself, .ranks = 1, .driver = ANY_DRIVER, .path = "self") {
    every_size(JOIN(DECLARING_DEVICE_MEMORY));
}

// This is how CUDA-aware Open MPI 4 calls: with device pointers, and no word of them.
SCENARIO(a_setting_serves_a_program_that_never_asks, WITH_GPUS, .setting = "FI_RSFAB_CUDA=always") {
    struct node *node = JOIN();
    for (enum form form = PLAIN; form <= INJECT; form++)
        for (size_t i = 0; i < PROTOCOLS; i++) {
            struct op op = {.size = protocol_sizes[i], .form = form, .tag = i};
            if (fits_its_form(op))
                move(node, op, DEVICE, DEVICE, i % 2);
        }
    node_leave(node);
}

SCENARIO(every_kind_of_memory, WITH_GPUS) {
    struct node *node = JOIN(DECLARING_DEVICE_MEMORY);
    for (enum memory memory = POOLED; memory <= MIXED; memory++)
        for (size_t i = 0; i < PROTOCOLS; i++) {
            struct op op = {.size = protocol_sizes[i], .form = memory == MIXED ? VECTOR : PLAIN, .tag = i};
            move(node, op, memory, DEVICE, POSTED_FIRST);
            move(node, op, DEVICE, memory, SENT_FIRST);
            move(node, op, memory, memory, i % 2);
        }
    node_leave(node);
}

SCENARIO(receives_that_are_too_short_or_too_long, WITH_GPUS) {
    struct node *node = JOIN(DECLARING_DEVICE_MEMORY);
    for (size_t i = 0; i < PROTOCOLS; i++)
        for (enum timing timing = POSTED_FIRST; timing <= SENT_FIRST; timing++) {
            ptrdiff_t size = (ptrdiff_t)protocol_sizes[i], slacks[] = {-size, -size / 2, -1, 5000};
            for (size_t j = 0; j < COUNT(slacks); j++)
                move(node, (struct op){.size = size, .slack = slacks[j]}, DEVICE, DEVICE, timing);
        }
    node_leave(node);
}

static void many_both_ways(void) {
    enum { WINDOW = 150 };
    struct node *node = JOIN(DECLARING_DEVICE_MEMORY);
    struct transfer *transfers[2 * WINDOW];
    for (size_t i = 0; i < COUNT(transfers); i++) {
        size_t number = i % WINDOW;
        enum verb verb = (i < WINDOW) == (rank == 0) ? SEND : RECEIVE;
        transfers[i] = prepare((struct op){verb, .peer = 1 - rank, .tag = number, .size = mix(number) % LARGE,
                                           .memory = mix(i + rank) % 5 ? DEVICE : HOST});
    }
    barrier(node);
    for (size_t i = 0; i < COUNT(transfers); i++)
        start(node, transfers[i]);
    for (size_t i = 0; i < COUNT(transfers); i++)
        finish(node, transfers[i]);
    node_leave(node);
}

SCENARIO(many_in_flight_both_ways, WITH_GPUS, .lossy = true) {
    many_both_ways();
}

SCENARIO(without_pinned_memory, .ranks = 2, .driver = STANDIN_DRIVER) {
    cuda()->standin_fail("cuMemHostRegister_v2", 0);
    many_both_ways();
}

SCENARIO(a_buffer_takes_many_messages, WITH_GPUS) {
    struct node *node = JOIN(DETECTING_DEVICE_MEMORY);
    size_t total = TINY + SMALL + MEDIUM + LARGE;
    struct op op = {SEND, .untagged = true, .peer = 1, .memory = DEVICE};
    for (size_t i = PROTOCOLS; rank == 0 && i-- > 0;) {
        op.size = op.seed = protocol_sizes[i];
        finish(node, post(node, op));
    }
    if (rank == 1) {
        struct buffer buffer = buffer_new_in(DEVICE, total, 1);
        size_t minimum = 1;
        OK(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, sizeof minimum));
        OK(fi_recvmsg(node->ep, &(struct fi_msg){buffer.pieces, NULL, 1, FI_ADDR_UNSPEC, NULL, 0},
                      FI_MULTI_RECV));
        for (size_t received = 0; received < total;) {
            struct entry entry = next_entry(node);
            OK(entry.cq.err);
            op.seed = entry.cq.len;
            struct buffer part = {{{entry.cq.buf, entry.cq.len}}, .memories = {DEVICE}, .count = 1};
            buffer_check(&part, payload_seed(op), entry.cq.len);
            received += entry.cq.len;
            CHECK_EQ((entry.cq.flags & FI_MULTI_RECV) != 0, received == total);
        }
        buffer_free(&buffer);
    }
    node_leave(node);
}

// The target sees the bytes once it has the write's completion, and changes them before they are read back.
static void write_and_read(struct node *node, struct op op, enum memory remote) {
    note("%zu bytes between memory %d and a region in %d, form %d", op.size, op.memory, remote, op.form);
    struct op changed = op;
    changed.verb = READ;
    changed.seed++;
    changed.flags = 0;
    if (rank == 0) {
        await_turn(node);
        finish(node, post(node, op));
        await_turn(node);
        finish(node, post(node, changed));
        give_turn(1);
        return;
    }
    struct region region = region_open_in(remote, node, op.size, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
    give_turn(0);
    struct entry entry = next_entry(node);
    OK(entry.cq.err);
    CHECK_EQ(entry.cq.data, remote_data(op));
    buffer_check(&region.buffer, payload_seed(op), op.size);
    buffer_fill(&region.buffer, payload_seed(changed));
    give_turn(0);
    await_turn(node);
    region_close(region);
}

SCENARIO(rma_of_every_size, WITH_GPUS, .lossy = true) {
    struct node *node = JOIN(DECLARING_DEVICE_MEMORY);
    for (size_t i = 1; i <= edge_size_count; i++)
        for (size_t pair = 0; pair < COUNT(pairs); pair++) {
            struct op op = {WRITE,      .form = random_below(2) ? PLAIN : MESSAGE,
                            .peer = 1,  .size = size_number(i),
                            .seed = i,  .flags = FI_REMOTE_CQ_DATA,
                            .key = KEY, .memory = pairs[pair].sender};
            write_and_read(node, op, pairs[pair].receiver);
        }
    node_leave(node);
}

// Their frames come in turns, and each peer's read must see its own write.
SCENARIO(many_peers_share_a_region, .ranks = 4, .driver = ANY_DRIVER) {
    enum { ROUNDS = 4, PART = (2 << 20) + 5 };
    struct node *node = JOIN(DECLARING_DEVICE_MEMORY);
    struct region region = {0};
    if (rank == 0)
        region = region_open_in(DEVICE, node, (size_t)ranks * PART, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
    barrier(node);
    for (int round = 0; rank > 0 && round < ROUNDS; round++)
        for (enum verb verb = WRITE; verb <= READ; verb++)
            RUN(node, verb, .size = PART, .key = KEY, .offset = (uint64_t)rank * PART, .tag = rank,
                .seed = round, .memory = rank == 1 ? DEVICE : HOST);
    barrier(node);
    if (rank == 0)
        region_close(region);
    node_leave(node);
}

SCENARIO(atomics_reach_a_region, .ranks = 3, .driver = ANY_DRIVER) {
    enum { ROUNDS = 50 };
    struct node *node = JOIN(.with_caps = FI_HMEM | FI_ATOMIC, .mr_mode = FI_MR_HMEM);
    for (enum memory memory = DEVICE; memory <= MANAGED; memory++) {
        uint64_t counts[3] = {0}, steps[2] = {1, 2}, before[2], least = 0;
        struct region region =
            region_open_in(memory, node, sizeof counts, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
        memory_write(memory, region.bytes, counts, sizeof counts);
        barrier(node);
        for (int round = 0; rank > 0 && round < ROUNDS; round++) {
            struct transfer *add = new_call(), *fetch = new_call();
            OK(fi_atomic(node->ep, steps, 2, NULL, 0, 8, KEY, FI_UINT64, FI_SUM, add));
            OK(fi_fetch_atomic(node->ep, steps, 2, NULL, before, NULL, 0, 8, KEY, FI_UINT64, FI_SUM, fetch));
            finish_call(node, add, FI_ATOMIC | FI_WRITE, 0);
            finish_call(node, fetch, FI_ATOMIC | FI_READ, 0);
            CHECK(before[0] > least && before[1] == 2 * before[0]);
            least = before[0] + 1;
        }
        barrier(node);
        memory_read(memory, counts, region.bytes, sizeof counts);
        CHECK(counts[0] == 0 && counts[2] == 2 * counts[1]);
        CHECK_EQ(counts[1], rank == 0 ? 2 * ROUNDS * (ranks - 1) : 0);
        region_close(region);
    }
    node_leave(node);
}

// cudaMemcpy may return before its bytes have landed. The first message shows rsfab that a pool is in use.
SCENARIO(a_send_follows_a_copy_to_its_buffer, .ranks = 2, .placement = ONE_HOST, .driver = ANY_DRIVER) {
    struct node *node = JOIN(DECLARING_DEVICE_MEMORY);
    for (enum memory memory = MANAGED; memory >= DEVICE; memory--) {
        note("memory %d", memory);
        struct op op = {rank ? RECEIVE : SEND, .peer = 1 - rank, .size = SMALL, .memory = memory};
        finish(node, post(node, op));
        struct transfer *transfer = prepare(op);
        if (rank == 0) {
            static char bytes[SMALL];
            pattern_fill(bytes, SMALL, payload_seed(op), 0);
            buffer_blank(&transfer->buffer);
            OK(cuda()->cuMemcpyHtoD_v2(transfer->buffer.pieces[0].iov_base, bytes, SMALL));
        }
        start(node, transfer);
        finish(node, transfer);
    }
    node_leave(node);
}

// The helper thread has no context of its own, and does all the copying here.
SCENARIO(progress_without_the_application, WITH_GPUS) {
    struct node *node = JOIN(DECLARING_DEVICE_MEMORY, .wait_obj = FI_WAIT_UNSPEC);
    struct op op = {.peer = 1 - rank, .size = HUGE, .key = KEY, .memory = DEVICE};
    if (rank == 0) {
        await_turn(NULL);
        for (op.verb = WRITE; op.verb <= READ; op.verb++)
            finish(node, post(node, op));
        op.verb = SEND;
        op.flags = FI_DELIVERY_COMPLETE;
        finish(node, post(node, op));
        give_turn(1);
    } else {
        struct region region = region_open_in(DEVICE, node, HUGE, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
        op.verb = RECEIVE;
        struct transfer *receive = post(node, op);
        give_turn(0);
        await_turn(NULL);
        finish(node, receive);
        region_close(region);
    }
    node_leave(node);
}
