/* Every other file uses these to fail, to read the clock and to get memory. */
#pragma once

#include <stddef.h>

/* The runner tells these exit statuses apart. */
enum { STATUS_FAILED = 1, STATUS_USAGE = 2, STATUS_UNSUPPORTED = 3, STATUS_STALLED = 4 };

/* Prints one line on stderr and exits. */
_Noreturn void quit(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Fails with errno's text unless `succeeded`. */
void require(int succeeded, const char *call);

double seconds_now(void);

/* These two sort the values. `per_cent` is below 100. */
double percentile(double *values, size_t count, size_t per_cent);
double median(double *values, size_t count);

/* The memory is zeroed, page-aligned and already resident, so that no measurement pays for the page faults.
 */
void *allocate(size_t bytes);

/* This is like allocate, but processes that are forked later share the memory. */
void *allocate_shared(size_t bytes);

void release(void *memory, size_t bytes);

double resident_bytes(void);
