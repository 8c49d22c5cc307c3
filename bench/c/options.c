#define _GNU_SOURCE
#include "options.h"

#include "support.h"

#include <getopt.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: [FI_PROVIDER=NAME] %s MEASUREMENT [OPTION...]\n"
    "\n"
    "  latency     half a round trip, us (8 B)\n"
    "  rate        million messages a second (8 B, window 64)\n"
    "  bandwidth   GB/s (1 MiB, window 16)\n"
    "  mixed       MB/s, over 16 sizes that are each half of another (256 KiB down to 8 B, window 32)\n"
    "  matching    ns a message, each with a new tag (8 B, window 64)\n"
    "  memory      MiB resident that an endpoint adds, after traffic both ways (to 1 MiB, window 16)\n"
    "\n"
    "  --size BYTES     of a message; K and M multiply by 1024 and 1024 * 1024\n"
    "  --window N       messages in flight, each with its own buffer\n"
    "  --seconds S      timed after the warm-up (0.1)\n"
    "  --touch          write every byte before each send, and read it after each receive\n"
    "  --posted N       first post N receives that never match\n"
    "  --unexpected N   first send N messages that are never received; a window then arrives\n"
    "                   before its receives are posted\n"
    "  --ignore-bits    every receive ignores part of the tag\n"
    "  --any-source     receives name no sender\n"
    "  --lossy          read the clock after every window, and give up a second late with status 4\n"
    "  --netns A,B      the network namespaces of the two processes, as ip-netns names them\n"
    "  --cpus A,B       where the two processes run (the first two allowed)\n";

enum { MIB = 1 << 20, MAX_SIZE = 1 << 30, MAX_QUEUED = 10 * 1000 * 1000 };

static const struct {
    const char *name;
    size_t size;
    size_t window;
} measurements[MEASUREMENT_COUNT] = {
    [LATENCY] = {"latency", 8, 1},    [RATE] = {"rate", 8, 64},       [BANDWIDTH] = {"bandwidth", MIB, 16},
    [MATCHING] = {"matching", 8, 64}, [MEMORY] = {"memory", MIB, 16}, [MIXED] = {"mixed", MIB / 4, 32},
};

static const struct option flags[] = {
    {"size", required_argument, NULL, 's'},    {"window", required_argument, NULL, 'w'},
    {"seconds", required_argument, NULL, 'd'}, {"touch", no_argument, NULL, 't'},
    {"posted", required_argument, NULL, 'p'},  {"unexpected", required_argument, NULL, 'u'},
    {"ignore-bits", no_argument, NULL, 'i'},   {"any-source", no_argument, NULL, 'a'},
    {"cpus", required_argument, NULL, 'c'},    {"netns", required_argument, NULL, 'n'},
    {"lossy", no_argument, NULL, 'l'},         {0},
};

static size_t parse_count(const char *flag, const char *text, size_t least, size_t most) {
    char *end = NULL;
    size_t count = strtoul(text, &end, 10);
    size_t unit = strcmp(end, "K") == 0 ? 1024 : strcmp(end, "M") == 0 ? MIB : 1;
    if (end == text || (unit == 1 && *end) || count > most / unit || count * unit < least)
        quit(STATUS_USAGE, "%s \"%s\": expected a whole number from %zu to %zu", flag, text, least, most);
    return count * unit;
}

static double parse_seconds(const char *text) {
    char *end = NULL;
    double seconds = strtod(text, &end);
    if (*end || !(seconds > 0 && seconds <= 3600))
        quit(STATUS_USAGE, "--seconds \"%s\": expected a number above 0 and up to 3600", text);
    return seconds;
}

static void parse_two(const char *flag, char *text, const char *parts[2]) {
    char *comma = strchr(text, ',');
    if (!comma)
        quit(STATUS_USAGE, "%s \"%s\": expected two values with a comma between them", flag, text);
    *comma = '\0';
    parts[0] = text;
    parts[1] = comma + 1;
}

static void parse_cpus(char *text, int cpus[2]) {
    const char *parts[2];
    parse_two("--cpus", text, parts);
    cpus[0] = (int)parse_count("--cpus", parts[0], 0, CPU_SETSIZE - 1);
    cpus[1] = (int)parse_count("--cpus", parts[1], 0, CPU_SETSIZE - 1);
    if (cpus[0] == cpus[1])
        quit(STATUS_USAGE, "--cpus: both processes spin, so each needs its own");
}

static _Noreturn void show_usage(const char *program) {
    (void)fprintf(stderr, usage, program);
    exit(STATUS_USAGE);
}

static struct options defaults_for(const char *program, const char *name) {
    for (enum measurement each = 0; each < MEASUREMENT_COUNT; each++)
        if (strcmp(name, measurements[each].name) == 0)
            return (struct options){.measurement = each,
                                    .size = measurements[each].size,
                                    .window = measurements[each].window,
                                    .seconds = 0.1,
                                    .cpus = {ANY_CPU, ANY_CPU}};
    show_usage(program);
}

struct options options_parse(int argc, char **argv) {
    struct options options = defaults_for(argv[0], argc > 1 ? argv[1] : "");
    optind = 2;
    for (int flag; (flag = getopt_long(argc, argv, "", flags, NULL)) != -1;) {
        if (flag == 's')
            options.size = parse_count("--size", optarg, 0, MAX_SIZE);
        else if (flag == 'w')
            options.window = parse_count("--window", optarg, 1, MAX_WINDOW);
        else if (flag == 'd')
            options.seconds = parse_seconds(optarg);
        else if (flag == 't')
            options.touch = true;
        else if (flag == 'p')
            options.posted = parse_count("--posted", optarg, 0, MAX_QUEUED);
        else if (flag == 'u')
            options.unexpected = parse_count("--unexpected", optarg, 0, MAX_QUEUED);
        else if (flag == 'i')
            options.ignore_bits = true;
        else if (flag == 'a')
            options.any_source = true;
        else if (flag == 'l')
            options.lossy = true;
        else if (flag == 'n')
            parse_two("--netns", optarg, options.namespaces);
        else if (flag == 'c')
            parse_cpus(optarg, options.cpus);
        else
            show_usage(argv[0]);
    }
    if (optind != argc)
        show_usage(argv[0]);
    if (options.measurement == LATENCY && options.window != 1)
        quit(STATUS_USAGE, "latency has one message in flight, so it takes no --window");
    if (options.measurement == MEMORY && (options.posted || options.unexpected || options.lossy))
        quit(STATUS_USAGE, "memory is measured with empty queues and no loss");
    return options;
}
