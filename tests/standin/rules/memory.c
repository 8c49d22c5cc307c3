// What can be registered.
#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "rig.h"

static int error_of_registering(void *start, size_t length, unsigned access) {
    return ibv_reg_mr(a.pd, start, length, access) ? 0 : errno;
}

RULE(memory_must_be_mapped_for_its_access) {
    OPEN_RC();
    size_t page = getpagesize();
    char *pages = mmap(NULL, 2 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(munmap(pages + page, page));
    OK(error_of_registering(pages, page, IBV_ACCESS_REMOTE_READ));
    CHECK_EQ(error_of_registering(pages, page + 1, IBV_ACCESS_REMOTE_READ), EFAULT);
    CHECK_EQ(error_of_registering(pages, page, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    CHECK_EQ(error_of_registering(a.bytes, page, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    COMPLAINED("is not allowed");
}

RULE(using_a_region_whose_memory_is_gone_is_a_bug) {
    OPEN_RC();
    OK(munmap(b.bytes, BUFFER_SIZE));
    OK(run(&a, request(&a, IBV_WR_RDMA_WRITE, 8)));
    COMPLAINED("has been unmapped");
}

RULE(the_locked_memory_limit_counts_whole_pages_of_each_region) {
    OPEN_RC();
    size_t page = getpagesize(), limit = 2 * (size_t)BUFFER_SIZE + 2 * page;
    OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){limit, limit}));
    OK(ibv_dereg_mr(ibv_reg_mr(a.pd, a.bytes, BUFFER_SIZE, 0)));
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    OK(syscall(SYS_capset, &(struct __user_cap_header_struct){_LINUX_CAPABILITY_VERSION_3, 0}, none));
    struct ibv_mr *across_two_pages = ibv_reg_mr(a.pd, a.bytes + page - 1, 2, 0);
    CHECK_EQ(error_of_registering(a.bytes, 1, 0), ENOMEM);
    OK(ibv_dereg_mr(across_two_pages));
    OK(error_of_registering(a.bytes, 1, 0));
    OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, 0}));
    CHECK_EQ(error_of_registering(a.bytes, 1, 0), EPERM);
}

RULE(an_old_kernel_needs_fork_init) {
    CHECK_EQ(ibv_is_fork_initialized(), IBV_FORK_UNNEEDED);
    standin_pretend_old_kernel();
    CHECK_EQ(ibv_is_fork_initialized(), IBV_FORK_DISABLED);
    OK(ibv_fork_init());
    CHECK_EQ(ibv_is_fork_initialized(), IBV_FORK_ENABLED);
}

RULE(fork_init_must_come_before_any_registration) {
    standin_pretend_old_kernel();
    OPEN_RC();
    CHECK_EQ(ibv_fork_init(), EINVAL);
}
