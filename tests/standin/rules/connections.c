// What RC moves, what it refuses, and how it retries.
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "rig.h"

RULE(reads_and_writes_move_every_byte) {
    OPEN_RC();
    for (size_t i = 0; i < BUFFER_SIZE; i++)
        a.bytes[i] = i % 251;
    OK(run(&a, request(&a, IBV_WR_RDMA_WRITE, BUFFER_SIZE - 1)));
    CHECK(memcmp(a.bytes, b.bytes, BUFFER_SIZE - 1) == 0 && b.bytes[BUFFER_SIZE - 1] == 0);
    memset(a.bytes, 0, BUFFER_SIZE);
    OK(run(&a, request(&a, IBV_WR_RDMA_READ, BUFFER_SIZE)));
    CHECK(memcmp(a.bytes, b.bytes, BUFFER_SIZE) == 0 && a.bytes[BUFFER_SIZE - 2] != 0);
}

static void check_refusal(struct ibv_send_wr *wr, const char *complaint) {
    memset(a.bytes, 'a', 16);
    CHECK_EQ(run(&a, wr), IBV_WC_REM_ACCESS_ERR);
    CHECK(complaint ? has_complained(complaint) : !standin_take_complaint());
    CHECK_EQ(await_event(&b), IBV_EVENT_QP_ACCESS_ERR);
    CHECK(state_of(&a) == IBV_QPS_ERR && state_of(&b) == IBV_QPS_ERR && is_all(b.bytes, BUFFER_SIZE, 0));
    OPEN_RC();
}

RULE(a_remote_key_is_checked) {
    OPEN_RC();
    a.remote_address += BUFFER_SIZE - 7;
    check_refusal(request(&a, IBV_WR_RDMA_WRITE, 8), "does not cover");
    a.remote_address--;
    check_refusal(request(&a, IBV_WR_RDMA_READ, 8), "does not cover");
    a.remote_key = b.mr->lkey;
    check_refusal(request(&a, IBV_WR_RDMA_WRITE, 8), "never given out");
    a.remote_key = ibv_reg_mr(b.pd, b.bytes, 8, IBV_ACCESS_REMOTE_READ)->rkey;
    check_refusal(request(&a, IBV_WR_RDMA_WRITE, 8), "does not allow");
    a.remote_key = ibv_reg_mr(ibv_alloc_pd(b.context), b.bytes, 8, FULL_ACCESS)->rkey;
    check_refusal(request(&a, IBV_WR_RDMA_WRITE, 8), "another protection domain");
    OK(ibv_dereg_mr(b.mr));
    check_refusal(request(&a, IBV_WR_RDMA_WRITE, 8), NULL);
}

RULE(a_local_key_is_checked) {
    OPEN_RC();
    CHECK_EQ(run(&a, request(&a, IBV_WR_SEND, BUFFER_SIZE + 1)), IBV_WC_LOC_PROT_ERR);
    COMPLAINED("does not cover");
    OPEN_RC();
    a.mr = ibv_reg_mr(a.pd, a.bytes, 8, 0);
    OK(run(&a, request(&a, IBV_WR_RDMA_WRITE, 8)));
    CHECK_EQ(run(&a, request(&a, IBV_WR_RDMA_READ, 8)), IBV_WC_LOC_PROT_ERR);
    COMPLAINED("does not allow");
}

RULE(a_send_waits_for_a_receive_as_long_as_it_is_told) {
    // The code 20 stands for 10.24 ms.
    OPEN_RC(.has_srq = true, .rnr_retry = 2, .rnr_timer = 20);
    double start = now();
    CHECK_EQ(run(&a, request(&a, IBV_WR_SEND, 8)), IBV_WC_RNR_RETRY_EXC_ERR);
    CHECK(now() - start > 0.02 && standin_counts(0, 0).rnr_naks == 3);
    OPEN_RC(.has_srq = true, .rnr_retry = 7);
    OK(post(&a, request(&a, IBV_WR_SEND, 8)));
    while (standin_counts(0, 0).rnr_naks < 20)
        CHECK(has_no_completion(&a));
    OK(post_receive(&b, 8));
    OK(await_completion(&a).status);
    CHECK_EQ(await_completion(&b).qp_num, b.qp->qp_num);
}

RULE(a_message_must_fit_its_receive) {
    OPEN_RC(.has_srq = true);
    OK(post_receive(&b, 7) | post_receive(&b, 8));
    CHECK_EQ(run(&a, request(&a, IBV_WR_SEND, 8)), IBV_WC_REM_INV_REQ_ERR);
    COMPLAINED("too short");
    CHECK_EQ(await_completion(&b).status, IBV_WC_LOC_LEN_ERR);
    CHECK_EQ(await_event(&b), IBV_EVENT_QP_LAST_WQE_REACHED);
    CHECK(has_no_completion(&b));
}

RULE(a_blackout_is_outlasted_or_not) {
    // The timeout 12 stands for 16.8 ms.
    OPEN_RC(.timeout = 12, .retry_count = 2);
    standin_set(DEVICE(1), STANDIN_BLACKOUT, true);
    double start = now();
    CHECK_EQ(run(&a, request(&a, IBV_WR_RDMA_WRITE, 8)), IBV_WC_RETRY_EXC_ERR);
    CHECK(now() - start > 0.05 && standin_counts(0, 0).timeouts == 3);
    OPEN_RC(.timeout = 17, .retry_count = 7);
    OK(post(&a, request(&a, IBV_WR_RDMA_WRITE, 8)));
    CHECK(has_no_completion(&a));
    standin_set(DEVICE(1), STANDIN_BLACKOUT, false);
    OK(await_completion(&a).status);
}

RULE(a_write_can_take_effect_and_still_fail) {
    OPEN_RC();
    standin_set(DEVICE(0), STANDIN_ACKS_LOST, true);
    a.bytes[0] = 'a';
    CHECK_EQ(run(&a, request(&a, IBV_WR_RDMA_WRITE, 8)), IBV_WC_RETRY_EXC_ERR);
    CHECK_EQ(b.bytes[0], 'a');
}

RULE(a_repeated_send_arrives_once) {
    OPEN_RC(.timeout = 17, .retry_count = 7);
    OK(post_receive(&b, 8) | post_receive(&b, 8));
    standin_set(DEVICE(0), STANDIN_ACKS_LOST, true);
    OK(post(&a, request(&a, IBV_WR_SEND, 8)));
    OK(await_completion(&b).status);
    CHECK(has_no_completion(&a));
    standin_set(DEVICE(0), STANDIN_ACKS_LOST, false);
    OK(await_completion(&a).status);
    CHECK(has_no_completion(&b));
}

RULE(ignored_work_never_runs) {
    OPEN_RC();
    a.bytes[0] = 'a';
    standin_set(DEVICE(0), STANDIN_RC_IGNORED, true);
    OK(post(&a, request(&a, IBV_WR_RDMA_WRITE, 8)));
    standin_set(DEVICE(0), STANDIN_RC_IGNORED, false);
    OK(post(&a, request(&a, IBV_WR_RDMA_WRITE, 8)));
    usleep(20000);
    CHECK(has_no_completion(&a) && b.bytes[0] == 0);
}

enum { LONG = 64 << 20 };

// Returns as soon as the first byte has arrived.
static void start_long_write(void) {
    OPEN_RC();
    a.bytes = memset(malloc(LONG), 'a', LONG);
    volatile unsigned char *target = b.bytes = calloc(1, LONG);
    CHECK((a.mr = ibv_reg_mr(a.pd, a.bytes, LONG, 0)) &&
          (b.mr = ibv_reg_mr(b.pd, b.bytes, LONG, FULL_ACCESS)));
    a.remote_key = b.mr->rkey;
    a.remote_address = (uintptr_t)b.bytes;
    OK(post(&a, request(&a, IBV_WR_RDMA_WRITE, LONG)));
    while (target[0] == 0)
        usleep(10);
}

RULE(no_byte_moves_after_a_withdrawal) {
    for (int way = 0; way < 3; way++) {
        start_long_write();
        OK(way == 0 ? ibv_dereg_mr(b.mr) : ibv_destroy_qp(way == 1 ? a.qp : b.qp));
        memset(b.bytes, 0, LONG);
        let_fabric_run();
        CHECK(is_all(b.bytes, LONG, 0));
    }
}

// The stand-in's objects are in shared memory, so the parent can read the child's numbers from its `end`.
static pid_t connect_to_child(void) {
    a = open_end(0, (struct options){.type = IBV_QPT_RC});
    int ready[2], held[2];
    OK(pipe(ready) | pipe(held));
    pid_t child = fork();
    if (child == 0) {
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
        b = open_end(1, a.options);
        connect_to(&b, &a);
        CHECK_EQ(write(ready[1], &b, sizeof b), sizeof b);
        // The grandchild keeps the device's descriptors open until the test ends.
        if (fork() == 0)
            _exit(close(held[1]) | (int)read(held[0], &b, 1));
        // Wherever a signal finds it, it is inside the library.
        for (;;)
            OK(ibv_dereg_mr(ibv_reg_mr(b.pd, b.bytes, 8, 0)) | ibv_poll_cq(b.cq, 1, &(struct ibv_wc){0}));
    }
    CHECK_EQ(read(ready[0], &b, sizeof b), sizeof b);
    connect_to(&a, &b);
    return child;
}

RULE(a_stopped_target_is_served_and_a_dead_one_is_not) {
    pid_t child = connect_to_child();
    for (int round = 1; round < 50; round++) {
        OK(kill(child, SIGSTOP));
        CHECK_EQ(waitpid(child, NULL, WUNTRACED), child);
        memset(a.bytes, round, 100);
        OK(run(&a, request(&a, IBV_WR_RDMA_WRITE, 100)));
        memset(a.bytes, 0, 100);
        OK(run(&a, request(&a, IBV_WR_RDMA_READ, 100)));
        CHECK(is_all(a.bytes, 100, round));
        OK(kill(child, SIGCONT));
        usleep(round * 10);
    }
    OK(kill(child, SIGKILL));
    CHECK_EQ(waitpid(child, NULL, 0), child);
    CHECK_EQ(run(&a, request(&a, IBV_WR_RDMA_WRITE, 8)), IBV_WC_RETRY_EXC_ERR);
    CHECK_EQ(standin_counts(0, 1).live_rc_qps, 0);
}
