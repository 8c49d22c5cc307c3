#define _GNU_SOURCE
#include "settings.h"

#include "../options.h"
#include "../process.h"
#include "../support.h"

#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char usage[] =
    "usage: FI_PROVIDER=NAME scripts/two-hosts [OPTION...] %s SCENE [OPTION...]\n"
    "\n"
    "  stream    MB/s from host-b to host-a (1 MiB, window 16, spin)\n"
    "  incast    the last host plays ping-pong with host-a, at first alone, and then while all others "
    "stream\n"
    "            to host-a (256 KiB, window 4, sleep); needs --count 3 or more, and --rate\n"
    "  sharing   per cent of the bytes reaching host-a that are host-b's stream, beside a plain TCP flow\n"
    "            from host-c (256 KiB, window 16, sleep); needs --count 3\n"
    "  alltoall  us for a round in which each rank sends to every other (8 B, yield)\n"
    "\n"
    "  --size BYTES     of a message; K and M multiply by 1024 and 1024 * 1024\n"
    "  --window N       messages in flight in each stream\n"
    "  --wait HOW       spin, yield or sleep when there is no completion\n"
    "  --congestion CC  the plain TCP flow's congestion control (cubic)\n"
    "  --ranks N        on each host, in an all-to-all (4)\n"
    "  --seconds S      timed after a warm-up of half as long (2)\n"
    "  --cpus A,B       where the processes run (the first two allowed)\n";

enum { KIB = 1024, MIB = KIB * KIB, MAX_SIZE = 64 * MIB, MAX_STREAM_WINDOW = 64 };

static const struct {
    const char *name;
    size_t least_hosts;
    struct settings defaults;
} scenes[] = {
    {"stream", 2, {.scene = SCENE_STREAM, .waiting = SPIN, .size = MIB, .window = 16}},
    {"incast", 3, {.scene = SCENE_INCAST, .waiting = SLEEP, .size = 256 * KIB, .window = 4}},
    {"sharing", 3, {.scene = SCENE_SHARING, .waiting = SLEEP, .size = 256 * KIB, .window = 16}},
    {"alltoall", 2, {.scene = SCENE_ALLTOALL, .waiting = YIELD, .size = 8}},
};

static const struct option flags[] = {
    {"size", required_argument, NULL, 's'},  {"window", required_argument, NULL, 'w'},
    {"wait", required_argument, NULL, 'W'},  {"congestion", required_argument, NULL, 'C'},
    {"ranks", required_argument, NULL, 'r'}, {"seconds", required_argument, NULL, 'd'},
    {"cpus", required_argument, NULL, 'c'},  {0},
};

static _Noreturn void show_usage(void) {
    (void)fprintf(stderr, usage, program_invocation_name);
    exit(STATUS_USAGE);
}

static size_t count_hosts(void) {
    char path[] = "/run/netns/host-a";
    size_t count = 0;
    for (; count < MAX_HOSTS && access(path, F_OK) == 0; count++)
        path[sizeof path - 2]++;
    return count;
}

static struct settings defaults_for(const char *name) {
    for (size_t each = 0; each < sizeof scenes / sizeof *scenes; each++) {
        if (strcmp(name, scenes[each].name) != 0)
            continue;
        struct settings settings = scenes[each].defaults;
        settings.hosts = count_hosts();
        if (settings.hosts < scenes[each].least_hosts)
            quit(STATUS_USAGE, "run %s under scripts/two-hosts --count %zu", name, scenes[each].least_hosts);
        settings.ranks_per_host = 4;
        settings.congestion_control = "cubic";
        settings.seconds = 2;
        settings.cpus[0] = process_allowed_cpu(0);
        settings.cpus[1] = process_allowed_cpu(1);
        return settings;
    }
    show_usage();
}

static enum waiting parse_waiting(const char *text) {
    static const char *const names[] = {[SPIN] = "spin", [YIELD] = "yield", [SLEEP] = "sleep"};
    for (enum waiting each = SPIN; each <= SLEEP; each++)
        if (strcmp(text, names[each]) == 0)
            return each;
    quit(STATUS_USAGE, "--wait \"%s\": expected spin, yield or sleep", text);
}

struct settings settings_parse(int argc, char **argv) {
    struct settings settings = defaults_for(argc > 1 ? argv[1] : "");
    optind = 2;
    for (int flag; (flag = getopt_long(argc, argv, "", flags, NULL)) != -1;) {
        if (flag == 's')
            settings.size = parse_count("--size", optarg, 1, MAX_SIZE);
        else if (flag == 'w')
            settings.window = parse_count("--window", optarg, 1, MAX_STREAM_WINDOW);
        else if (flag == 'W')
            settings.waiting = parse_waiting(optarg);
        else if (flag == 'C')
            settings.congestion_control = optarg;
        else if (flag == 'r')
            settings.ranks_per_host = parse_count("--ranks", optarg, 1, MAX_RANKS_PER_HOST);
        else if (flag == 'd')
            settings.seconds = parse_seconds(optarg);
        else if (flag == 'c')
            parse_cpus(optarg, settings.cpus);
        else
            show_usage();
    }
    if (optind != argc)
        show_usage();
    if (settings.cpus[1] == ANY_CPU)
        quit(STATUS_UNSUPPORTED, "needs two CPUs");
    return settings;
}
