// Memory for payloads: oddly aligned, fenced by guard bytes, and filled with seeded patterns.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#include "gpu.h"

enum { MAX_PIECES = 8 };

struct buffer {
    struct iovec pieces[MAX_PIECES];
    void *blocks[MAX_PIECES];
    enum memory memories[MAX_PIECES];
    // The regions of the pieces that have been declared.
    struct fid_mr *regions[MAX_PIECES];
    size_t count;
};

// A blank buffer in `count` separate pieces of uneven, sometimes zero, length.
struct buffer buffer_new(size_t size, size_t count);
struct buffer buffer_new_in(enum memory memory, size_t size, size_t count);
void buffer_fill(const struct buffer *buffer, uint64_t seed);
void buffer_blank(const struct buffer *buffer);
// Checks that the first `length` bytes are the pattern and that the rest are blank.
void buffer_check(const struct buffer *buffer, uint64_t seed, size_t length);
// Checks the guards, and wipes the bytes so that a late read by the provider sends wrong data.
void buffer_free(const struct buffer *buffer);

// These handle the part of the pattern that starts `offset` bytes in.
void pattern_fill(void *bytes, size_t length, uint64_t seed, size_t offset);
void pattern_check(const void *bytes, size_t length, uint64_t seed, size_t offset);
void blank_check(const void *bytes, size_t length);
