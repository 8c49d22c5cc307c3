// Reads and writes the memory of other processes.
#include <errno.h>

#include "fabric.h"

static bool copy(const struct qp *qp, const struct memory *memory, void *bytes,
                 typeof(process_vm_readv) move) {
    struct context *context = context_of(qp->verbs.context);
    if (context->is_orphaned || memory->length == 0)
        return !context->is_orphaned;
    struct iovec own = {bytes, memory->length};
    ssize_t moved = move(context->pid, &own, 1, memory->list, memory->count, 0);
    if (moved == (ssize_t)memory->length)
        return true;
    context->is_orphaned = moved < 0 && errno == ESRCH;
    if (moved < 0 && errno != ESRCH && errno != EFAULT)
        give_up("cannot reach the memory of process %d: %m", context->pid);
    // An adapter would go on with the pages that it had pinned.
    return !context->is_orphaned &&
           complain(true, "registered memory at %p has been unmapped or protected", memory->list[0].iov_base);
}

bool copy_from(const struct qp *qp, const struct memory *memory, void *bytes) {
    return copy(qp, memory, bytes, process_vm_readv);
}

bool copy_to(const struct qp *qp, const struct memory *memory, const void *bytes) {
    return copy(qp, memory, (void *)bytes, process_vm_writev);
}

bool copy_payload(const struct qp *qp, const struct request *request, const struct memory *payload,
                  uint64_t offset, uint64_t length, void *bytes) {
    if (request->flags & IBV_SEND_INLINE) {
        memcpy(bytes, request->inline_bytes + offset, length);
        return true;
    }
    struct memory part = part_of(payload, offset, length);
    return copy_from(qp, &part, bytes);
}

struct request *next_request(struct qp *qp) {
    if (qp->state != IBV_QPS_RTS || qp->sends.executed == qp->sends.posted)
        return NULL;
    struct request *request = request_at(qp, qp->sends.executed);
    if (request->due <= now())
        return request;
    wake_by(request->due);
    return NULL;
}
