#include <rdma/ib_user_verbs.h>
#include <sched.h>
#include <sys/syscall.h>

#include "scenario.h"

void use_own_device(void) {
    OK(setenv("FI_RSFAB_PATHS", "verbs,udp", false));
    OK(setenv("FI_RSFAB_DEVICE", rank % 2 ? "rxe1" : "rxe0", false));
}

void use_both_devices(void) {
    OK(setenv("FI_RSFAB_DEVICE", rank % 2 ? "rxe1,rxe3" : "rxe0,rxe2", true));
}

void configure_link(const char *commands) {
    // Otherwise this would be a real machine's network.
    CHECK(access("/run/job/main", F_OK) == 0);
    char script[512];
    snprintf(script, sizeof script, "set -e; touch \"$TMPDIR/link-changed\"; %s", commands);
    if (system(script) != 0)
        fail("this failed: %s", script);
}

void lose_on_link(int percent) {
    char commands[128];
    snprintf(commands, sizeof commands,
             "for i in 0 1; do tc qdisc replace dev veth$i root netem limit 100000 loss %d%%; done", percent);
    configure_link(commands);
}

static atomic_bool ignores_rdma;

void ignore_rdma_requests(bool on) {
    ignores_rdma = on;
}

// Soft-RoCE's doorbell is a write(). The first queue pair to ring is the UD one.
static bool is_rc_doorbell(const void *bytes, size_t length) {
    static _Atomic int64_t ud_handle = -1;
    struct {
        struct ib_uverbs_cmd_hdr header;
        struct ib_uverbs_post_send body;
    } command;
    if (length != sizeof command)
        return false;
    memcpy(&command, bytes, length);
    if (command.header.command != IB_USER_VERBS_CMD_POST_SEND || command.header.in_words * 4U != length)
        return false;
    if (ud_handle < 0)
        ud_handle = command.body.qp_handle;
    return command.body.qp_handle != ud_handle;
}

ssize_t write(int fd, const void *buf, size_t n) {
    return is_rc_doorbell(buf, n) && ignores_rdma ? (ssize_t)n : syscall(SYS_write, fd, buf, n);
}

void hide_devices(void) {
    standin_hide_devices();
    OK(unsetenv("FI_RSFAB_DEVICE"));
    if (access("/dev/infiniband", F_OK) == 0) {
        enter_namespaces(CLONE_NEWNS);
        cover_with_tmpfs("/dev/infiniband");
    }
}
