// Modelled times. These tests run under --modelled. A loaded machine only adds time, so they check lower
// bounds.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "rig.h"

RULE(the_link_takes_its_time_and_rdma_moves_nothing) {
    standin_set_adapters(0, (struct standin_adapter[]){{.gigabits = 1}, {.gigabits = 1}}, 2);
    OPEN_RC();
    a.bytes[0] = 'a';
    double start = now();
    OK(post(&a, request(&a, IBV_WR_RDMA_WRITE, BUFFER_SIZE)));
    // The data of this read flows the same way as that of the write.
    OK(run(&b, request(&b, IBV_WR_RDMA_READ, BUFFER_SIZE)));
    CHECK(now() - start > 2 * (1024 + 26) * 1024 * 8e-9);
    CHECK(await_completion(&a).status == IBV_WC_SUCCESS && b.bytes[0] == 0);
}

RULE(a_registration_takes_its_time) {
    OPEN_RC();
    double start = now();
    for (int i = 0; i < 100; i++)
        OK(ibv_dereg_mr(ibv_reg_mr(a.pd, a.bytes, BUFFER_SIZE, 0)));
    CHECK(now() - start > 100 * 1.5 * (16e-6 + 0.06e-9 * BUFFER_SIZE) * 0.999);
}

// This goes round each inbox several times.
static void send_many(uint32_t header) {
    for (int round = 1; round < 1000; round++) {
        uint32_t length = 1 + round * 37 % 4096;
        memset(a.bytes, round, length);
        OK(post_receive(&b, 5000) | post(&a, request(&a, IBV_WR_SEND, length)));
        CHECK(await_completion(&b).byte_len == header + length && is_all(b.bytes + header, length, round));
        OK(await_completion(&a).status);
    }
}

RULE(sends_carry_their_bytes) {
    OPEN_UD();
    send_many(GRH);
    OPEN_RC(.has_srq = true);
    send_many(0);
}

RULE(an_arrival_wakes_a_sleeper) {
    OPEN_UD();
    OK(post_receive(&b, 100) | ibv_req_notify_cq(b.cq, false) | post(&a, request(&a, IBV_WR_SEND, 8)));
    CHECK(is_readable(b.channel->fd, 30000));
    OK(await_completion(&b).status);
}

// Some machines need a system call to read the clock.
static void allow_only_the_clock_and_exit(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clock_gettime, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(steps), steps}));
}

RULE(the_data_path_makes_no_system_call) {
    OPEN_RC(.has_srq = true);
    allow_only_the_clock_and_exit();
    OK(post_receive(&b, 100) | post(&a, request(&a, IBV_WR_SEND, 100)));
    OK(post(&a, request(&a, IBV_WR_RDMA_READ, BUFFER_SIZE)));
    struct ibv_wc wc;
    for (int count = 0; count < 3;)
        count += ibv_poll_cq(a.cq, 1, &wc) + ibv_poll_cq(b.cq, 1, &wc);
    _exit(wc.status);
}
