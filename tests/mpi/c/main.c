/*
 * usage: check [--without SECTION]...   every section but those, threads and transposes
 *        check SECTION                  that section alone
 */
#include "check.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const struct section {
    const char *name;
    void (*check)(void);
    bool is_collective;
} sections[] = {
    {"blocking", .check = check_blocking},
    {"synchronous", .check = check_synchronous},
    {"nonblocking", .check = check_nonblocking},
    {"persistent", .check = check_persistent},
    {"self", .check = check_self},
    {"order", .check = check_order},
    {"wildcards", .check = check_wildcards},
    {"communicators", .check = check_communicators},
    {"flood", .check = check_flood},
    {"probe", .check = check_probe},
    {"matched_probe", .check = check_matched_probe},
    {"cancel", .check = check_cancel},
    {"truncation", .check = check_truncation},
    {"long_truncation", .check = check_long_truncation},
    {"datatypes", .check = check_datatypes},
    {"typed_sends", .check = check_typed_sends},
    {"typed_receives", .check = check_typed_receives},
    {"typed_matched_receives", .check = check_typed_matched_receives},
    {"broadcast", .check = check_broadcast, .is_collective = true},
    {"gather_scatter", .check = check_gather_scatter, .is_collective = true},
    {"reductions", .check = check_reductions, .is_collective = true},
    {"alltoall", .check = check_alltoall, .is_collective = true},
    {"alltoallw", .check = check_alltoallw, .is_collective = true},
    {"transposes", .check = check_transposes, .is_collective = true},
    {"one_sided", .check = check_one_sided},
    {"atomics", .check = check_atomics},
    {"host_atomics", .check = check_host_atomics},
    {"allocated_window", .check = check_allocated_window},
    {"dynamic_window", .check = check_dynamic_window},
    {"split_type", .check = check_split_type},
    {"shared_window", .check = check_shared_window},
    {"threads", .check = check_threads},
};

int rank, ranks, next, previous;
static const char *stage = "start-up";

void fail(const char *format, ...) {
    char reason[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    fprintf(stderr, "rank %d failed in %s: %s\n", rank, stage, reason);
    exit(EXIT_FAILURE);
}

static int section_named(const char *name) {
    for (int i = 0; i < LENGTH(sections); i++)
        if (strcmp(sections[i].name, name) == 0)
            return i;
    fail("there is no section named %s", name);
}

static void choose_sections(int argc, char **argv, bool *chosen) {
    if (argc > 1 && strcmp(argv[1], "--without") != 0) {
        for (int i = 1; i < argc; i++)
            chosen[section_named(argv[i])] = true;
        return;
    }
    for (int i = 0; i < LENGTH(sections); i++)
        chosen[i] = sections[i].check != check_threads && sections[i].check != check_transposes;
    for (int i = 1; i < argc; i += 2) {
        if (strcmp(argv[i], "--without") != 0 || i + 1 == argc)
            fail("usage: %s SECTION... | [--without SECTION]...", argv[0]);
        chosen[section_named(argv[i + 1])] = false;
    }
}

static void join_job(int thread_level) {
    int provided;
    MPI_Init_thread(NULL, NULL, thread_level, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    if (provided < thread_level)
        fail("asked for thread level %d, got %d", thread_level, provided);
    if (ranks < 2)
        fail("at least two ranks are needed");
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
    learn_hosts();
}

int main(int argc, char **argv) {
    bool chosen[LENGTH(sections)] = {false};
    choose_sections(argc, argv, chosen);
    /* The thread level decides which locking an MPI asks of its provider, so raise it only for need. */
    join_job(chosen[section_named("threads")] ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE);

    /* Some MPIs make stdout unbuffered, which would mix the ranks' lines. */
    static char line[BUFSIZ];
    setvbuf(stdout, line, _IOLBF, sizeof line);
    for (int i = 0; i < LENGTH(sections); i++) {
        if (!chosen[i])
            continue;
        stage = sections[i].name;
        if (rank == 0)
            printf("section %s\n", stage);
        long remote_bytes_before = remote_bytes;
        sections[i].check();
        /* A collective may bring its data to a host once, and pass it on there. */
        if (sections[i].is_collective)
            remote_bytes = remote_bytes_before;
        MPI_Barrier(WORLD);
    }
    printf("passed pid=%d verified_bytes=%ld remote_bytes=%ld\n", getpid(), verified_bytes, remote_bytes);
    return MPI_Finalize();
}
