// The checks of every C program under tests. Unlike assert(), they are never compiled out.
#pragma once

#include <inttypes.h>
#include <stdint.h>
#include <string.h>

// Prints the reason and ends the process. Each program defines it, and adds what it knows, such as its rank.
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define CHECK(condition) ((condition) ? (void)0 : fail("%s:%d: not true: %s", __FILE__, __LINE__, #condition))
#define CHECK_EQ(actual, expected)                                                                           \
    check_equal((int64_t)(actual), (int64_t)(expected), #actual, __FILE__, __LINE__)
// This is for a call that returns 0 when it succeeds.
#define OK(call) check_equal((int64_t)(call), 0, #call, __FILE__, __LINE__)

static inline void check_equal(int64_t actual, int64_t expected, const char *expression, const char *file,
                               int line) {
    // libfabric returns a negated errno, or from 256 up a code of its own.
    enum { FIRST_FABRIC_ERROR = 256 };
    if (actual == expected)
        return;
    if (actual < -1 && actual > -FIRST_FABRIC_ERROR)
        fail("%s:%d: %s is %" PRId64 " (%s), expected %" PRId64, file, line, expression, actual,
             strerror((int)-actual), expected);
    fail("%s:%d: %s is %" PRId64 " (%#" PRIx64 "), expected %" PRId64 " (%#" PRIx64 ")", file, line,
         expression, actual, actual, expected, expected);
}
