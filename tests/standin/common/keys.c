#include "keys.h"

#include <sys/param.h>

static struct mr *mr_with(uint32_t key, uint32_t tag) {
    struct mr *mr = &world->mrs[(key >> KEY_SHIFT) % MAX_MRS];
    return mr->verbs.pd && key == (tag == LOCAL_KEY_TAG ? mr->verbs.lkey : mr->verbs.rkey) ? mr : NULL;
}

// Returns what is wrong, or else adds the piece to `found`.
static const char *add_piece(const struct mr *mr, const struct ibv_pd *pd, struct ibv_sge piece,
                             unsigned access, struct memory *found) {
    if (!mr)
        return "was never given out";
    if (mr->is_destroyed)
        return "has been deregistered";
    if (mr->verbs.pd != pd)
        return "belongs to another protection domain";
    uint64_t offset = piece.addr - mr->iova;
    if (offset > mr->verbs.length || piece.length > mr->verbs.length - offset)
        return "does not cover the bytes";
    if (access & ~mr->access)
        return "does not allow the access";
    found->list[found->count++] = (struct iovec){mr->bytes + offset, piece.length};
    found->length += piece.length;
    return NULL;
}

bool find_local(const struct ibv_pd *pd, const struct pieces *pieces, unsigned access, struct memory *found) {
    *found = (struct memory){0};
    for (int index = 0; index < pieces->count; index++) {
        struct ibv_sge piece = pieces->list[index];
        const char *fault = add_piece(mr_with(piece.lkey, LOCAL_KEY_TAG), pd, piece, access, found);
        if (fault)
            return complain(false, "lkey %#x %s", piece.lkey, fault);
    }
    return true;
}

bool find_payload(const struct qp *qp, const struct request *request, struct memory *found) {
    unsigned access = request->opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_LOCAL_WRITE : 0;
    return find_local(qp->verbs.pd, &request->pieces, access, found);
}

bool find_remote(const struct qp *responder, const struct request *request, struct memory *found) {
    unsigned access = request->opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    *found = (struct memory){0};
    if (!(responder->attributes.qp_access_flags & access))
        return complain(false, "the peer's queue pair does not allow the access");
    if (request->length == 0)
        return true;
    const struct mr *mr = mr_with(request->remote_key, REMOTE_KEY_TAG);
    // A peer may withdraw its memory at any time, so this is nobody's bug.
    if (mr && mr->is_destroyed)
        return false;
    struct ibv_sge piece = {.addr = request->remote_address, .length = request->length};
    const char *fault = add_piece(mr, responder->verbs.pd, piece, access, found);
    return !fault || complain(false, "rkey %#x %s", request->remote_key, fault);
}

struct memory part_of(const struct memory *memory, uint64_t offset, uint64_t length) {
    struct memory part = {0};
    for (int index = 0; index < memory->count && part.length < length; index++) {
        struct iovec piece = memory->list[index];
        uint64_t skipped = MIN(offset, piece.iov_len),
                 taken = MIN(piece.iov_len - skipped, length - part.length);
        offset -= skipped;
        if (taken > 0)
            part.list[part.count++] = (struct iovec){(char *)piece.iov_base + skipped, taken};
        part.length += taken;
    }
    return part;
}
