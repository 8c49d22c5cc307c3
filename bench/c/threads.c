/* Measures the total message rate of threads that share a domain, and each send to an endpoint of their own.
 */
#define _GNU_SOURCE
#include "endpoint.h"
#include "payload.h"
#include "process.h"
#include "support.h"

#include <getopt.h>
#include <inttypes.h>
#include <pthread.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <stdalign.h>
#include <stdio.h>
#include <string.h>

static const char usage[] =
    "usage: FI_PROVIDER=NAME threads [OPTION...]\n"
    "  --threads N          each has its own CPU, endpoint and completion queue (1)\n"
    "  --thread-completion  ask for FI_THREAD_COMPLETION in place of FI_THREAD_DOMAIN\n"
    "  --seconds S          timed after the warm-up (0.1)\n"
    "  --cpus A,B           where up to two threads run (the first allowed)";

enum { SIZE = 8, WINDOW = 64, WINDOWS_PER_CLOCK_READ = 16, LINE_PAIR = 128 };

static const double warm_up_share = 0.2;

struct settings {
    size_t threads;
    enum family family;
    double seconds;
    int cpus[2];
};

struct worker {
    alignas(LINE_PAIR) struct endpoint endpoint;
    struct {
        char outgoing[WINDOW][SIZE];
        char incoming[WINDOW][SIZE];
    } memory;
    struct fi_context2 contexts[WINDOW];
    pthread_t thread;
    pthread_barrier_t *start;
    double seconds;
    /* The buffers' contents derive from this number, which differs for each thread and phase. */
    uint64_t seed;
    uint64_t messages;
    double rate;
};

/* When the provider is busy, makes progress so that the caller can try again. */
static bool accepted(const struct endpoint *endpoint, ssize_t result, const char *call, size_t *completed) {
    if (result == -FI_EAGAIN)
        *completed += endpoint_poll(endpoint);
    else
        require_fabric(result, call);
    return result == 0;
}

static void move_window(struct worker *worker) {
    const struct endpoint *at = &worker->endpoint;
    size_t completed = 0;
    for (size_t slot = 0; slot < WINDOW;) {
        ssize_t result = fi_trecv(at->ep, worker->memory.incoming[slot], SIZE, at->descriptor, at->peer, 0, 0,
                                  &worker->contexts[slot]);
        slot += accepted(at, result, "fi_trecv", &completed);
    }
    for (size_t slot = 0; slot < WINDOW;) {
        ssize_t result = fi_tinject(at->ep, worker->memory.outgoing[slot], SIZE, at->peer, 0);
        slot += accepted(at, result, "fi_tinject", &completed);
    }
    while (completed < WINDOW)
        completed += endpoint_poll(at);
    worker->messages += WINDOW;
}

/* All threads start it together. Returns this one's messages a second. */
static double run_phase(struct worker *worker, double seconds) {
    payload_write((char *)&worker->memory.outgoing, sizeof worker->memory.outgoing, ++worker->seed);
    pthread_barrier_wait(worker->start);
    const uint64_t before = worker->messages;
    const double start = seconds_now();
    double took = 0;
    while (took < seconds) {
        for (int window = 0; window < WINDOWS_PER_CLOCK_READ; window++)
            move_window(worker);
        took = seconds_now() - start;
    }
    payload_check((char *)&worker->memory.incoming, sizeof worker->memory.incoming, worker->seed);
    return (double)(worker->messages - before) / took;
}

static void *work(void *context) {
    struct worker *worker = context;
    run_phase(worker, worker->seconds * warm_up_share);
    worker->rate = run_phase(worker, worker->seconds);
    return NULL;
}

static void start_on(int cpu, struct worker *worker) {
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(cpu, &only);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setaffinity_np(&attributes, sizeof only, &only);
    int error = pthread_create(&worker->thread, &attributes, work, worker);
    if (error)
        quit(STATUS_FAILED, "starting a thread on CPU %d: %s", cpu, strerror(error));
    pthread_attr_destroy(&attributes);
}

static struct settings parse_settings(int argc, char **argv) {
    static const struct option flags[] = {
        {"threads", required_argument, NULL, 't'},
        {"thread-completion", no_argument, NULL, 'C'},
        {"seconds", required_argument, NULL, 'd'},
        {"cpus", required_argument, NULL, 'c'},
        {0},
    };
    struct settings settings = {.threads = 1, .family = MESSAGES, .seconds = 0.1, .cpus = {ANY_CPU, ANY_CPU}};
    for (int flag; (flag = getopt_long(argc, argv, "", flags, NULL)) != -1;) {
        if (flag == 't')
            settings.threads = parse_count("--threads", optarg, 1, CPU_SETSIZE);
        else if (flag == 'C')
            settings.family = THREADED_MESSAGES;
        else if (flag == 'd')
            settings.seconds = parse_seconds(optarg);
        else if (flag == 'c')
            parse_cpus(optarg, settings.cpus);
        else
            quit(STATUS_USAGE, "%s", usage);
    }
    if (optind != argc)
        quit(STATUS_USAGE, "%s", usage);
    if (process_allowed_cpu((int)settings.threads - 1) == ANY_CPU)
        quit(STATUS_UNSUPPORTED, "needs %zu CPUs", settings.threads);
    return settings;
}

/* This thread opens everything and is never pinned, because rsfab counts the CPUs that the opener may use. */
int main(int argc, char **argv) {
    const struct settings settings = parse_settings(argc, argv);
    const size_t count = settings.threads;
    struct fi_info *info = endpoint_find(settings.family);
    struct worker *workers = allocate(count * sizeof *workers);
    pthread_barrier_t start;
    pthread_barrier_init(&start, NULL, (unsigned)count);
    for (size_t index = 0; index < count; index++) {
        struct worker *each = &workers[index];
        *each = (struct worker){.start = &start, .seconds = settings.seconds, .seed = index << 8};
        each->endpoint = index == 0 ? endpoint_open(info, settings.family, &each->memory, sizeof each->memory)
                                    : endpoint_open_beside(&workers->endpoint, info, settings.family,
                                                           &each->memory, sizeof each->memory);
        each->endpoint.peer = endpoint_insert(&each->endpoint, &each->endpoint.name);
    }

    const bool has_cpus = count <= 2 && settings.cpus[0] != ANY_CPU;
    for (size_t index = 0; index < count; index++)
        start_on(has_cpus ? settings.cpus[index] : process_allowed_cpu((int)index), &workers[index]);
    uint64_t messages = 0;
    double rate = 0;
    for (size_t index = 0; index < count; index++) {
        pthread_join(workers[index].thread, NULL);
        messages += workers[index].messages;
        rate += workers[index].rate;
    }
    printf("messages=%" PRIu64 " value=%.5g unit=M/s provider=%s libfabric=%u.%u\n", messages, rate * 1e-6,
           info->fabric_attr->prov_name, FI_MAJOR(fi_version()), FI_MINOR(fi_version()));

    for (size_t index = 1; index < count; index++)
        endpoint_close_beside(&workers[index].endpoint);
    endpoint_close(&workers->endpoint);
    fi_freeinfo(info);
    return 0;
}
