#define _GNU_SOURCE
#include "support.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

void quit(int status, const char *format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    (void)fprintf(stderr, "%s: %s\n", program_invocation_short_name, message);
    exit(status);
}

void require(int succeeded, const char *call) {
    if (!succeeded)
        quit(STATUS_FAILED, "%s: %s", call, strerror(errno));
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static int ascending(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

double percentile(double *values, size_t count, size_t per_cent) {
    qsort(values, count, sizeof *values, ascending);
    return values[count * per_cent / 100];
}

double median(double *values, size_t count) {
    return percentile(values, count, 50);
}

static void *map(size_t bytes, int sharing) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    require(memory != MAP_FAILED, "mmap");
    return memory;
}

void *allocate(size_t bytes) {
    return map(bytes, MAP_PRIVATE);
}

void *allocate_shared(size_t bytes) {
    return map(bytes, MAP_SHARED);
}

void release(void *memory, size_t bytes) {
    require(munmap(memory, bytes) == 0, "munmap");
}

/* smaps_rollup walks the page tables; statm reads counters that may lag by many pages. */
double resident_bytes(void) {
    static const char path[] = "/proc/self/smaps_rollup";
    static const char label[] = "\nRss:";
    char text[512] = {0};
    FILE *file = fopen(path, "r");
    require(file && fread(text, 1, sizeof text - 1, file) > 0 && fclose(file) == 0, path);
    const char *line = strstr(text, label);
    if (!line)
        quit(STATUS_FAILED, "%s has no Rss line", path);
    return strtod(line + strlen(label), NULL) * 1024;
}
