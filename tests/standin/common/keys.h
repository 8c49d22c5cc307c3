// Checks local and remote keys, and finds the memory that they stand for.
#pragma once

#include <sys/uio.h>

#include "objects.h"

// No key is used twice in a run, on any adapter, and a region's two keys differ.
enum { MAX_MRS = 1 << 23, KEY_SHIFT = 8, LOCAL_KEY_TAG = 0x4c, REMOTE_KEY_TAG = 0x52 };

// Addresses in one process.
struct memory {
    int count;
    struct iovec list[MAX_PIECES];
    uint64_t length;
};

// These return false where an adapter would report a protection error.
bool find_local(const struct ibv_pd *pd, const struct pieces *pieces, unsigned access, struct memory *found);
bool find_remote(const struct qp *responder, const struct request *request, struct memory *found);
// Finds the requester's side of a request. For an inline one that is empty.
bool find_payload(const struct qp *qp, const struct request *request, struct memory *found);

// Returns up to `length` bytes of the memory, from `offset`.
struct memory part_of(const struct memory *memory, uint64_t offset, uint64_t length);
