// When FI_HMEM is offered, what is refused, and what rsfab leaves to the application.
#include "../harness/scenario.h"

#include <rdma/fi_collective.h>
#include <sched.h>

#define ALONE .ranks = 1, .path = "none"

// Debian's headers lack it.
enum { OPT_CUDA_API_PERMITTED = 10, KEY = 1 };

static bool is_driver_loaded(void) {
    return count_lines("/proc/self/maps", "cuda-standin") > 0;
}

static int ask(struct fi_info *hints, struct fi_info **info) {
    return fi_getinfo(API_VERSION, NULL, NULL, 0, hints, info);
}

static void check_not_offered(const char *reason) {
    struct fi_info *info;
    OK(setenv("FI_LOG_LEVEL", "warn", true));
    capture_stderr();
    int result = ask(hints_for((struct options){DECLARING_DEVICE_MEMORY}), &info);
    OK(ask(NULL, &info));
    check_contains(captured_stderr(), reason);
    CHECK_EQ(result, -FI_ENODATA);
    CHECK(!(info->caps & FI_HMEM));
}

#define WITHOUT_AN_OFFER ALONE, .driver = STANDIN_DRIVER, .may_warn = "^libfabric:"

SCENARIO(not_offered_without_a_gpu, WITHOUT_AN_OFFER, .setting = "RSFAB_STANDIN_CUDA=no-gpu") {
    // A host that has a GPU of its own is taken at its word.
    enter_namespaces(CLONE_NEWNS);
    cover_with_tmpfs("/dev");
    check_not_offered("asked FI_HMEM, but cuInit failed with CUDA_ERROR_NO_DEVICE");
}

SCENARIO(not_offered_with_an_old_driver, WITHOUT_AN_OFFER, .setting = "RSFAB_STANDIN_CUDA=old") {
    check_not_offered("the CUDA driver is for CUDA 11.8, and rsfab needs 12.1 or newer");
}

SCENARIO(not_offered_by_default, WITHOUT_AN_OFFER) {
    OK(unsetenv("FI_RSFAB_CUDA"));
    check_not_offered("asked FI_HMEM, but that is offered only with FI_RSFAB_CUDA=1");
    CHECK(!is_driver_loaded());
}

SCENARIO(not_offered_without_a_driver, ALONE, .setting = "FI_RSFAB_CUDA=always", .may_warn = "^libfabric:") {
    if (dlopen("libcuda.so.1", RTLD_LAZY))
        return;
    check_not_offered("asked FI_HMEM, but the CUDA driver, libcuda.so.1, cannot be loaded");
    CHECK_EQ(
        fi_setopt(&OPEN()->ep->fid, FI_OPT_ENDPOINT, OPT_CUDA_API_PERMITTED, &(bool){false}, sizeof(bool)),
        -FI_EINVAL);
}

SCENARIO(the_driver_is_loaded_only_for_a_caller_that_asks, .ranks = 2, .placement = ONE_HOST,
         .driver = STANDIN_DRIVER) {
    struct fi_info *info;
    OK(ask(NULL, &info));
    CHECK(!(info->caps & FI_HMEM));
    meet_and_converse((struct options){.mr_mode = FI_MR_HMEM});
    CHECK(!is_driver_loaded());

    OK(ask(hints_for((struct options){DETECTING_DEVICE_MEMORY}), &info));
    CHECK(is_driver_loaded());
    CHECK(info->caps & info->tx_attr->caps & info->rx_attr->caps & FI_HMEM);
    CHECK_EQ(info->domain_attr->mr_mode, 0);
    OK(ask(hints_for((struct options){DECLARING_DEVICE_MEMORY}), &info));
    CHECK_EQ(info->domain_attr->mr_mode, FI_MR_HMEM);
    OK(ask(hints_for((struct options){.mr_mode = FI_MR_HMEM}), &info));
    CHECK(!(info->caps & FI_HMEM) && info->domain_attr->mr_mode == 0);
    // MPICH takes its capabilities from this answer.
    OK(ask(NULL, &info));
    CHECK(info->caps & FI_HMEM && info->caps & FI_TAGGED);
}

SCENARIO(short_host_messages_ask_nothing_of_the_driver, .ranks = 2, .placement = ONE_HOST,
         .driver = STANDIN_DRIVER) {
    cuda();
    for (int has_asked = 0; has_asked < 2; has_asked++) {
        struct node *node =
            node_join(has_asked ? (struct options){DECLARING_DEVICE_MEMORY} : (struct options){0});
        for (enum form form = PLAIN; form <= INJECT; form++) {
            struct op send = {.peer = 1, .size = SMALL, .form = form},
                      receive = {.size = SMALL, .form = form % INJECT};
            exchange(node, send, receive, form % 2);
        }
        node_leave(node);
    }
    CHECK_EQ(cuda()->standin_count("cuPointerGetAttributes") + cuda()->standin_count("cuCtxPushCurrent_v2"),
             0);
}

static void check_refused(ssize_t result, int error, const char *reason) {
    check_contains(captured_stderr(), reason);
    CHECK_EQ(result, -error);
}

#define REFUSED(call, error, reason) (capture_stderr(), check_refused(call, error, reason))

static void check_undeclared_is_refused(struct options options, const char *remedy) {
    cuda();
    struct node *node = node_join(options);
    for (enum verb verb = SEND; verb <= READ; verb++)
        for (enum form form = PLAIN; form < INJECT; form++) {
            note("verb %d, form %d", verb, form);
            struct transfer *transfer =
                prepare((struct op){verb, form, .size = MEDIUM, .memory = DEVICE, .is_undeclared = true});
            REFUSED(submit(node, transfer), FI_EINVAL, "is CUDA device memory that was not declared");
            release(transfer);
        }
    struct buffer buffer = buffer_new_in(DEVICE, TINY, 1);
    struct fid_mr *mr;
    REFUSED(fi_mr_regv(node->domain, buffer.pieces, 1, FI_REMOTE_WRITE, 0, KEY, 0, &mr, NULL), FI_EINVAL,
            remedy);
    // The processor can reach managed memory, so that needs no declaring.
    struct op managed = {.size = LARGE, .memory = MANAGED, .is_undeclared = true};
    exchange(node, managed, managed, POSTED_FIRST);
    node_close(node);
}

SCENARIO(a_device_pointer_without_hmem_is_refused, .ranks = 1, .path = "self", .driver = ANY_DRIVER) {
    OK(unsetenv("FI_RSFAB_CUDA"));
    check_undeclared_is_refused((struct options){0},
                                "ask for FI_HMEM under FI_RSFAB_CUDA=1, or set FI_RSFAB_CUDA=always");
}

SCENARIO(a_device_pointer_without_its_descriptor_is_refused, .ranks = 1, .path = "self",
         .driver = ANY_DRIVER) {
    check_undeclared_is_refused((struct options){DECLARING_DEVICE_MEMORY},
                                "register it with iface FI_HMEM_CUDA");
}

// Open MPI passes this flag, and takes any refusal for a reason to try again.
SCENARIO(a_device_region_without_hmem_is_refused_with_one_warning, ALONE, .driver = ANY_DRIVER) {
    const uint64_t device_only = 1ULL << 46;
    struct fi_mr_attr attr = {.mr_iov = &(struct iovec){memory_new(DEVICE, SMALL), SMALL},
                              .iov_count = 1,
                              .access = FI_WRITE,
                              .iface = FI_HMEM_CUDA};
    struct node *node = OPEN();
    struct fid_mr *mr;
    REFUSED(fi_mr_regattr(node->domain, &attr, device_only, &mr), FI_ENOSYS, "set FI_RSFAB_CUDA=1");
    CHECK_EQ(fi_mr_regattr(node->domain, &attr, device_only, &mr), -FI_ENOSYS);
    node_close(node);
}

static void check_atomics(int mr_mode) {
    const char *reason = "is CUDA device memory, on which rsfab offers no atomics";
    struct node *node = JOIN(.with_caps = FI_HMEM | FI_ATOMIC, .mr_mode = mr_mode);
    struct region on_gpu = region_open_in(DEVICE, node, 64, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
    uint64_t target = 40, one = 1, before = 0;
    struct fid_mr *on_host;
    OK(fi_mr_reg(node->domain, &target, sizeof target, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, KEY + 1, 0,
                 &on_host, NULL));
    void *bytes = on_gpu.bytes, *desc = fi_mr_desc(on_gpu.mr);
    struct fi_ioc piece = {bytes, 1};
    // Once there is a session, these would otherwise take the fast path.
    struct transfer *call = new_call();
    OK(fi_fetch_atomic(node->ep, &one, 1, NULL, &before, NULL, 0, 0, KEY + 1, FI_UINT64, FI_SUM, call));
    finish_call(node, call, FI_ATOMIC | FI_READ, 0);
    REFUSED(fi_atomic(node->ep, bytes, 1, desc, 0, 0, KEY + 1, FI_UINT64, FI_SUM, NULL), FI_EOPNOTSUPP,
            reason);
    REFUSED(fi_atomicv(node->ep, &piece, &desc, 1, 0, 0, KEY + 1, FI_UINT64, FI_SUM, NULL), FI_EOPNOTSUPP,
            reason);
    REFUSED(fi_fetch_atomic(node->ep, &one, 1, NULL, bytes, desc, 0, 0, KEY + 1, FI_UINT64, FI_SUM, NULL),
            FI_EOPNOTSUPP, reason);
    REFUSED(fi_compare_atomic(node->ep, &one, 1, NULL, bytes, desc, &before, NULL, 0, 0, KEY + 1, FI_UINT64,
                              FI_CSWAP, NULL),
            FI_EOPNOTSUPP, reason);
    CHECK(before == 40 && target == 41);
    buffer_check(&on_gpu.buffer, 0, 0);
    OK(fi_close(&on_host->fid));
    region_close(on_gpu);
    node_close(node);
}

SCENARIO(atomics_refuse_operands_and_results_in_device_memory, .ranks = 1, .path = "self",
         .driver = ANY_DRIVER) {
    check_atomics(FI_MR_HMEM);
    check_atomics(0);
}

SCENARIO(collectives_refuse_device_memory, ALONE, .driver = ANY_DRIVER) {
    struct node *node = JOIN(.with_caps = FI_HMEM | FI_COLLECTIVE, .events = true);
    struct fid_av_set *set;
    struct fid_mc *group;
    fi_addr_t parent;
    OK(fi_av_set(node->av, &(struct fi_av_set_attr){.count = 1, .stride = 1}, &set, NULL));
    OK(fi_av_set_addr(set, &parent));
    OK(fi_join_collective(node->ep, parent, set, 0, &group, NULL));
    next_event(node, FI_JOIN_COMPLETE);
    uint64_t sum;
    void *terms = memory_new(DEVICE, sizeof sum);
    REFUSED(fi_allreduce(node->ep, terms, 1, NULL, &sum, NULL, fi_mc_addr(group), FI_UINT64, FI_SUM, 0, NULL),
            FI_EOPNOTSUPP, "on which rsfab offers no collectives");
    OK(fi_close(&group->fid));
    OK(fi_close(&set->fid));
    node_close(node);
}

static int permit_cuda(struct node *node, bool is_permitted) {
    return fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, OPT_CUDA_API_PERMITTED, &is_permitted,
                     sizeof is_permitted);
}

static int set_peer_to_peer(struct node *node, int mode) {
    return fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &mode, sizeof mode);
}

SCENARIO(options_are_honoured_or_refused, .ranks = 1, .path = "self", .driver = STANDIN_DRIVER) {
    struct node *node = OPEN(DECLARING_DEVICE_MEMORY);
    OK(permit_cuda(node, true));
    CHECK_EQ(permit_cuda(node, false), -FI_EOPNOTSUPP);
    OK(set_peer_to_peer(node, FI_HMEM_P2P_PREFERRED));
    CHECK_EQ(set_peer_to_peer(node, FI_HMEM_P2P_REQUIRED), -FI_EOPNOTSUPP);
    CHECK_EQ(set_peer_to_peer(node, FI_HMEM_P2P_DISABLED), -FI_EOPNOTSUPP);
    node_close(node);

    node = JOIN();
    OK(permit_cuda(node, false));
    converse(node, 0);
    region_close(region_open(node, LARGE, FI_REMOTE_READ, KEY));
    CHECK_EQ(cuda()->standin_count("cuPointerGetAttributes"), 0);
    node_close(node);
}

// MPICH does this. The first region keeps the key, and any other key is still refused.
SCENARIO(key_0_may_repeat_on_device_memory, .ranks = 1, .path = "self", .driver = ANY_DRIVER) {
    struct node *node = JOIN(DECLARING_DEVICE_MEMORY);
    struct region regions[3];
    for (size_t i = 0; i < COUNT(regions); i++)
        regions[i] = region_open_in(DEVICE, node, SMALL, FI_REMOTE_WRITE, i / 2);
    CHECK(fi_mr_key(regions[0].mr) == 0 && fi_mr_key(regions[1].mr) == FI_KEY_NOTAVAIL &&
          fi_mr_desc(regions[1].mr));
    struct fid_mr *mr;
    CHECK_EQ(register_on_gpu(node, regions[0].buffer.pieces[0], FI_REMOTE_WRITE, 1, &mr), -FI_ENOKEY);
    region_close(regions[1]);
    RUN(node, WRITE, .size = SMALL);
    buffer_check(&regions[0].buffer, payload_seed((struct op){0}), SMALL);
    region_close(regions[0]);
    region_close(regions[2]);
    node_close(node);
}

// Moves buffers that have been made beforehand, while `current` is the thread's context.
static void move_under(struct node *node, struct cuda_context *current, struct cuda_stream *captured) {
    struct transfer *transfers[PROTOCOLS];
    for (size_t i = 0; i < PROTOCOLS; i++)
        transfers[i] = prepare((struct op){rank ? RECEIVE : SEND, .peer = 1 - rank, .size = protocol_sizes[i],
                                           .tag = i, .memory = DEVICE});
    OK(cuda()->cuCtxSetCurrent(current));
    if (captured)
        OK(cuda()->cuStreamBeginCapture_v2(captured, CUDA_CAPTURE_GLOBALLY));
    for (size_t i = 0; i < PROTOCOLS; i++) {
        start(node, transfers[i]);
        OK(await(node, transfers[i])->cq.err);
        struct cuda_context *found;
        OK(cuda()->cuCtxGetCurrent(&found));
        CHECK(found == current);
    }
    void *graph;
    if (captured)
        OK(cuda()->cuStreamEndCapture(captured, &graph));
    use_own_gpu();
    for (size_t i = 0; i < PROTOCOLS; i++)
        finish(node, transfers[i]);
}

SCENARIO(the_applications_context_and_capture_are_left_alone, .ranks = 2, .driver = ANY_DRIVER) {
    struct node *node = JOIN(DECLARING_DEVICE_MEMORY);
    struct cuda_context *primary, *other;
    struct cuda_stream *stream;
    OK(cuda()->cuCtxGetCurrent(&primary));
    OK(cuda()->cuStreamCreateWithPriority(&stream, CUDA_NON_BLOCKING_STREAM, 0));
    move_under(node, primary, stream);
    move_under(node, NULL, NULL);
    OK(cuda()->cuCtxCreate_v2(&other, 0, own_gpu()));
    use_own_gpu();
    move_under(node, other, NULL);

    // Memory of a context of the application's own is copied there. Nothing uses it once it has been
    // destroyed.
    OK(cuda()->cuCtxSetCurrent(other));
    for (size_t i = 0; i < PROTOCOLS; i++)
        RUN(node, rank ? RECEIVE : SEND, .peer = 1 - rank, .size = protocol_sizes[i], .memory = DEVICE);
    barrier(node);
    OK(cuda()->cuCtxDestroy_v2(other));
    progress_for(node, 1.2);
    node_leave(node);
}
