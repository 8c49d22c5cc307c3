// One all-to-all, which an MPI would rather do through its own shared memory. Prints what came from other
// ranks.
#include <mpi.h>
#include <stdio.h>
#include <string.h>

enum { BLOCK = 1 << 16, MOST_RANKS = 8 };

int main(int argc, char **argv) {
    static char sent[MOST_RANKS * BLOCK];
    static char received[MOST_RANKS * BLOCK];
    int rank = 0;
    int size = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (size > MOST_RANKS) {
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    memset(sent, rank + 1, sizeof sent);
    MPI_Alltoall(sent, BLOCK, MPI_BYTE, received, BLOCK, MPI_BYTE, MPI_COMM_WORLD);
    for (int index = 0; index < size * BLOCK; index++) {
        if (received[index] != index / BLOCK + 1) {
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
    printf("passed verified_bytes=%d\n", (size - 1) * BLOCK);
    return MPI_Finalize();
}
