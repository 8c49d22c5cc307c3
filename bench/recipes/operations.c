/* Times the operations that a recipe must not slow, between two ranks. Each line of output has a name
 * and a time in microseconds. */
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD

enum { SHORT = 8, MEDIUM = 64 << 10, LONG = 1 << 20, BATCHES = 21 };

/* A batch is far shorter than a time slice, so that most batches escape any other work on the machine. */
static const double BATCH_SECONDS = 0.0002;

static int rank, length;
static char *outgoing, *incoming;
static MPI_Win window;

static void ping_pong(void) {
    if (rank == 0)
        MPI_Send(outgoing, length, MPI_BYTE, 1, 0, WORLD);
    MPI_Recv(incoming, length, MPI_BYTE, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
    if (rank == 1)
        MPI_Send(outgoing, length, MPI_BYTE, 0, 0, WORLD);
}

static void allreduce(void) {
    double term = 1, sum;
    MPI_Allreduce(&term, &sum, 1, MPI_DOUBLE, MPI_SUM, WORLD);
}

static void barrier(void) {
    MPI_Barrier(WORLD);
}

/* In the one-sided operations, rank 1 waits in the barrier that ends the batch. */
static void get(void) {
    if (rank == 0) {
        MPI_Get(incoming, length, MPI_BYTE, 1, 0, length, MPI_BYTE, window);
        MPI_Win_flush(1, window);
    }
}

static void fetch_and_op(void) {
    if (rank == 0) {
        long one = 1, former;
        MPI_Fetch_and_op(&one, &former, MPI_LONG, 1, 0, MPI_SUM, window);
        MPI_Win_flush(1, window);
    }
}

/* Both ranks get rank 0's time, so that they agree on the size of a batch. */
static double seconds_for(void (*operation)(void), int repeats) {
    MPI_Barrier(WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < repeats; i++)
        operation();
    double seconds = MPI_Wtime() - start;
    MPI_Barrier(WORLD);
    MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, WORLD);
    return seconds;
}

static int by_value(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static double median_microseconds(void (*operation)(void)) {
    int repeats = 1;
    seconds_for(operation, 20);
    double batches[BATCHES];
    for (int taken = 0; taken < BATCHES;) {
        batches[taken] = seconds_for(operation, repeats);
        if (batches[taken++] < BATCH_SECONDS) {
            repeats *= 2;
            taken = 0;
        }
    }
    qsort(batches, BATCHES, sizeof batches[0], by_value);
    return batches[BATCHES / 2] / repeats * 1e6;
}

static void report(const char *operation, const char *detail, double microseconds) {
    if (rank == 0)
        printf("time\t%s%s\t%.4f\n", operation, detail, microseconds);
}

static void time_messages(void) {
    static const struct {
        const char *name;
        int length;
    } sizes[] = {{" 8 B", SHORT}, {" 64 KiB", MEDIUM}, {" 1 MiB", LONG}};
    for (size_t i = 0; i < sizeof sizes / sizeof sizes[0]; i++) {
        length = sizes[i].length;
        report("Ping-pong", sizes[i].name, median_microseconds(ping_pong) / 2);
    }
    report("Allreduce", " 8 B", median_microseconds(allreduce));
    report("Barrier", "", median_microseconds(barrier));
}

static void time_window(const char *kind, void *memory) {
    memset(memory, 1, LONG);
    MPI_Barrier(WORLD);
    MPI_Win_lock_all(0, window);
    length = SHORT;
    report("Get 8 B", kind, median_microseconds(get));
    length = LONG;
    report("Get 1 MiB", kind, median_microseconds(get));
    report("Fetch-and-op", kind, median_microseconds(fetch_and_op));
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}

/* Untouched pages would all be the kernel's one page of zeros, which flatters a copy. */
static char *touched_memory(void) {
    char *memory = aligned_alloc(4096, LONG);
    if (!memory)
        abort();
    return memset(memory, 1, LONG);
}

/* Some launchers bind no rank, and two that poll on one core measure only the scheduler. */
static void take_a_core(void) {
    cpu_set_t allowed, own;
    sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&own);
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && seen++ == rank % CPU_COUNT(&allowed))
            CPU_SET(cpu, &own);
    sched_setaffinity(0, sizeof own, &own);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    take_a_core();
    outgoing = touched_memory();
    incoming = touched_memory();
    time_messages();

    /* An MPI can put a window that it allocates in shared memory, but must reach the program's own another
     * way. */
    void *allocated;
    MPI_Win_allocate(LONG, 1, MPI_INFO_NULL, WORLD, &allocated, &window);
    time_window(", allocated", allocated);
    MPI_Win_create(outgoing, LONG, 1, MPI_INFO_NULL, WORLD, &window);
    time_window(", created", outgoing);
    return MPI_Finalize();
}
