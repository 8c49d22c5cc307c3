#include <sys/param.h>

#include "scenario.h"

enum { BLANK = 0xa5, GUARD = 32, ALIGNMENTS = 64, WORD = sizeof(uint64_t), STRIDE = 4096 };

void pattern_fill(void *bytes, size_t length, uint64_t seed, size_t offset) {
    uint64_t start = mix(seed);
    for (size_t done = 0; done < length;) {
        uint64_t word = mix(start + (offset + done) / WORD);
        size_t skipped = (offset + done) % WORD;
        size_t step = MIN(WORD - skipped, length - done);
        // A copy of constant length is one store, which matters over gigabytes.
        if (step == WORD)
            memcpy((char *)bytes + done, &word, WORD);
        else
            memcpy((char *)bytes + done, (char *)&word + skipped, step);
        done += step;
    }
}

static void compare(const uint8_t *actual, const uint8_t *expected, size_t length, size_t offset) {
    if (memcmp(actual, expected, length) == 0)
        return;
    for (size_t i = 0; i < length; i++)
        if (actual[i] != expected[i])
            fail("byte %zu is %#x, expected %#x (blank is %#x)", offset + i, actual[i], expected[i], BLANK);
    fail("the bytes from %zu changed while they were being checked", offset);
}

void pattern_check(const void *bytes, size_t length, uint64_t seed, size_t offset) {
    uint8_t expected[STRIDE];
    for (size_t done = 0; done < length; done += STRIDE) {
        size_t step = MIN(STRIDE, length - done);
        pattern_fill(expected, step, seed, offset + done);
        compare((const uint8_t *)bytes + done, expected, step, offset + done);
    }
}

void blank_check(const void *bytes, size_t length) {
    uint8_t expected[STRIDE];
    memset(expected, BLANK, MIN(STRIDE, length));
    for (size_t done = 0; done < length; done += STRIDE)
        compare((const uint8_t *)bytes + done, expected, MIN(STRIDE, length - done), done);
}

struct buffer buffer_new(size_t size, size_t count) {
    // Not random_below(): ranks make different numbers of buffers, and their draws must stay in step.
    static _Thread_local uint64_t draws;
    struct buffer buffer = {.count = count};
    for (size_t i = 0; i < count; i++) {
        size_t length = i + 1 == count ? size : mix(draws++) % (size / 2 + 1);
        size_t lead = GUARD + mix(draws++) % ALIGNMENTS;
        buffer.blocks[i] = memset(allocate(lead + length + GUARD, 1), BLANK, lead + length + GUARD);
        buffer.pieces[i] = (struct iovec){(char *)buffer.blocks[i] + lead, length};
        size -= length;
    }
    return buffer;
}

void buffer_fill(const struct buffer *buffer, uint64_t seed) {
    for (size_t i = 0, offset = 0; i < buffer->count; offset += buffer->pieces[i++].iov_len)
        pattern_fill(buffer->pieces[i].iov_base, buffer->pieces[i].iov_len, seed, offset);
}

void buffer_blank(const struct buffer *buffer) {
    for (size_t i = 0; i < buffer->count; i++)
        memset(buffer->pieces[i].iov_base, BLANK, buffer->pieces[i].iov_len);
}

void buffer_check(const struct buffer *buffer, uint64_t seed, size_t length) {
    size_t offset = 0;
    for (size_t i = 0; i < buffer->count; i++) {
        struct iovec piece = buffer->pieces[i];
        size_t filled = MIN(piece.iov_len, length - offset);
        pattern_check(piece.iov_base, filled, seed, offset);
        blank_check((char *)piece.iov_base + filled, piece.iov_len - filled);
        offset += filled;
    }
    CHECK_EQ(offset, length);
}

void buffer_free(const struct buffer *buffer) {
    for (size_t i = 0; i < buffer->count; i++) {
        char *start = buffer->pieces[i].iov_base;
        blank_check(start - GUARD, GUARD);
        blank_check(start + buffer->pieces[i].iov_len, GUARD);
        explicit_bzero(start, buffer->pieces[i].iov_len);
        free(buffer->blocks[i]);
    }
}
