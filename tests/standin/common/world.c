#include "world.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

// The file is sparse, so only what is in use takes memory.
static const size_t world_size = (size_t)16 << 30;

enum { SMALLEST_PAGE = 4096, LARGEST_TOUCHED = 16 << 20 };

void create_world(void) {
    // A rank may become another user.
    mode_t mask = umask(0);
    MUST(mkdir(WORLD_FOLDER, 0755) == 0);
    int file = open(WORLD_FILE, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    umask(mask);
    MUST(file >= 0 && ftruncate(file, (off_t)world_size) == 0 && close(file) == 0 && enter_world());
    world->allocated = sizeof *world;
}

bool enter_world(void) {
    int file = open(WORLD_FILE, O_RDWR | O_CLOEXEC);
    if (file < 0)
        return false;
    void *mapped = mmap(world, world_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED_NOREPLACE, file, 0);
    MUST(mapped == world || errno == EEXIST);
    madvise(world, world_size, MADV_DONTDUMP);
    close(file);
    return true;
}

void *allocate_shared(size_t bytes) {
    size_t offset = atomic_fetch_add(&world->allocated, roundup(bytes, CACHE_LINE));
    if (offset + bytes > world_size)
        give_up("this run has made too many queues");
    // The table of regions is far larger than any queue, and mostly unused.
    if (world->is_modelled && bytes < LARGEST_TOUCHED)
        touch_shared((char *)world + offset, bytes);
    return (char *)world + offset;
}

void touch_shared(const void *memory, size_t bytes) {
    for (size_t offset = 0; offset < bytes; offset += SMALLEST_PAGE)
        (void)((const volatile char *)memory)[offset];
}

void release_shared(void *memory, size_t bytes) {
    size_t page = getpagesize(), before = -(uintptr_t)memory % page;
    if (bytes >= before + page)
        madvise((char *)memory + before, (bytes - before) / page * page, MADV_REMOVE);
}

static bool find_host(int host, struct stat *network) {
    char path[32];
    snprintf(path, sizeof path, "/run/netns/host-%c", 'a' + host);
    return host < STANDIN_HOSTS && stat(path, network) == 0;
}

int count_hosts(void) {
    int count = 0;
    for (struct stat network; find_host(count, &network);)
        count++;
    return count;
}

int own_host(void) {
    struct stat own, network;
    MUST(stat("/proc/thread-self/ns/net", &own) == 0);
    for (int host = 0; find_host(host, &network); host++)
        if (network.st_ino == own.st_ino)
            return host;
    return -1;
}

int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

int complain(int error, const char *format, ...) {
    enum { MOST_PRINTED = 20 };
    char text[sizeof world->last_complaint] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(world->last_complaint, text, sizeof text);
    if (world->complaints++ < MOST_PRINTED)
        dprintf(STDERR_FILENO, "standin: broken rule: %s\n", text);
    return error;
}

void give_up(const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "standin: %s\n", text);
    _exit(EXIT_FAILURE);
}
