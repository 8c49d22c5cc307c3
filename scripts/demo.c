/* Measures latency and bandwidth between two MPI ranks. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

enum { SMALL = 8, LARGE = 1 << 20, WINDOW = 8 };

static char buffers[WINDOW][LARGE];
static int rank;

static void ping_pong(void) {
    if (rank == 0)
        MPI_Send(buffers[0], SMALL, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(buffers[0], SMALL, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1)
        MPI_Send(buffers[0], SMALL, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

static void stream_window(void) {
    MPI_Request requests[WINDOW];
    for (int i = 0; i < WINDOW; i++) {
        if (rank == 0)
            MPI_Isend(buffers[i], LARGE, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
        else
            MPI_Irecv(buffers[i], LARGE, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
    }
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
}

static double mean_seconds(void (*step)(void), int repeats) {
    for (int i = 0; i < repeats / 10; i++)
        step();
    double start = MPI_Wtime();
    for (int i = 0; i < repeats; i++)
        step();
    return (MPI_Wtime() - start) / repeats;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    /* Untouched pages would all be the kernel's one page of zeros, which flatters a copy. */
    memset(buffers, 1, sizeof buffers);

    double round_trip = mean_seconds(ping_pong, 100000);
    double window = mean_seconds(stream_window, 200);
    if (rank == 0) {
        printf("  latency    %.2f us (8 B, one way)\n", round_trip / 2 * 1e6);
        printf("  bandwidth  %.1f GB/s (1 MiB messages)\n", sizeof buffers / window / 1e9);
    }
    return MPI_Finalize();
}
