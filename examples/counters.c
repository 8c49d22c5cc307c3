// Sends a message between two endpoints, and asks rsfab which path it took and what that path has carried.
//
//     cc counters.c -o counters -lfabric && FI_PROVIDER=rsfab ./counters

#include <inttypes.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext_rsfab.h>
#include <stdio.h>
#include <stdlib.h>

#define TRY(call) require(#call, (int)(call))

static const char *const path_names[] = {
    [FI_RSFAB_PATH_NONE] = "none",   [FI_RSFAB_PATH_CONNECTING] = "connecting",
    [FI_RSFAB_PATH_SELF] = "self",   [FI_RSFAB_PATH_SHM] = "shm",
    [FI_RSFAB_PATH_UDP] = "udp",     [FI_RSFAB_PATH_VERBS] = "verbs",
    [FI_RSFAB_PATH_ENDED] = "ended",
};

static void require(const char *call, int status) {
    if (status < 0) {
        fprintf(stderr, "%s: %s\n", call, fi_strerror(-status));
        exit(EXIT_FAILURE);
    }
}

static void report(struct fid_ep *ep, fi_addr_t address) {
    struct fi_rsfab_ops_ep *ops = NULL;
    TRY(fi_open_ops(&ep->fid, FI_RSFAB_EP_OPS, 0, (void **)&ops, NULL));

    struct fi_rsfab_peer peer = {.size = sizeof peer};
    TRY(ops->peer(ep, address, &peer));
    // A later rsfab may have more paths.
    printf("path=%s", peer.path < sizeof path_names / sizeof *path_names ? path_names[peer.path] : "new");

    if (peer.path >= FI_RSFAB_PATH_SELF && peer.path <= FI_RSFAB_PATH_VERBS) {
        struct fi_rsfab_counters counters = {.size = sizeof counters};
        TRY(ops->counters(ep, peer.path, &counters));
        printf(" sent_messages=%" PRIu64 " sent_bytes=%" PRIu64, counters.sent_messages, counters.sent_bytes);
    }
    printf("\n");
}

int main(void) {
    struct fi_info *hints = fi_allocinfo(), *info = NULL;
    struct fid_fabric *fabric = NULL;
    struct fid_domain *domain = NULL;
    struct fid_av *av = NULL;
    struct fid_cq *cq = NULL;
    struct fid_ep *eps[2];
    fi_addr_t addresses[2];

    hints->caps = FI_MSG;
    hints->ep_attr->type = FI_EP_RDM;
    TRY(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    TRY(fi_fabric(info->fabric_attr, &fabric, NULL));
    TRY(fi_domain(fabric, info, &domain, NULL));
    TRY(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
    TRY(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &cq, NULL));
    for (int i = 0; i < 2; i++) {
        char name[FI_NAME_MAX];
        TRY(fi_endpoint(domain, info, &eps[i], NULL));
        TRY(fi_ep_bind(eps[i], &av->fid, 0));
        TRY(fi_ep_bind(eps[i], &cq->fid, FI_SEND | FI_RECV));
        TRY(fi_enable(eps[i]));
        TRY(fi_getname(&eps[i]->fid, name, &(size_t){sizeof name}));
        TRY(fi_av_insert(av, name, 1, &addresses[i], 0, NULL));
    }
    report(eps[0], addresses[1]);

    static char sent[1000], received[sizeof sent];
    TRY(fi_recv(eps[1], received, sizeof received, NULL, FI_ADDR_UNSPEC, NULL));
    TRY(fi_send(eps[0], sent, sizeof sent, NULL, addresses[1], NULL));
    for (int completions = 0; completions < 2;) {
        ssize_t count = fi_cq_read(cq, &(struct fi_cq_entry){0}, 1);
        if (count != -FI_EAGAIN) {
            require("fi_cq_read", (int)count);
            completions++;
        }
    }
    report(eps[0], addresses[1]);

    TRY(fi_close(&eps[0]->fid));
    TRY(fi_close(&eps[1]->fid));
    TRY(fi_close(&cq->fid));
    TRY(fi_close(&av->fid));
    TRY(fi_close(&domain->fid));
    TRY(fi_close(&fabric->fid));
    fi_freeinfo(info);
    fi_freeinfo(hints);
    return EXIT_SUCCESS;
}
