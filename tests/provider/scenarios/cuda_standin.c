// The stand-in driver catches the mistakes that the other scenarios count on it to catch.
#include "../harness/scenario.h"

#include <signal.h>
#include <sys/wait.h>

#define ALONE .ranks = 1, .path = "none", .driver = STANDIN_DRIVER

SCENARIO(device_memory_faults, ALONE) {
    volatile char *bytes = memory_new(DEVICE, 1);
    pid_t child = fork();
    if (child == 0) {
        signal(SIGSEGV, SIG_DFL);
        _exit(*bytes);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

SCENARIO(a_copy_lands_only_when_it_is_waited_for, ALONE) {
    struct cuda_stream *stream;
    OK(cuda()->cuStreamCreateWithPriority(&stream, CUDA_NON_BLOCKING_STREAM, 0));
    char *on_gpu = memory_new(DEVICE, 1), sent = 1, found = 9;
    OK(cuda()->cuMemcpyHtoDAsync_v2(on_gpu, &sent, 1, stream));
    sent = 2;
    sleep_for(0.01);
    memory_read(DEVICE, &found, on_gpu, 1);
    CHECK_EQ(found, 0);
    OK(cuda()->cuStreamSynchronize(stream));
    memory_read(DEVICE, &found, on_gpu, 1);
    CHECK_EQ(found, 2);
    CHECK(cuda()->cuMemcpyHtoDAsync_v2(on_gpu, &sent, 2, stream) != 0);
}
