// Protection domains and memory regions. No page is really pinned, but the kernel's checks are made.
#include <linux/capability.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "library.h"

enum {
    WRITING = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
    KNOWN_ACCESS = WRITING | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING,
};

// As in the kernel, a page counts once for each region that has it.
static atomic_size_t pinned_bytes;
static atomic_bool has_registered, guards_forks;

static void forget_parents_pages(void) {
    pinned_bytes = 0;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_parents_pages);
}

enum ibv_fork_status ibv_is_fork_initialized(void) {
    if (!enter_world() || !world->has_old_kernel)
        return IBV_FORK_UNNEEDED;
    return guards_forks || getenv("RDMAV_FORK_SAFE") ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

int ibv_fork_init(void) {
    if (ibv_is_fork_initialized() != IBV_FORK_DISABLED)
        return 0;
    guards_forks = !has_registered;
    return guards_forks ? 0 : EINVAL;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct context *device = context_of(context);
    REFUSE_DESTROYED(device, NULL);
    if (device->is_dead)
        return failure(EIO);
    struct pd *pd = allocate_shared(sizeof *pd);
    pd->verbs.context = context;
    device->users++;
    return &pd->verbs;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    struct pd *domain = (struct pd *)pd;
    REFUSE_DESTROYED(domain, EINVAL);
    if (domain->users > 0)
        return complain(EBUSY, "ibv_dealloc_pd: %d objects are still in the domain", domain->users);
    domain->is_destroyed = true;
    context_of(pd->context)->users--;
    return 0;
}

static struct iovec pages_of(void *start, size_t length) {
    size_t page = getpagesize(), before = (uintptr_t)start % page;
    return (struct iovec){(char *)start - before, roundup(before + length, page)};
}

static bool may_pin_any_amount(void) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
    return syscall(SYS_capget, &header, sets) == 0 &&
           sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK);
}

static int pin(struct iovec pages, bool for_writing) {
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    if (!may_pin_any_amount())
        getrlimit(RLIMIT_MEMLOCK, &limit);
    if (limit.rlim_cur == 0)
        return EPERM;
    int error = atomic_fetch_add(&pinned_bytes, pages.iov_len) + pages.iov_len > limit.rlim_cur ? ENOMEM : 0;
    // This faults the pages in as pinning does, and fails for the same memory.
    if (!error &&
        madvise(pages.iov_base, pages.iov_len, for_writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ))
        error = EFAULT;
    if (error)
        pinned_bytes -= pages.iov_len;
    return error;
}

static void count_kind(struct standin_registrations *kind, unsigned access) {
    ADD(kind->all, 1);
    ADD(kind->relaxed, (access & IBV_ACCESS_RELAXED_ORDERING) != 0);
}

static void count_registration(const struct context *context, size_t length, unsigned access) {
    struct standin_counts *counts = context->counts;
    ADD(counts->registrations, 1);
    ADD(counts->registered_bytes, length);
    if (access & IBV_ACCESS_REMOTE_READ)
        count_kind(&counts->remote_read, access);
    if (access & IBV_ACCESS_REMOTE_WRITE)
        count_kind(&counts->remote_write, access);
    if (!(access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)))
        count_kind(&counts->local_only, access);
    log_call(context, STANDIN_REGISTER, length);
}

// A dma-buf's pages count against no limit.
static struct ibv_mr *add_region(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access,
                                 bool is_dmabuf) {
    int64_t start = now();
    struct pd *domain = (struct pd *)pd;
    REFUSE_DESTROYED(domain, NULL);
    if (access & ~KNOWN_ACCESS || (access & WRITING && !(access & IBV_ACCESS_LOCAL_WRITE)))
        return failure(complain(EINVAL, "ibv_reg_mr: the access %#x is not allowed", access));
    if (length == 0 || ((uintptr_t)addr ^ iova) % getpagesize() != 0)
        return failure(complain(EINVAL, "ibv_reg_mr: the region is empty, or its iova is out of step"));
    if (context_of(pd->context)->is_dead)
        return failure(EIO);
    has_registered = true;
    int error = is_dmabuf ? 0 : pin(pages_of(addr, length), access & WRITING);
    if (error)
        return failure(error);
    uint32_t number = world->mrs_made++, key = number << KEY_SHIFT;
    if (number >= MAX_MRS)
        give_up("this run has made too many registrations");
    struct mr *mr = &world->mrs[number];
    mr->verbs =
        (struct ibv_mr){pd->context, pd, addr, length, number, key | LOCAL_KEY_TAG, key | REMOTE_KEY_TAG};
    mr->iova = iova;
    mr->bytes = addr;
    mr->is_dmabuf = is_dmabuf;
    mr->access = access;
    domain->users++;
    count_registration(context_of(pd->context), length, access);
    if (world->is_modelled)
        charge_registration(start, length);
    return &mr->verbs;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned int access) {
    return add_region(pd, addr, length, iova, access, false);
}

// The dma-buf is one of the stand-in CUDA driver's: a file, from its position on.
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd,
                                 int access) {
    if (!context_of(pd->context)->adapter->profile.has_dmabuf)
        return failure(EOPNOTSUPP);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): libibverbs keeps the offset in a pointer.
    char *first = (char *)(uintptr_t)offset;
    struct iovec pages = pages_of(first, length);
    off_t start = lseek(fd, 0, SEEK_CUR) + (off_t)(uintptr_t)pages.iov_base;
    char *mapped = mmap(NULL, pages.iov_len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, start);
    if (mapped == MAP_FAILED)
        return failure(complain(EINVAL, "ibv_reg_dmabuf_mr: %d is no dma-buf", fd));
    struct ibv_mr *mr = add_region(pd, mapped + offset % getpagesize(), length, iova, access, true);
    if (mr)
        // As in libibverbs, this is no address at all.
        mr->addr = first;
    else
        munmap(mapped, pages.iov_len);
    return mr;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access) {
    return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, access);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    struct mr *region = (struct mr *)mr;
    REFUSE_DESTROYED(region, EINVAL);
    if (world->is_modelled) {
        charge_deregistration(now(), mr->length);
        region->is_destroyed = true;
    } else if (call_fabric(mr->context, (struct call){REMOVE_MR, .object = region}).error) {
        return EACCES;
    }
    struct iovec pages = pages_of(region->bytes, mr->length);
    if (region->is_dmabuf)
        munmap(pages.iov_base, pages.iov_len);
    else
        pinned_bytes -= pages.iov_len;
    ((struct pd *)mr->pd)->users--;
    ADD(context_of(mr->context)->counts->deregistrations, 1);
    log_call(context_of(mr->context), STANDIN_DEREGISTER, mr->length);
    return 0;
}
