/* Parses the command line. */
#pragma once

#include <stddef.h>

enum scene { SCENE_STREAM, SCENE_INCAST, SCENE_SHARING, SCENE_ALLTOALL };

/* This is what a process does when it finds no completion. */
enum waiting { SPIN, YIELD, SLEEP };

enum { MAX_HOSTS = 26, MAX_RANKS_PER_HOST = 8 };

struct settings {
    enum scene scene;
    enum waiting waiting;
    size_t size;
    size_t window;
    size_t ranks_per_host;
    const char *congestion_control;
    double seconds;
    int cpus[2];
    /* scripts/two-hosts has made this many. */
    size_t hosts;
};

struct settings settings_parse(int argc, char **argv);
