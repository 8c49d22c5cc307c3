// Two ranks that wait for each other for ever, because each sends with a tag that the other does not ask for.

#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

enum { SHORT_TAG = 41, WANTED_TAG = 42, LONG_TAG = 1043, LONG_LEN = 1 << 20 };

int main(int argc, char **argv) {
    static char long_message[LONG_LEN];
    int rank = 0, word = 0, words[2];
    MPI_Request requests[3];
    MPI_Comm other;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_dup(MPI_COMM_WORLD, &other);
    MPI_Isend(&word, 1, MPI_INT, 1 - rank, SHORT_TAG, MPI_COMM_WORLD, &requests[0]);
    MPI_Isend(long_message, LONG_LEN, MPI_CHAR, 1 - rank, LONG_TAG, MPI_COMM_WORLD, &requests[1]);
    MPI_Irecv(&words[0], 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, other, &requests[2]);
    printf("ready %d\n", getpid());
    fflush(stdout);
    MPI_Recv(&words[1], 1, MPI_INT, 1 - rank, WANTED_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return MPI_Finalize();
}
