// A process to be asked. It gets into the state that its argument names, prints "ready PID", and stays there.

#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext_rsfab.h>
#include <rdma/fi_tagged.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../../c/check.h"

enum { SHORT_LEN = 100, LONG_LEN = 300000, ROUNDS = 100, RECEIVES = 5000 };

static struct fid_domain *domain;
static struct fid_cq *cq;
// Each has its index as its address.
static struct fid_ep *eps[2];
static char outgoing[LONG_LEN], incoming[LONG_LEN];

void fail(const char *format, ...) {
    char reason[512];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    (void)fprintf(stderr, "failed: %s\n", reason);
    exit(EXIT_FAILURE);
}

static void open_pair(void) {
    struct fi_info *hints = fi_allocinfo(), *info = NULL;
    struct fid_fabric *fabric = NULL;
    struct fid_av *av = NULL;
    hints->caps = FI_TAGGED | FI_DIRECTED_RECV;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    OK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_domain(fabric, info, &domain, NULL));
    OK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
    OK(fi_cq_open(domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_UNSPEC}, &cq, NULL));
    for (int i = 0; i < 2; i++) {
        char name[FI_NAME_MAX];
        OK(fi_endpoint(domain, info, &eps[i], NULL));
        OK(fi_ep_bind(eps[i], &av->fid, 0));
        OK(fi_ep_bind(eps[i], &cq->fid, FI_SEND | FI_RECV));
        OK(fi_enable(eps[i]));
        OK(fi_getname(&eps[i]->fid, name, &(size_t){sizeof name}));
        CHECK_EQ(fi_av_insert(av, name, 1, NULL, 0, NULL), 1);
    }
    fi_freeinfo(hints);
}

static void complete(int count) {
    while (count > 0) {
        ssize_t read = fi_cq_sread(cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1);
        CHECK(read == 1 || read == -FI_EAGAIN);
        count -= read == 1;
    }
}

static void transfer(size_t len) {
    OK(fi_trecv(eps[1], incoming, len, NULL, 0, 0, 0, NULL));
    OK(fi_tsend(eps[0], outgoing, len, NULL, 1, 0, NULL));
    complete(2);
}

static void stay(int unused) {
    (void)unused;
    dprintf(STDOUT_FILENO, "ready %d\n", getpid());
    for (;;)
        pause();
}

static void get_stuck(void) {
    for (int round = 0; round < ROUNDS; round++)
        transfer(SHORT_LEN);
    // Long sends that have come and gone leave their places to be taken in another order.
    for (int i = 0; i < 3; i++)
        OK(fi_tsend(eps[0], outgoing, LONG_LEN, NULL, 1, 0, NULL));
    for (int i = 0; i < 3; i++)
        OK(fi_trecv(eps[1], incoming, LONG_LEN, NULL, 0, 0, 0, NULL));
    complete(6);
    for (int i = 0; i < RECEIVES; i++)
        OK(fi_trecv(eps[1], incoming, SHORT_LEN, NULL, 0, 0x10000 + i, 0xf00000, NULL));
    for (int i = 0; i < 30; i++)
        OK(fi_tsend(eps[0], outgoing, SHORT_LEN, NULL, 1, 0x200 + i, NULL));
    for (int i = 0; i < 5; i++)
        OK(fi_tsend(eps[0], outgoing, LONG_LEN, NULL, 1, 0x300 + i, NULL));
    complete(30);
}

// The handler runs inside the send, which has the domain's lock.
static void keep_the_lock(void) {
    transfer(SHORT_LEN);
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = stay}, NULL);
    OK(fi_tinject(eps[0], mmap(NULL, SHORT_LEN, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), SHORT_LEN, 1,
                  0));
    exit(EXIT_FAILURE);
}

static void check_the_extension(void) {
    struct fi_rsfab_ops_ep *ops = NULL;
    CHECK(fi_open_ops(&eps[0]->fid, "another", 0, (void **)&ops, NULL) == -FI_ENOSYS);
    CHECK(fi_open_ops(&domain->fid, FI_RSFAB_EP_OPS, 0, (void **)&ops, NULL) == -FI_ENOSYS);
    CHECK(fi_open_ops(&eps[0]->fid, FI_RSFAB_EP_OPS, 1, (void **)&ops, NULL) == -FI_EBADFLAGS);
    OK(fi_open_ops(&eps[0]->fid, FI_RSFAB_EP_OPS, 0, (void **)&ops, NULL));
    CHECK(ops->size == sizeof *ops && ops->version == FI_RSFAB_EXT_VERSION);
    transfer(SHORT_LEN);

    struct fi_rsfab_counters older = {.size = offsetof(struct fi_rsfab_counters, sent_bytes),
                                      .sent_bytes = 7};
    OK(ops->counters(eps[0], FI_RSFAB_PATH_SHM, &older));
    CHECK(older.sent_messages == 1 && older.sent_bytes == 7);
    struct {
        struct fi_rsfab_peer peer;
        uint64_t addition;
    } newer = {.peer.size = sizeof newer, .addition = 7};
    OK(ops->peer(eps[1], 0, &newer.peer));
    struct fi_rsfab_peer peer = newer.peer;
    char host[sizeof peer.host];
    OK(gethostname(host, sizeof host));
    CHECK(peer.size == sizeof peer && newer.addition == 7);
    CHECK(peer.received_bytes == SHORT_LEN && peer.pid == (uint32_t)getpid() && !strcmp(peer.host, host));

    CHECK(ops->peer(eps[0], 1, &(struct fi_rsfab_peer){0}) == -FI_ETOOSMALL);
    CHECK(ops->peer(eps[0], 1, NULL) == -FI_EINVAL);
    CHECK(ops->peer(eps[0], 2, &peer) == -FI_EINVAL);
    CHECK(ops->peer((struct fid_ep *)cq, 1, &peer) == -FI_EINVAL);
    CHECK(ops->counters(eps[0], FI_RSFAB_PATH_NONE, &older) == -FI_EINVAL);

    OK(fi_close(&eps[1]->fid));
    while (peer.path != FI_RSFAB_PATH_ENDED) {
        usleep(1000);
        OK(ops->peer(eps[0], 1, &peer));
    }
    exit(EXIT_SUCCESS);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    open_pair();
    if (!strcmp(argv[1], "stuck"))
        get_stuck();
    else if (!strcmp(argv[1], "busy"))
        keep_the_lock();
    else if (!strcmp(argv[1], "extension"))
        check_the_extension();
    else if (!strcmp(argv[1], "forked") && fork() == 0)
        open_pair();
    stay(0);
}
