#include "check.h"

#include <execinfo.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "ranks.h"

enum { POLLS_TO_LONGEST_NAP = 800, STACK_DEPTH = 12 };

static _Thread_local char current_note[200];
static _Thread_local uint64_t random_state;
static double deadline, longest_nap;
static unsigned polls_between_naps = 128;

// Most checks sit in shared helpers, so their own line would not tell which step failed.
static void print_stack(void) {
    void *frames[STACK_DEPTH];
    char addresses[STACK_DEPTH][24];
    char *words[STACK_DEPTH + 4] = {"addr2line", "-sipfe", realpath("/proc/self/exe", NULL)};
    int depth = backtrace(frames, STACK_DEPTH);
    for (int i = 0; i < depth; i++) {
        snprintf(addresses[i], sizeof addresses[i], "%p", (void *)((char *)frames[i] - 1));
        words[3 + i] = addresses[i];
    }
    pid_t child = fork();
    if (child == 0) {
        dup2(STDERR_FILENO, STDOUT_FILENO);
        execvp(words[0], words);
        _exit(EXIT_FAILURE);
    }
    waitpid(child, NULL, 0);
    free(words[2]);
}

void fail(const char *format, ...) {
    char reason[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    fprintf(stderr, "FAILED on rank %d: %s [%s]\n", rank, reason, current_note);
    print_stack();
    _exit(EXIT_FAILURE);
}

void skip(const char *missing) {
    fprintf(stderr, "%s\n", missing);
    _exit(EXIT_SKIP);
}

void note(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(current_note, sizeof current_note, format, arguments);
    va_end(arguments);
}

void check_contains(const char *text, const char *part) {
    if (!text || !strstr(text, part))
        fail("\"%s\" is missing from \"%s\"", part, text ? text : "(null)");
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count, size);
    CHECK(memory);
    return memory;
}

double now(void) {
    struct timespec time;
    OK(clock_gettime(CLOCK_MONOTONIC, &time));
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

void sleep_for(double seconds) {
    usleep((useconds_t)(seconds * 1e6));
}

void set_patience(double seconds, double nap) {
    deadline = now() + seconds;
    longest_nap = nap;
}

void nap_every(unsigned polls) {
    polls_between_naps = polls;
}

void relax(unsigned polls, const char *condition) {
    if (polls % polls_between_naps != 0)
        return;
    if (now() > deadline)
        fail("out of time, and still %s", condition);
    // Naps start short, so that a busy stream stays busy.
    sleep_for(longest_nap * MIN(1, (double)polls / POLLS_TO_LONGEST_NAP));
}

// The finaliser of SplitMix64.
uint64_t mix(uint64_t value) {
    value += 0x9e3779b97f4a7c15;
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
    value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
    return value ^ (value >> 31);
}

uint64_t random_below(uint64_t bound) {
    return mix(random_state++) % bound;
}

void seed_random(uint64_t seed) {
    random_state = mix(seed);
}
