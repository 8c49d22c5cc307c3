#define _GNU_SOURCE
#include "options.h"

#include "support.h"

#include <errno.h>
#include <getopt.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: [FI_PROVIDER=NAME] %s MEASUREMENT [OPTION...] [+ MEASUREMENT [OPTION...]]...\n"
    "\n"
    "  latency     half a round trip, us (8 B)\n"
    "  rate        million messages a second (8 B, window 64)\n"
    "  bandwidth   GB/s (1 MiB, window 16)\n"
    "  mixed       MB/s, over 16 sizes that are each half of another (256 KiB down to 8 B, window 32)\n"
    "  matching    ns a message, each with a new tag (8 B, window 64)\n"
    "  memory      MiB resident that an endpoint adds, after traffic both ways (to 1 MiB, window 16)\n"
    "  startup     ms from fi_getinfo to the end of the first round trip\n"
    "  first-use   half a round trip between buffers that no message has used yet, us (1 MiB)\n"
    "  insert-time, insert-memory       ns, or resident bytes, for each inserted address\n"
    "  write-latency, read-latency      us until an RMA operation has taken effect (8 B)\n"
    "  write-bandwidth, read-bandwidth  GB/s (1 MiB, window 16)\n"
    "  fetch-add-latency, add-rate      us, or millions a second (window 64), of 64-bit atomics\n"
    "  barrier, allreduce, alltoall     us for each (8 B from a member, or to each member)\n"
    "  first-alltoall                   ms for the first all-to-all, in which every pair meets (8 B)\n"
    "  overlap, overlap-write, overlap-read\n"
    "              us for a receive, write or read while the other process computes for 20 ms (1 MiB)\n"
    "  threads     per cent of the time that other threads run, with 2 ms between exchanges (8 B)\n"
    "\n"
    "  --size BYTES     of a message; K and M multiply by 1024 and 1024 * 1024\n"
    "  --window N       messages in flight, each with its own buffer\n"
    "  --touch          write every byte before each send, and read it after each receive\n"
    "  --unchecked      neither write nor check the messages, for an adapter that only times them\n"
    "  --both-ways      both processes stream at once, and the figure is their sum\n"
    "  --addresses N    how many to insert (10000)\n"
    "  --idle-peers N   first exchange a message with each of N more processes, which then sleep\n"
    "  --idle-endpoints N\n"
    "                   first open N more endpoints in each domain, which each exchange one message\n"
    "  --posted N       first post N receives that never match\n"
    "  --unexpected N   first send N messages that are never received; a window then arrives\n"
    "                   before its receives are posted\n"
    "  --ignore-bits    every receive ignores part of the tag\n"
    "  --any-source     receives name no sender\n"
    "  --untagged       use fi_send and fi_recv in place of the tagged calls\n"
    "  --connected      the same, over FI_EP_MSG endpoints in place of FI_EP_RDM\n"
    "  --lossy          read the clock after every window, and give up a second late with status 4\n"
    "\n"
    "These hold for every measurement of the command:\n"
    "  --seconds S      timed after the warm-up (0.1)\n"
    "  --netns A,B      the network namespaces of the two processes, as ip-netns names them\n"
    "  --cpus A,B       where the two processes run (the first two allowed)\n";

enum { MIB = 1 << 20, MAX_SIZE = 1 << 30, MAX_QUEUED = 10 * 1000 * 1000, MAX_IDLE_PEERS = 1000 };

static const struct {
    const char *name;
    enum measurement measurement;
    enum operation operation;
    size_t size;
    size_t window;
} measurements[] = {
    {"latency", LATENCY, ROUND_TRIP, 8, 1},
    {"rate", RATE, STREAM, 8, 64},
    {"bandwidth", BANDWIDTH, STREAM, MIB, 16},
    {"mixed", MIXED, STREAM, MIB / 4, 32},
    {"matching", MATCHING, STREAM, 8, 64},
    {"memory", MEMORY, STREAM, MIB, 16},
    {"startup", STARTUP, ROUND_TRIP, 8, 1},
    {"first-use", FIRST_USE, ROUND_TRIP, MIB, 1},
    {"insert-time", INSERT_TIME, ROUND_TRIP, 8, 1},
    {"insert-memory", INSERT_MEMORY, ROUND_TRIP, 8, 1},
    {"write-latency", LATENCY, WRITE, 8, 1},
    {"read-latency", LATENCY, READ, 8, 1},
    {"write-bandwidth", BANDWIDTH, WRITE, MIB, 16},
    {"read-bandwidth", BANDWIDTH, READ, MIB, 16},
    {"fetch-add-latency", LATENCY, FETCH_ADD, 8, 1},
    {"add-rate", RATE, ADD, 8, 64},
    {"barrier", LATENCY, BARRIER, 0, 1},
    {"allreduce", LATENCY, ALLREDUCE, 8, 1},
    {"alltoall", LATENCY, ALLTOALL, 8, 1},
    {"first-alltoall", FIRST_CONTACT, ALLTOALL, 8, 1},
    {"overlap", OVERLAP, STREAM, MIB, 1},
    {"overlap-write", OVERLAP, WRITE, MIB, 1},
    {"overlap-read", OVERLAP, READ, MIB, 1},
    {"threads", THREADS, STREAM, 8, 1},
};

static const struct option flags[] = {
    {"size", required_argument, NULL, 's'},
    {"window", required_argument, NULL, 'w'},
    {"seconds", required_argument, NULL, 'd'},
    {"touch", no_argument, NULL, 't'},
    {"posted", required_argument, NULL, 'p'},
    {"unexpected", required_argument, NULL, 'u'},
    {"ignore-bits", no_argument, NULL, 'i'},
    {"any-source", no_argument, NULL, 'a'},
    {"cpus", required_argument, NULL, 'c'},
    {"netns", required_argument, NULL, 'n'},
    {"lossy", no_argument, NULL, 'l'},
    {"unchecked", no_argument, NULL, 'U'},
    {"both-ways", no_argument, NULL, 'b'},
    {"addresses", required_argument, NULL, 'A'},
    {"idle-peers", required_argument, NULL, 'I'},
    {"idle-endpoints", required_argument, NULL, 'E'},
    {"untagged", no_argument, NULL, 'T'},
    {"connected", no_argument, NULL, 'C'},
    {0},
};

size_t parse_count(const char *flag, const char *text, size_t least, size_t most) {
    char *end = NULL;
    size_t count = strtoul(text, &end, 10);
    size_t unit = strcmp(end, "K") == 0 ? 1024 : strcmp(end, "M") == 0 ? MIB : 1;
    if (end == text || (unit == 1 && *end) || count > most / unit || count * unit < least)
        quit(STATUS_USAGE, "%s \"%s\": expected a whole number from %zu to %zu", flag, text, least, most);
    return count * unit;
}

double parse_seconds(const char *text) {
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

void parse_cpus(char *text, int cpus[2]) {
    const char *parts[2];
    parse_two("--cpus", text, parts);
    cpus[0] = (int)parse_count("--cpus", parts[0], 0, CPU_SETSIZE - 1);
    cpus[1] = (int)parse_count("--cpus", parts[1], 0, CPU_SETSIZE - 1);
    if (cpus[0] == cpus[1])
        quit(STATUS_USAGE, "--cpus: both processes spin, so each needs its own");
}

static _Noreturn void show_usage(void) {
    (void)fprintf(stderr, usage, program_invocation_name);
    exit(STATUS_USAGE);
}

static struct options defaults_for(const char *name) {
    for (size_t each = 0; each < sizeof measurements / sizeof *measurements; each++)
        if (strcmp(name, measurements[each].name) == 0)
            return (struct options){.measurement = measurements[each].measurement,
                                    .operation = measurements[each].operation,
                                    .size = measurements[each].size,
                                    .window = measurements[each].window,
                                    .addresses = 10000,
                                    .both_ways = measurements[each].measurement == THREADS};
    show_usage();
}

enum family options_family(const struct options *options) {
    switch (options->operation) {
    case ROUND_TRIP:
    case STREAM:
        return MESSAGES;
    case WRITE:
    case READ:
        return RMA;
    case FETCH_ADD:
    case ADD:
        return ATOMICS;
    default:
        return COLLECTIVES;
    }
}

static bool is_speed(const struct options *options) {
    enum measurement measurement = options->measurement;
    return measurement == LATENCY || measurement == RATE || measurement == BANDWIDTH ||
           measurement == MIXED || measurement == FIRST_CONTACT || measurement == OVERLAP ||
           measurement == THREADS;
}

bool options_are_plain(const struct options *options) {
    return is_speed(options) && !options->posted && !options->unexpected && !options->idle_peers &&
           !options->idle_endpoints && !options->ignore_bits && !options->any_source && !options->lossy &&
           !options->untagged;
}

static void refuse_if(bool contradictory, const char *reason) {
    if (contradictory)
        quit(STATUS_USAGE, "%s", reason);
}

static void validate(const struct options *options) {
    const enum family family = options_family(options);
    const bool is_timed_alone = options->measurement == LATENCY || options->measurement == OVERLAP;
    refuse_if((is_timed_alone || options->operation == ROUND_TRIP) && options->window != 1,
              "one operation is in flight at a time, so there is no --window");
    refuse_if(!is_speed(options) && options->measurement != MATCHING &&
                  (options->posted || options->unexpected || options->lossy),
              "memory, start-up and insertion are measured with empty queues and no loss");
    refuse_if(family != MESSAGES && (!options_are_plain(options) || options->touch || options->unchecked),
              "RMA, atomics and collectives take only --size and --window");
    refuse_if(options->untagged && (!is_speed(options) || options->posted || options->unexpected ||
                                    options->ignore_bits || options->idle_peers || options->idle_endpoints),
              "--untagged and --connected are for speeds, with no matching and no idle peers or endpoints");
    refuse_if(options->touch && options->unchecked,
              "--touch checks every message, so there is no --unchecked");
    refuse_if(family == ATOMICS && options->size != sizeof(uint64_t), "an atomic operation is on 8 bytes");
    refuse_if(options->operation == ALLREDUCE && options->size % sizeof(uint64_t) != 0,
              "allreduce adds words, so its --size is a multiple of 8");
    refuse_if(options->both_ways && (options->operation != STREAM || !options_are_plain(options) ||
                                     options->window > MAX_WINDOW / 2),
              "--both-ways is for a plain stream of messages, with at most half the largest window");
}

/* The measurement's name is in argv[0]. */
static struct options parse_measurement(int argc, char **argv, struct plan *plan) {
    struct options options = defaults_for(argc > 0 ? argv[0] : "");
    /* Makes getopt start afresh. */
    optind = 0;
    for (int flag; (flag = getopt_long(argc, argv, "", flags, NULL)) != -1;) {
        if (flag == 's')
            options.size = parse_count("--size", optarg, 0, MAX_SIZE);
        else if (flag == 'w')
            options.window = parse_count("--window", optarg, 1, MAX_WINDOW);
        else if (flag == 'd')
            plan->seconds = parse_seconds(optarg);
        else if (flag == 't')
            options.touch = true;
        else if (flag == 'U')
            options.unchecked = true;
        else if (flag == 'b')
            options.both_ways = true;
        else if (flag == 'A')
            options.addresses = parse_count("--addresses", optarg, 1, MAX_QUEUED);
        else if (flag == 'I')
            options.idle_peers = parse_count("--idle-peers", optarg, 0, MAX_IDLE_PEERS);
        else if (flag == 'E')
            options.idle_endpoints = parse_count("--idle-endpoints", optarg, 0, MAX_IDLE_PEERS);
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
        else if (flag == 'T')
            options.untagged = true;
        else if (flag == 'C')
            options.connected = options.untagged = true;
        else if (flag == 'n')
            parse_two("--netns", optarg, plan->namespaces);
        else if (flag == 'c')
            parse_cpus(optarg, plan->cpus);
        else
            show_usage();
    }
    if (optind != argc)
        show_usage();
    validate(&options);
    return options;
}

struct plan options_parse(int argc, char **argv) {
    struct plan plan = {.seconds = 0.1, .cpus = {ANY_CPU, ANY_CPU}};
    for (int start = 1, end = 1; end <= argc; end++) {
        if (end < argc && strcmp(argv[end], "+") != 0)
            continue;
        refuse_if(plan.count == MAX_MEASUREMENTS, "too many measurements for one command");
        plan.measurements[plan.count++] = parse_measurement(end - start, argv + start, &plan);
        start = end + 1;
    }
    for (size_t index = 0; plan.count > 1 && index < plan.count; index++) {
        const struct options *each = &plan.measurements[index];
        refuse_if(!options_are_plain(each) || options_family(each) != options_family(plan.measurements),
                  "+ joins only plain speeds of one family: messages, RMA, atomics or collectives");
    }
    return plan;
}
