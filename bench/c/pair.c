/* Both kinds of pair share these functions, which are built on their pair_exchange. */
#define _GNU_SOURCE
#include "pair.h"

#include "support.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

double pair_exchange_number(const struct pair *pair, double mine) {
    double theirs = 0;
    pair_exchange(pair, &mine, &theirs, sizeof mine);
    return theirs;
}

void pair_barrier(const struct pair *pair) {
    pair_exchange_number(pair, 0);
}

/* The follower opens the leader's memory through /proc, because each pretend host has its own /dev/shm. */
void *pair_share(const struct pair *pair, size_t bytes) {
    char mine[64] = {0};
    char leaders[sizeof mine];
    int file = -1;
    if (pair->rank == LEADER) {
        file = memfd_create("pair", 0);
        require(file >= 0 && ftruncate(file, (off_t)bytes) == 0, "memfd_create");
        (void)snprintf(mine, sizeof mine, "/proc/%d/fd/%d", getpid(), file);
    }
    pair_exchange(pair, mine, leaders, sizeof mine);
    if (pair->rank == FOLLOWER) {
        file = open(leaders, O_RDWR);
        require(file >= 0, leaders);
    }
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
    require(memory != MAP_FAILED, "mmap");
    pair_barrier(pair);
    require(close(file) == 0, "close");
    return memory;
}
