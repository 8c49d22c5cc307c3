// Rank 0 sends more than rank 1 is ready for. Rank 1 checks every word, and both print their memory.
//
// usage: floods late COUNT BYTES SECONDS    the receiver starts late, and the sender finalizes at once
//        floods sleeper BYTES SECONDS       the sender goes on for as long as the receiver sleeps
//        floods last_first COUNT BYTES      the receiver asks for the messages in reverse
#include <mpi.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../../c/check.h"

enum { MOST_WORDS = 512, TAG_MORE = 0, TAG_LAST = 1 };

static int rank, words;
static uint64_t message[MOST_WORDS], checked;

void fail(const char *format, ...) {
    char reason[512];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    (void)fprintf(stderr, "rank %d failed after %lu messages: %s\n", rank, checked, reason);
    exit(EXIT_FAILURE);
}

static void send_numbered(uint64_t number, int tag) {
    for (int i = 0; i < words; i++)
        message[i] = number * MOST_WORDS + i;
    MPI_Send(message, words, MPI_UINT64_T, 1, tag, MPI_COMM_WORLD);
}

// Returns the message's tag.
static int receive_numbered(uint64_t number, int tag) {
    MPI_Status status;
    MPI_Recv(message, words, MPI_UINT64_T, 0, tag, MPI_COMM_WORLD, &status);
    for (int i = 0; i < words; i++)
        CHECK(message[i] == number * MOST_WORDS + i);
    checked++;
    return status.MPI_TAG;
}

static void late(long count, long seconds) {
    if (rank == 1)
        sleep(seconds);
    for (long number = 0; number < count; number++)
        if (rank == 0)
            send_numbered(number, TAG_MORE);
        else
            receive_numbered(number, TAG_MORE);
}

static void sleeper(long seconds) {
    uint64_t number = 0;
    if (rank == 0) {
        for (double end = MPI_Wtime() + (double)seconds; MPI_Wtime() < end;)
            send_numbered(number++, TAG_MORE);
        send_numbered(number, TAG_LAST);
    } else {
        sleep(seconds);
        while (receive_numbered(number++, MPI_ANY_TAG) != TAG_LAST)
            continue;
        // rsfab returns memory at its next review, which comes once a second.
        sleep(2);
    }
    MPI_Barrier(MPI_COMM_WORLD);
}

static void last_first(long count) {
    for (long number = 0; number < count; number++)
        if (rank == 0)
            send_numbered(number, (int)number);
        else
            receive_numbered(count - 1 - number, (int)(count - 1 - number));
}

static long mebibytes(const char *field) {
    FILE *status = fopen("/proc/self/status", "r");
    CHECK(status != NULL);
    char line[256];
    long kibibytes = -1;
    while (status && fgets(line, sizeof line, status))
        if (strncmp(line, field, strlen(field)) == 0)
            kibibytes = strtol(line + strlen(field), NULL, 10);
    CHECK(kibibytes >= 0 && fclose(status) == 0);
    return kibibytes / 1024;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    CHECK(argc >= 4);
    long numbers[3] = {0};
    for (int i = 2; i < argc && i < 5; i++)
        numbers[i - 2] = strtol(argv[i], NULL, 10);
    bool is_sleeper = strcmp(argv[1], "sleeper") == 0;
    words = (int)(numbers[is_sleeper ? 0 : 1] / sizeof *message);
    CHECK(words > 0 && words <= MOST_WORDS);

    MPI_Barrier(MPI_COMM_WORLD);
    long before = mebibytes("VmRSS:");
    if (is_sleeper)
        sleeper(numbers[1]);
    else if (strcmp(argv[1], "late") == 0)
        late(numbers[0], numbers[2]);
    else
        last_first(numbers[0]);
    printf("rank=%d checked=%lu before=%ld peak=%ld after=%ld\n", rank, checked, before, mebibytes("VmHWM:"),
           mebibytes("VmRSS:"));
    return MPI_Finalize();
}
