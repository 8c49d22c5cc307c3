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

// Returns the bytes where the processor can reach them. Give them to put_back() afterwards.
static char *take_out(enum memory memory, struct iovec bytes) {
    if (!is_on_gpu(memory))
        return bytes.iov_base;
    char *copy = allocate(bytes.iov_len + 1, 1);
    memory_read(memory, copy, bytes.iov_base, bytes.iov_len);
    return copy;
}

static void put_back(enum memory memory, struct iovec bytes, char *copy, bool is_changed) {
    if (!is_on_gpu(memory))
        return;
    if (is_changed)
        memory_write(memory, bytes.iov_base, copy, bytes.iov_len);
    free(copy);
}

static void set_all(enum memory memory, struct iovec bytes, int value) {
    char *copy = memset(take_out(memory, bytes), value, bytes.iov_len);
    put_back(memory, bytes, copy, true);
}

struct buffer buffer_new_in(enum memory memory, size_t size, size_t count) {
    static const enum memory mixture[] = {HOST, DEVICE, OTHER_DEVICE};
    // Not random_below(): ranks make different numbers of buffers, and their draws must stay in step.
    static _Thread_local uint64_t draws;
    struct buffer buffer = {.count = count};
    for (size_t i = 0; i < count; i++) {
        size_t length = i + 1 == count ? size : mix(draws++) % (size / 2 + 1);
        size_t lead = GUARD + mix(draws++) % ALIGNMENTS;
        buffer.memories[i] = memory == MIXED ? mixture[i % COUNT(mixture)] : memory;
        buffer.blocks[i] = memory_new(buffer.memories[i], lead + length + GUARD);
        set_all(buffer.memories[i], (struct iovec){buffer.blocks[i], lead + length + GUARD}, BLANK);
        buffer.pieces[i] = (struct iovec){(char *)buffer.blocks[i] + lead, length};
        size -= length;
    }
    return buffer;
}

struct buffer buffer_new(size_t size, size_t count) {
    return buffer_new_in(HOST, size, count);
}

void buffer_fill(const struct buffer *buffer, uint64_t seed) {
    for (size_t i = 0, offset = 0; i < buffer->count; offset += buffer->pieces[i++].iov_len) {
        char *bytes = take_out(buffer->memories[i], buffer->pieces[i]);
        pattern_fill(bytes, buffer->pieces[i].iov_len, seed, offset);
        put_back(buffer->memories[i], buffer->pieces[i], bytes, true);
    }
}

void buffer_blank(const struct buffer *buffer) {
    for (size_t i = 0; i < buffer->count; i++)
        set_all(buffer->memories[i], buffer->pieces[i], BLANK);
}

void buffer_check(const struct buffer *buffer, uint64_t seed, size_t length) {
    size_t offset = 0;
    for (size_t i = 0; i < buffer->count; i++) {
        struct iovec piece = buffer->pieces[i];
        size_t filled = MIN(piece.iov_len, length - offset);
        char *bytes = take_out(buffer->memories[i], piece);
        pattern_check(bytes, filled, seed, offset);
        blank_check(bytes + filled, piece.iov_len - filled);
        put_back(buffer->memories[i], piece, bytes, false);
        offset += filled;
    }
    CHECK_EQ(offset, length);
}

void buffer_free(const struct buffer *buffer) {
    for (size_t i = 0; i < buffer->count; i++) {
        if (buffer->regions[i])
            OK(fi_close(&buffer->regions[i]->fid));
        size_t length = buffer->pieces[i].iov_len;
        struct iovec fenced = {(char *)buffer->pieces[i].iov_base - GUARD, GUARD + length + GUARD};
        char *bytes = take_out(buffer->memories[i], fenced);
        blank_check(bytes, GUARD);
        blank_check(bytes + GUARD + length, GUARD);
        explicit_bzero(bytes + GUARD, length);
        put_back(buffer->memories[i], fenced, bytes, true);
        memory_free(buffer->memories[i], buffer->blocks[i]);
    }
}
