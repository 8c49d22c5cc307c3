// Gives a CUDA-aware MPI device pointers, for messages and for windows, and checks every byte. It takes two
// ranks, and with an argument leaves the windows out.
#include <mpi.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "../../c/check.h"
#include "../driver.h"

enum { LONGEST = (4 << 20) + 3 };

static const int sizes[] = {8, 3000, 20000, 300001, LONGEST};
static struct cuda cuda;
static int rank;
static unsigned char staged[LONGEST];

_Noreturn void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)fprintf(stderr, "rank %d: ", rank);
    (void)vfprintf(stderr, format, arguments);
    (void)fputc('\n', stderr);
    va_end(arguments);
    MPI_Abort(MPI_COMM_WORLD, 1);
    abort();
}

static void fill(void *device, int size, int seed) {
    for (int i = 0; i < size; i++)
        staged[i] = (i + size + seed) % 251;
    OK(cuda.cuMemcpyHtoD_v2(device, staged, size));
    OK(cuda.cuCtxSynchronize());
}

static void check_bytes(const unsigned char *bytes, int size, int seed) {
    for (int i = 0; i < size; i++)
        CHECK_EQ(bytes[i], (i + size + seed) % 251);
}

static void check(const void *device, int size, int seed) {
    OK(cuda.cuMemcpyDtoH_v2(staged, device, size));
    check_bytes(staged, size, seed);
}

static void exchange(void *out, void *in, int size) {
    fill(out, size, rank);
    OK(MPI_Sendrecv(out, size, MPI_BYTE, 1 - rank, 0, in, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD,
                    MPI_STATUS_IGNORE));
    check(in, size, 1 - rank);
}

// The window is in host or device memory, and the origin always in device memory.
static void put_and_get(MPI_Win window, void *exposed, bool is_on_device, void *origin, int size) {
    fill(origin, size, 10 + rank);
    OK(MPI_Win_fence(0, window));
    OK(MPI_Put(origin, size, MPI_BYTE, 1 - rank, 0, size, MPI_BYTE, window));
    OK(MPI_Win_fence(0, window));
    if (is_on_device)
        check(exposed, size, 11 - rank);
    else
        check_bytes(exposed, size, 11 - rank);
    fill(origin, size, 0);
    OK(MPI_Get(origin, size, MPI_BYTE, 1 - rank, 0, size, MPI_BYTE, window));
    OK(MPI_Win_fence(0, window));
    check(origin, size, 10 + rank);
}

// Open MPI sends these to the window as the network's atomics.
static void accumulate(MPI_Win window, void *exposed) {
    int value = 1000 * rank, one = 1, old = 0;
    OK(cuda.cuMemcpyHtoD_v2(exposed, &value, sizeof value));
    OK(MPI_Win_fence(0, window));
    OK(MPI_Accumulate(&one, 1, MPI_INT, 1 - rank, 0, 1, MPI_INT, MPI_SUM, window));
    OK(MPI_Win_fence(0, window));
    OK(MPI_Fetch_and_op(&one, &old, MPI_INT, 1 - rank, 0, MPI_SUM, window));
    OK(MPI_Win_fence(0, window));
    CHECK_EQ(old, 1000 * (1 - rank) + 1);
    OK(cuda.cuMemcpyDtoH_v2(&value, exposed, sizeof value));
    CHECK_EQ(value, 1000 * rank + 2);
}

int main(int argc, char **argv) {
    struct cuda_context *context;
    void *first, *second;
    if (!cuda_load(&cuda) || cuda.cuInit(0) != 0 || cuda.cuDevicePrimaryCtxRetain(&context, 0) != 0 ||
        cuda.cuCtxSetCurrent(context) != 0)
        return EXIT_FAILURE;
    OK(MPI_Init(&argc, &argv));
    OK(MPI_Comm_rank(MPI_COMM_WORLD, &rank));
    OK(cuda.cuMemAlloc_v2(&first, LONGEST));
    OK(cuda.cuMemAlloc_v2(&second, LONGEST));
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        exchange(first, second, sizes[i]);
    printf("rank %d has exchanged messages\n", rank);
    (void)fflush(stdout);
    for (int is_on_device = 0; argc == 1 && is_on_device < 2; is_on_device++) {
        static unsigned char on_host[LONGEST];
        void *exposed = is_on_device ? second : on_host;
        MPI_Win window;
        OK(MPI_Win_create(exposed, LONGEST, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window));
        for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
            put_and_get(window, exposed, is_on_device, first, sizes[i]);
        if (is_on_device)
            accumulate(window, exposed);
        OK(MPI_Win_free(&window));
        printf("rank %d has used a window in %s memory\n", rank, is_on_device ? "device" : "host");
        (void)fflush(stdout);
    }
    return MPI_Finalize();
}
