// What every call has in common: the lock, the counts, and the faults that a test asks for.
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "standin.h"

enum { MAX_CALLS = 64 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
// As with the real driver, a forked child cannot use what its parent has initialised.
static pid_t initialised_by;
static struct {
    const char *name;
    size_t count;
} calls[MAX_CALLS];
static const char *failing_call;
static int successes_left;

_Noreturn void broken_rule(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)fputs("cuda stand-in: broken rule: ", stderr);
    (void)vfprintf(stderr, format, arguments);
    (void)fputc('\n', stderr);
    va_end(arguments);
    abort();
}

void *allocate(size_t size) {
    void *memory = calloc(1, size);
    if (!memory)
        abort();
    return memory;
}

bool is_set_to(const char *oddity) {
    const char *value = getenv("RSFAB_STANDIN_CUDA");
    return value && strcmp(value, oddity) == 0;
}

uint64_t next_id(void) {
    static uint64_t last;
    return ++last;
}

void initialise(void) {
    initialised_by = initialised_by ? initialised_by : getpid();
}

static size_t *count_of(const char *name) {
    size_t index = 0;
    while (calls[index].name && strcmp(calls[index].name, name) != 0)
        index++;
    calls[index].name = name;
    return &calls[index].count;
}

int begin_call(const char *name) {
    pthread_mutex_lock(&lock);
    ++*count_of(name);
    if (is_set_to(name) || (failing_call && strcmp(failing_call, name) == 0 && successes_left-- <= 0))
        return UNKNOWN_ERROR;
    return initialised_by == getpid() || strcmp(name, "cuInit") == 0 ? SUCCESS : NOT_INITIALIZED;
}

void end_call(const int *verdict) {
    (void)verdict;
    pthread_mutex_unlock(&lock);
}

EXPORTED void standin_fail(const char *call, int successes) {
    pthread_mutex_lock(&lock);
    failing_call = call;
    successes_left = successes;
    pthread_mutex_unlock(&lock);
}

EXPORTED size_t standin_count(const char *call) {
    pthread_mutex_lock(&lock);
    size_t count = *count_of(call);
    pthread_mutex_unlock(&lock);
    return count;
}
